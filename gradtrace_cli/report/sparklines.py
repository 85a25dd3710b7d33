"""A series as one short line of bars."""

from __future__ import annotations

import math
from collections.abc import Sequence

_BARS = "▁▂▃▄▅▆▇█"
_ZERO, _NONFINITE, _ABSENT = "_", "!", " "
_LINEAR_RANGE = 100


def sparkline(values: Sequence[float | None], width: int = 24, linear: bool = False) -> str:
    """Where values share a cell, it shows the largest. Zero is _, NaN or inf is !, and None is a blank."""
    count = min(width, len(values))
    cells = [peak(values[at * len(values) // count : (at + 1) * len(values) // count]) for at in range(count)]
    finite = [cell for cell in cells if cell is not None and math.isfinite(cell)]
    scale = math.log if is_logarithmic(finite) and not linear else float
    heights = [scale(cell) for cell in finite if cell]
    # From zero where that is possible, so that noise looks flat.
    low = min(heights, default=0.0) if scale is math.log else min([0.0, *heights])
    span = max(heights, default=0.0) - low

    def bar(cell: float | None) -> str:
        if cell is None:
            return _ABSENT
        if not math.isfinite(cell):
            return _NONFINITE
        if cell == 0:
            return _ZERO
        return _BARS[round((scale(cell) - low) / span * (len(_BARS) - 1)) if span else 0]

    return "".join(map(bar, cells))


def is_logarithmic(values: Sequence[float]) -> bool:
    """Whether finite values span too many orders for a linear scale."""
    nonzero = [value for value in values if value]
    return bool(nonzero) and min(nonzero) > 0 and max(nonzero) > _LINEAR_RANGE * min(nonzero)


def peak(values: Sequence[float | None]) -> float | None:
    """The largest, where NaN beats all."""
    present = [value for value in values if value is not None]
    return max(present, key=lambda value: value if math.isfinite(value) else math.inf, default=None)
