"""Finds out whether a loss's targets are the model's later inputs, and from which positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtrace_cli.experiments.selections import Picking
from gradtrace_cli.numerics.arithmetic import read
from gradtrace_cli.numerics.transfers import fetched

_SHORTEST = 4
_LONGEST_SHIFT = 32
_FEWEST_MATCHES = 8


@dataclass
class Alignment:
    """How the elements of a target lie along one axis of an input."""

    axis: int  # the input's axis of time
    times: Tensor  # in the target's shape: the position of the input that each element is; -1 where it is ignored


def align(inputs: Tensor, target: Tensor, selection: Picking | None) -> Alignment | None:
    """The target may have been flattened or thinned out since, so what it was picked from is tried too."""
    links = list(selection.chain()) if selection else []
    for depth, source in enumerate([target, *(link.source for link in links)]):
        for axis, source_axis, shift in _matches(inputs, source):
            shape = [length if at == source_axis else 1 for at, length in enumerate(source.shape)]
            times = torch.arange(shift, shift + source.shape[source_axis], device=source.device).view(shape)
            times = times.expand(source.shape).contiguous()
            for link in reversed(links[:depth]):
                times = link.applied_to(times)
            first, last = read(times.aminmax())
            # A crop from the middle is no prediction of what comes next.
            if first >= 1 and last >= inputs.shape[axis] - 2:
                return Alignment(axis, times.to(target.device).masked_fill(_is_ignored(target), -1))
    return None


def _is_ignored(target: Tensor) -> Tensor:
    return target.isnan() if target.is_floating_point() else target < 0


def _matches(inputs: Tensor, source: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each pair of axes along which the source is the input, shifted by some positions."""
    fits = {}
    for axis, source_axis in itertools.product(range(min(inputs.dim(), 3)), range(min(source.dim(), 3))):
        length = inputs.shape[axis]
        if length < _SHORTEST or not _SHORTEST <= source.shape[source_axis] <= length + _LONGEST_SHIFT:
            continue
        ours, theirs = _by_time(inputs, axis), _by_time(source, source_axis)[:, :, :1].to(inputs.device)
        if ours.shape[1] != theirs.shape[1]:
            continue
        shifts = range(min(length // 2, _LONGEST_SHIFT) + 1)
        fits[axis, source_axis] = torch.stack([_fits(ours[shift:], theirs) for shift in shifts])
    for (axis, source_axis), by_shift in zip(fits, fetched(list(fits.values())), strict=True):
        if any(by_shift):
            yield axis, source_axis, by_shift.index(True)


def _fits(ours: Tensor, theirs: Tensor) -> Tensor:
    """Whether they start with the same values, in one of our features."""
    overlap = min(len(ours), len(theirs))
    wanted, ignored = theirs[:overlap], _is_ignored(theirs[:overlap])
    same = (ours[:overlap] == wanted) | ignored
    return same.flatten(0, 1).all(0).any() & _is_telling(wanted, ignored)


def _is_telling(values: Tensor, ignored: Tensor) -> Tensor:
    """A few values, or ones that stay the same over time, would match by chance."""
    changes = (values[1:] != values[:-1]) & ~ignored[1:] & ~ignored[:-1]
    return ((~ignored).sum() >= _FEWEST_MATCHES) & (changes.sum() >= _SHORTEST)


def _by_time(tensor: Tensor, axis: int) -> Tensor:
    """As (time, batch, features), where the batch is the first of the other axes."""
    moved = tensor.detach().movedim(axis, 0)
    return moved.reshape(len(moved), moved.shape[1] if moved.dim() > 1 else 1, -1)
