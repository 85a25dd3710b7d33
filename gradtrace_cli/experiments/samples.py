"""Changes one sample of a batch, and sees whether the predictions for the others change.

Samples are often meant to meet: in batch statistics, along a graph's edges, in a matrix of similarities. The change is
taken back out after each such operation, so what arrives has come through one that is more likely a slip.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradtrace_cli.experiments.tape import (
    Entry,
    RecentMasks,
    Slot,
    changed_along,
    changed_elements,
    is_real_change,
    size_of_change,
    swapped,
)
from gradtrace_cli.model import operations

_ALONG_AN_AXIS = operations.SOFTMAXES | {"softmin", "gumbel_softmax", "normalize", "layer_norm", "rms_norm"}
_SEQUENCE_LAYERS = operations.RECURRENT_LAYERS | operations.ATTENTION_LAYERS
_JOINING = operations.ADDITIONS | operations.SCALINGS | {"cat"}


class SampleChange:
    def __init__(self, slot: Slot, tensor: Tensor, axis: int, has_sequences: bool) -> None:
        """With `has_sequences`, each sample has an axis of its own that a sequence layer could run along."""
        self.axis, self.size = axis, tensor.shape[axis]
        self.index = (self.size - 1) // 2  # not the last, which a recurrence would pass on to none
        self.changed_input = (slot, swapped(tensor, axis, slice(self.index, self.index + 1)))
        self.met_at: Entry | None = None  # the first operation at which samples are meant to meet
        self._has_sequences = has_sequences
        self._masks = RecentMasks(slot, tensor != self.changed_input[1])
        self._changed = {slot.owner}
        self._culprits: dict[Slot, Entry] = {}
        self._kept_apart: set[str] = set()  # the kinds of sequence layer that somewhere left the samples alone

    def compare(self, entry: Entry, slot: Slot, base: Tensor, other: Tensor) -> Tensor:
        sources = [source for source in entry.inputs if source.owner in self._changed]
        mask = changed_elements(base, other) if sources else None
        if mask is None:
            return other
        earlier = next((self._culprits[source] for source in sources if source in self._culprits), None)
        if self._is_apart(mask, exact=earlier is not None or self._must_keep_its_axis(entry, slot)):
            self._culprits.pop(slot, None)
            self._kept_apart.add(entry.name)
        elif entry.name in operations.BATCH_NORMS and sources[0] in self._masks:
            mask = self._masks[sources[0]]
            other = torch.where(mask, other, base)
            self._culprits.update({slot: earlier} if earlier else {})
        elif earlier is not None or self._is_slip(entry, slot, sources):
            self._culprits[slot] = earlier or entry
        else:
            self.met_at = self.met_at or entry
            return base.clone()
        self._changed.add(slot.owner)
        self._masks.remember(slot, mask)
        return other

    def verdict(self, slot: Slot, base: Tensor, other: Tensor) -> tuple[Entry, float, float] | bool:
        """For a leak: its operation, and how much the others and the sample itself changed. Otherwise, whether the
        change arrived at all."""
        mask, culprit = changed_elements(base, other), self._culprits.get(slot)
        if mask is None or culprit is None or self._is_apart(mask, exact=self.size in base.shape):
            return mask is not None
        axis = base.shape.index(self.size) if self.size in base.shape else 0
        by_sample = size_of_change(base, other).movedim(axis, 0).reshape(self.size, -1).amax(1).tolist()
        own = by_sample.pop(self.index)
        return (culprit, max(by_sample), own) if is_real_change(max(by_sample), own, base) else True

    def looks_meant(self, culprit: Entry) -> str | None:
        if culprit.name in _SEQUENCE_LAYERS and culprit.name in self._kept_apart:
            return "another layer of the same kind runs along the other axis"
        if culprit.name in _ALONG_AN_AXIS and math.prod(culprit.outputs[0].shape) == self.size:
            return "it has one score for each sample, as in a ranking"
        return None

    def _is_apart(self, mask: Tensor, exact: bool) -> bool:
        """Whether the changed elements lie at the sample's own index of some axis. Unless `exact`, that axis may be
        the batch merged with others, as in a view of shape (batch * time, width)."""
        for axis, length in enumerate(mask.shape):
            if length == self.size or (not exact and length % self.size == 0):
                indices = changed_along(mask, axis)
                merged = length // self.size
                strides = (stride for stride in range(1, merged + 1) if merged % stride == 0)
                if any(all(index // stride % self.size == self.index for index in indices) for stride in strides):
                    return True
        return False

    def _must_keep_its_axis(self, entry: Entry, slot: Slot) -> bool:
        """A reshape whose result has an axis of the batch's size is taken to have the samples along it."""
        if entry.name not in operations.RESHAPES:
            return False
        return slot.shape.count(self.size) >= max(1, entry.inputs[0].shape.count(self.size))

    def _is_slip(self, entry: Entry, slot: Slot, sources: list[Slot]) -> bool:
        shape = sources[0].shape
        if entry.name in _SEQUENCE_LAYERS:
            # With a batch of one, the rows were made a sequence on purpose: a set, or the sentences of a document.
            is_batched = shape[0] > 1 if len(shape) == 4 else len(shape) == 3 and min(shape[:2]) > 1
            return self._has_sequences and is_batched
        if entry.name in _JOINING:  # two orders of the same merged axis, as from repeat and repeat_interleave
            return (
                len(sources) > 1 and shape[:1] == slot.shape[:1] == sources[1].shape[:1] and self.size not in slot.shape
            )
        return entry.name in _ALONG_AN_AXIS or self._must_keep_its_axis(entry, slot)
