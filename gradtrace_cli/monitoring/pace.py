"""Where steps are tiny, decides how often the weights and their updates are measured."""

from __future__ import annotations

import itertools
import math
import statistics
import time

WHOLE_STEPS = 500  # a short run is measured in full, whatever that costs
MOST_APART = 16

_BUDGET = 0.03  # of the run's time
_STEPS_BETWEEN_DECISIONS = 64


class Pace:
    """The choice of the steps at which updates are measured, so that measuring stays within a share of the time."""

    def __init__(self) -> None:
        self.is_fixed = False  # ranks must all measure the same steps
        self.has_thinned = False
        self._apart = 1
        self._steps = 0
        self._costs: list[float] = []
        self._beginnings: list[float] = []  # of the steps since the last decision

    def is_due(self, steps_of_track: int) -> bool:
        """Call once for each step."""
        self._steps += 1
        self._beginnings.append(time.perf_counter())
        if len(self._beginnings) == _STEPS_BETWEEN_DECISIONS:
            self._decide()
        is_due = self.would_be_due(steps_of_track)
        self.has_thinned |= not is_due
        return is_due

    def would_be_due(self, steps_of_track: int) -> bool:
        return self._steps <= WHOLE_STEPS or steps_of_track % self._apart == 0

    def spent(self, seconds: float) -> None:
        """On one step that was due."""
        self._costs.append(seconds)

    def _decide(self) -> None:
        if self._costs and not self.is_fixed:
            # Medians, so that a pause for an evaluation does not count.
            step = statistics.median(later - earlier for earlier, later in itertools.pairwise(self._beginnings))
            self._apart = max(1, min(math.ceil(statistics.median(self._costs) / (_BUDGET * step)), MOST_APART))
        self._costs, self._beginnings = [], []
