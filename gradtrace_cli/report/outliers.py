"""Finds the members of a rolled row that deserve a row of their own."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

_FEWEST_TO_COMPARE = 4
_MOST_OUTLIERS = 3  # of one family
_SURPRISING_FACTOR = 4


def outliers(values: Sequence[float]) -> dict[int, float]:
    """The positions of the few positive values that are far from the rest, each with its factor over the median.

    Far means beyond Tukey's fences on a log scale, so a gradient that falls steadily with depth has none.
    """
    if len(values) < _FEWEST_TO_COMPARE:
        return {}
    logs = [math.log(value) for value in values]
    low, middle, high = statistics.quantiles(logs, n=4, method="inclusive")
    fence = 1.5 * (high - low)
    far = [
        at
        for at, log in enumerate(logs)
        if not low - fence <= log <= high + fence and abs(log - middle) > math.log(_SURPRISING_FACTOR)
    ]
    far.sort(key=lambda at: -abs(logs[at] - middle))
    return {at: values[at] / math.exp(middle) for at in far[:_MOST_OUTLIERS]}
