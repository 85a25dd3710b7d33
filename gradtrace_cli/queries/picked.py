"""The gradient of some elements of a tensor, and its norm at each position of an axis."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from gradtrace_cli.model.trace import Grad
from gradtrace_cli.names.indexing import Selection


@dataclass(frozen=True)
class Pick:
    """The part of a gradient that is asked for: some elements of a tensor, and perhaps an axis to list."""

    selection: Selection
    along: int | None = None  # an axis of what is selected, counted from 0

    @property
    def needs_elements(self) -> bool:
        """The norm that every trace has is not enough."""
        return self.selection.axes is not None or self.along is not None


@dataclass
class Picked:
    """The gradient that a `Pick` asked for, and its norm at each position if it named an axis."""

    grad: Grad | None
    along: list[float] | None = None


def pick_from_values(pick: Pick, whole: Grad, values: Sequence[float]) -> Picked:
    """For a gradient that is so small that the trace keeps its values. It needs no torch."""
    selection = pick.selection
    every = dict(zip(itertools.product(*map(range, whole.shape)), values, strict=True))
    ranges = [[axis] if isinstance(axis, int) else axis for axis in selection.picks(whole.shape)]
    chosen = [every[index] for index in itertools.product(*ranges)]
    shape = selection.shape(whole.shape) or ()
    nans, infs = sum(map(math.isnan, chosen)), sum(map(math.isinf, chosen))
    grad = Grad(_norm(chosen), shape, nans, infs, array("d", chosen).tobytes())
    if pick.along is None:
        return Picked(grad)
    by_position: list[list[float]] = [[] for _ in range(shape[pick.along])]
    for index, value in zip(itertools.product(*map(range, shape)), chosen, strict=True):
        by_position[index[pick.along]].append(value)
    return Picked(grad, list(map(_norm, by_position)))


def _norm(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else math.hypot(*values)
