"""Tells from a batch's values which of its positions are padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from gradtrace_cli.experiments.tape import Tape
from gradtrace_cli.experiments.teaching.feeds import Feed
from gradtrace_cli.numerics.arithmetic import read
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.numerics.transfers import on_host

_SHORTEST = 4
_BY_CHANCE = 1e-4  # the runs of padding must be less likely than this, at the rate at which other values repeat


@dataclass
class Padding:
    """The runs of one value with which the rows of a feed begin or end. Each mask has the shape of its grid.

    They are on the CPU, where the many questions about them wait for no device.
    """

    feed: Feed
    axis: int  # of time
    filler: Tensor
    leading: Tensor
    trailing: Tensor
    has_end_token: bool = False  # a mask says that the first filler of each row is a real token

    @property
    def everywhere(self) -> Tensor:
        return self.leading | self.trailing

    @property
    def beyond_doubt(self) -> Tensor:
        """Without the filler next to the real positions, which may serve as a start or end token."""
        leading, trailing = self.leading.movedim(self.axis, 1), self.trailing.movedim(self.axis, 1)
        deep = torch.zeros_like(leading)
        deep[:, :-1] |= leading[:, 1:]
        deep[:, 1:] |= trailing[:, :-1]
        return deep.movedim(1, self.axis)

    @property
    def is_on_the_left(self) -> bool:
        return bool((self.beyond_doubt & self.leading).any())

    @property
    def in_words(self) -> str:
        return f"token {self.filler[0]}" if self.feed.feature_axis is None else f"the value {self.filler[0]:g}"


def padding_of(feed: Feed, tape: Tape) -> Padding | None:
    values, masks = feed.by_position.cpu(), cache(partial(_masks_for, feed.grid, tape))
    found = [padding for axis in (1, 0) for end in (-1, 0) if (padding := _along(feed, values, axis, end, masks))]
    return max(found, key=lambda padding: int(padding.beyond_doubt.sum()), default=None)


def _along(feed: Feed, by_position: Tensor, axis: int, end: int, masks: Callable[[], list[Tensor]]) -> Padding | None:
    rows = by_position.movedim(axis, 1)
    if rows.shape[1] < _SHORTEST:
        return None
    values, counts = rows[:, end].unique(dim=0, return_counts=True)
    candidates = (values[at] for at in counts.argsort(descending=True)[:8])
    for filler in (value for value in candidates if (value == value[0]).all()):
        is_filler = (rows == filler).all(-1)
        trailing = is_filler.flip(1).cummin(1).values.flip(1)
        leading = is_filler.cummin(1).values & ~trailing
        if not _stands_out(rows, is_filler, leading, trailing):
            continue
        padding = Padding(feed, axis, filler, leading.movedim(1, axis), trailing.movedim(1, axis))
        masked = _masked_for_each_row(padding, masks())
        lengths = (leading | trailing).sum(1)
        padding.has_end_token = masked is not None and torch.equal(masked + 1, lengths) and bool(trailing[:, -1].all())
        if masked is not None or _differ_as_lengths_do(lengths[lengths < rows.shape[1]]):
            return padding
    return None


def _differ_as_lengths_do(runs: Tensor) -> bool:
    """Runs of one length are a part of the task, such as blanks to fill in. A run in few rows is a part of the text."""
    return len(runs.unique()) > 1 and 2 * int((runs > 1).sum()) >= len(runs)


def _stands_out(rows: Tensor, is_filler: Tensor, leading: Tensor, trailing: Tensor) -> bool:
    """Whether the runs are unlike anything between them, as they are not in a picture's background."""
    real = ~(leading | trailing)
    inside = int((is_filler & real).sum())
    if rows.is_floating_point() and (inside or (leading.any() and trailing.any())):
        return False
    if inside > len(rows):  # an end token may also part the turns of a chat
        return False
    real_pairs = real[:, 1:] & real[:, :-1]
    if (is_filler[:, 1:] & is_filler[:, :-1] & real_pairs).any():  # the text itself repeats it
        return False
    repeats = (rows[:, 1:] == rows[:, :-1]).all(-1)
    rate = (int((repeats & real_pairs).sum()) + 1) / (int(real_pairs.sum()) + 2)
    padded_repeats = int((repeats & ~real[:, 1:] & real.any(1, keepdim=True)).sum())
    return bool(real_pairs.any()) and rate**padded_repeats < _BY_CHANCE


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length > 1)


def _masks_for(grid: tuple[int, ...], tape: Tape) -> list[Tensor]:
    """The inputs of the tape that have a zero or a one for each position, on the CPU."""
    held = {slot: slot.held for entry in tape.entries for slot in entry.inputs if slot.held is not None}
    found = []
    for slot, mask in held.items():
        shape = _squeezed(slot.shape)
        if shape not in (_squeezed(grid), _squeezed(grid[::-1])) or slot.learns or not is_plain(mask):
            continue
        found.append(mask.reshape(grid) if shape == _squeezed(grid) else mask.reshape(grid[::-1]).T)
    are_masks = read(((marks == 0) | (marks == 1)).all() for marks in found)
    return on_host(list(itertools.compress(found, are_masks)))


def _masked_for_each_row(padding: Padding, masks: list[Tensor]) -> Tensor | None:
    """How many positions of each row a mask leaves out, if one marks the padding, to within one."""
    padded = padding.everywhere
    for left_out in (marks == value for marks in masks for value in (0, 1)):
        missing = (padded & ~left_out).sum(padding.axis)
        if left_out.any() and not (left_out & ~padded).any() and missing.max() <= 1:
            return left_out.sum(padding.axis)
    return None
