"""Where steps are tiny, decides how often the weights and their updates are measured."""

from __future__ import annotations

import math
import time

WHOLE_STEPS = 500  # a short run is measured in full, whatever that costs
MOST_APART = 16

_BUDGET = 0.03  # of the run's time
_STEPS_BETWEEN_DECISIONS = 64


class Pace:
    def __init__(self) -> None:
        self.is_fixed = False
        self.has_thinned = False
        self._apart = 1
        self._steps = 0
        self._costs: list[float] = []
        self._since = time.perf_counter()

    def is_due(self, steps_of_track: int) -> bool:
        """Call once for each step."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_DECISIONS == 0:
            self._decide()
        if self._steps <= WHOLE_STEPS or steps_of_track % self._apart == 0:
            return True
        self.has_thinned = True
        return False

    def spent(self, seconds: float) -> None:
        """On one step that was due."""
        self._costs.append(seconds)

    def _decide(self) -> None:
        now = time.perf_counter()
        if self._costs and not self.is_fixed:
            allowed = _BUDGET * (now - self._since) / _STEPS_BETWEEN_DECISIONS
            usual = sorted(self._costs)[len(self._costs) // 2]
            self._apart = max(1, min(math.ceil(usual / allowed), MOST_APART))
        self._costs, self._since = [], now
