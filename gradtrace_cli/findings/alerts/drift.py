"""Ranks that began with the same weights no longer have them."""

from __future__ import annotations

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Recent, figure, listed
from gradtrace_cli.model.history import Alert, Step

_FEWEST_STEPS = 3


class DriftDetector:
    """The detector of ranks whose copies of the weights have come to differ."""

    def __init__(self, recent: Recent) -> None:
        self._recent = recent
        self._onset: Step | None = None
        self._first: list[int] = []
        self._latest: dict[int, float] = {}
        self._steps_apart = 0

    def see(self, step: Step, differences: dict[int, float]) -> None:
        """`differences` has the parameters whose copies differ before the step, each with how much their norms do."""
        if not differences:
            # A step of agreement takes back one of difference, until there are enough for the alert. That then stands.
            if 0 < self._steps_apart < _FEWEST_STEPS:
                self._steps_apart -= 1
            return
        if not self._steps_apart:
            steps = self._recent.steps
            self._onset = steps[-2] if len(steps) > 1 else step  # the one that parted them
            self._first = sorted(differences, key=lambda parameter: -differences[parameter])
        self._latest = differences
        self._steps_apart += 1

    def alerts(self) -> list[Alert]:
        onset, first = self._onset, self._recent.names(self._first)
        if onset is None or self._steps_apart < _FEWEST_STEPS:
            return []
        message = (
            f"The ranks' copies of {listed(first)} parted. Their norms have come to differ by up to "
            f"{figure(100 * max(self._latest.values()))}%, in {len(self._latest):,} of the parameters."
        )
        advice = (
            "Each rank must apply the same update. Look for a forward pass that goes round the DDP wrapper, a no_sync "
            "that is never left, or a learning rate that depends on the rank."
        )
        fix = self._recent.fix(advice, onset, "leaves", "--step")
        return [Alert("drift", onset.number, onset.call, first[:MOST_FIRST], message, fix)]
