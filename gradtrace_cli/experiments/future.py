"""Changes the later inputs of a sequence, and sees whether the predictions that come before them change."""

from __future__ import annotations

import torch
from torch import Tensor

from gradtrace_cli.experiments.tape import Entry, RecentMasks, Slot, changed_along, changed_elements, swapped
from gradtrace_cli.model import operations

_MASKING = {"masked_fill", "where", "tril", "triu"}
_STATISTICS = {"mean", "std", "var", "var_mean", "std_mean", "sum", "amax", "amin", "max", "min", "norm"}
_SCORES = {"matmul", "bmm", "baddbmm", "einsum"}


class FutureChange:
    def __init__(self, slot: Slot, tensor: Tensor, axis: int, start: int, stop: int | None = None) -> None:
        self.axis, self.size, self.start = axis, tensor.shape[axis], start
        self.changed_input = (slot, swapped(tensor, axis, slice(start, stop)))
        self.culprits: dict[Slot, Entry] = {}
        self._batch = next((length for at, length in enumerate(tensor.shape) if at != axis), 1)
        self._masks = RecentMasks(slot, tensor != self.changed_input[1])
        self._changed = {slot.owner}

    def compare(self, entry: Entry, slot: Slot, base: Tensor, other: Tensor) -> Tensor:
        sources = [source for source in entry.inputs if source.owner in self._changed]
        mask = changed_elements(base, other) if sources else None
        if mask is None:
            return other
        if entry.name in operations.BATCH_NORMS and sources[0] in self._masks:
            mask = self._masks[sources[0]]
            other = torch.where(mask, other, base)
        elif entry.name in _STATISTICS and self._batch > 1 and not any(n % self._batch == 0 for n in slot.shape):
            return base.clone()  # a statistic of the whole batch
        self._changed.add(slot.owner)
        self._masks.remember(slot, mask)
        earlier = next((self.culprits[source] for source in sources if source in self.culprits), None)
        if entry.name == "pad" and earlier is not None:  # it moves the positions, and hides none
            self.culprits[slot] = earlier
        elif self._spares_the_past(mask):
            self.culprits.pop(slot, None)  # scores look ahead until they are masked, and padding until it is cut off
        elif earlier is None or _takes_the_blame(entry, earlier, sources):
            self.culprits[slot] = entry
        else:
            self.culprits[slot] = earlier
        return other

    def _spares_the_past(self, mask: Tensor) -> bool:
        """Only for naming the operation: whether some axis looks like time, with nothing changed before the start."""
        is_scores = mask.dim() > 2 and mask.shape[-2:] == (self.size, self.size)
        for axis in [mask.dim() - 2] if is_scores else range(mask.dim()):
            length, indices = mask.shape[axis], changed_along(mask, axis)
            if length > self.size and length % self.size == 0:  # merged with the batch, in either order
                merged = length // self.size
                first = max(min(index % self.size for index in indices), indices[0] // merged)
            else:  # padded, or thinned out
                first = indices[0] * max(1, round(self.size / length))
            if first >= self.start:
                return True
        return False


def _takes_the_blame(entry: Entry, earlier: Entry, sources: list[Slot]) -> bool:
    """All scores of an attention look ahead. The fault is with the mask that follows, or the softmax that has none."""
    is_mask = entry.name in _MASKING or (
        entry.name in ("add", "mul")
        and any(
            slot not in sources and len(slot.shape) > 1 and slot.shape[-1] == slot.shape[-2] > 1
            for slot in entry.inputs
        )
    )
    if earlier.name in _SCORES:
        return is_mask or entry.name in operations.SOFTMAXES
    return is_mask and earlier.name in operations.SOFTMAXES
