"""Puts real values in place of a batch's padding, and follows them to the call that lets them out of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.experiments.changes import Change
from gradtrace_cli.experiments.entries import Slot, TapeEntry
from gradtrace_cli.experiments.following import Followed, Reached
from gradtrace_cli.experiments.leaks import changed_elements
from gradtrace_cli.experiments.teaching.feeds import FeedReplaced, other_values
from gradtrace_cli.experiments.teaching.padded import Padding
from gradtrace_cli.model import operations

_ONLY_MOVES = operations.VIEWS | operations.CASTS | {"getitem", "cat", "stack", "pad", "roll", "repeat", "flip"}
_SCORES = ("matmul", "bmm", "baddbmm", "einsum")


class PaddingReplaced(FeedReplaced, Followed):
    """A change of the padded positions' inputs, under the same masks."""

    def __init__(self, padding: Padding) -> None:
        feed, padded = padding.feed, padding.everywhere
        self._padded = padded.movedim(padding.axis, 1).to(feed.values.device)
        self._starts_as_zero = feed.feature_axis is not None and not bool(padding.filler.any())
        FeedReplaced.__init__(self, feed, other_values(feed.by_position, padding.beyond_doubt, ~padded))
        Followed.__init__(self, feed.slot)

    def start_over(self) -> None:
        super().start_over()
        # For each value that changed: whether those elements had been zero.
        self._was_zero = {self._slot: self._starts_as_zero}

    def ends_at(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> bool:
        """A mask may be computed from the embeddings, and a router's choices would change the shapes."""
        return entry not in self._readers and (not base.is_floating_point() or entry.name in operations.FLAT)

    def observe(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> tuple[Tensor, list[Tensor]]:
        changed = changed_elements(base, other)
        real = ~self._padded.to(changed.device)
        leaves_padding = [(grid & real).any() for grid in _as_grids(changed, *real.shape)]
        return other, [changed.any(), (changed & (base != 0)).any(), *leaves_padding]

    def judge(self, reached: Reached) -> bool:
        entry, slot = reached.entry, reached.slot
        was_not_zero, *leaves_padding = reached.facts  # the latter for each reading of the axes as rows and time
        if not reached.differs or not all(leaves_padding):
            self.culprits.pop(slot, None)
        elif (earlier := self.culprit_behind(reached)) is not None:
            is_unmasked = earlier.name in _SCORES and entry.name in operations.SOFTMAXES
            self.culprits[slot] = entry if is_unmasked else earlier
        elif self._only_adds_zeros(entry, reached.sources):
            return False
        elif entry.name not in _ONLY_MOVES:
            self.culprits[slot] = entry
        if reached.differs:
            self._was_zero[slot] = self._was_zero[slot.owner] = not was_not_zero
        return True

    def _only_adds_zeros(self, entry: TapeEntry, sources: list[Slot]) -> bool:
        """Padding that is zero adds nothing to a sum, and is what a convolution pads with itself."""
        is_sum = entry.name == "sum" or "conv" in entry.name
        return is_sum and all(self._was_zero.get(source, False) for source in sources)


def _as_grids(changed: Tensor, rows: int, length: int) -> Iterator[Tensor]:
    shape = changed.shape
    for time in (axis for axis, size in enumerate(shape) if size == length):
        for batch in (axis for axis, size in enumerate(shape) if axis != time and size % rows == 0):
            pair = changed.movedim((batch, time), (0, 1)).reshape(shape[batch], length, -1).any(-1)
            yield pair.view(rows, -1, length).any(1)  # the rows may be merged with the heads of an attention
    for merged in (axis for axis, size in enumerate(shape) if size == rows * length):
        flat = changed.movedim(merged, 0).reshape(rows * length, math.prod(shape) // shape[merged]).any(-1)
        yield from (flat.view(rows, length), flat.view(length, rows).T)


class PositionsFromFirstToken(Change):
    """A change under which each row's positions are counted from its first real token."""

    def __init__(self, padding: Padding, table: Slot, addition: TapeEntry) -> None:
        self._table, self._addition, self._axis = table, addition, padding.axis
        self._starts = padding.leading.sum(padding.axis).tolist()

    def call(self, entry: TapeEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if entry is self._addition:
            at = entry.inputs.index(self._table)
            table = args[at].expand(entry.outputs[0].shape).movedim(self._axis, 1)
            rows = [row.roll(start, 0) for row, start in zip(table, self._starts, strict=True)]
            args = [torch.stack(rows).movedim(1, self._axis) if index == at else arg for index, arg in enumerate(args)]
        return entry.function(*args, **kwargs)
