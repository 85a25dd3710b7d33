"""drift: the ranks' copies of a parameter differ. `monitoring/ranks.py` tells copies from shards."""

from __future__ import annotations

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Recent, figure, listed
from gradtrace_cli.findings.alerts.scales import NEW
from gradtrace_cli.model.history import Alert, LetPass, Step


class DriftDetector:
    """The detector of ranks whose copies of the weights differ, from the start or later."""

    def __init__(self, recent: Recent) -> None:
        self._recent = recent
        self._onset: Step | None = None
        self._began_apart = False
        self._first: list[int] = []
        self._latest: dict[int, float] = {}
        self._steps_apart = 0
        self._longest = 0  # of the times apart that ended
        self._ended: list[LetPass] = []

    def see(self, step: Step, differences: dict[int, float]) -> None:
        """`differences` has the parameters whose copies differ before the step, each with how much their norms do."""
        if not differences:
            if self._onset is not None and step.weight_norms:
                self._meet_again(self._onset, step)
            return
        if self._onset is None:
            steps = self._recent.steps
            self._began_apart = len(steps) == 1
            self._onset = step if self._began_apart else steps[-2]  # the one that parted them
            self._first = sorted(differences, key=lambda parameter: -differences[parameter])
        self._latest = differences
        self._steps_apart += 1

    def alerts(self) -> list[Alert]:
        onset, first = self._onset, self._recent.names(self._first)
        if onset is None or self._steps_apart < NEW * max(self._longest, 1):
            return []
        if self._began_apart:
            what = f"The ranks share their gradients, but their copies of {listed(first)} differ from the start."
            advice = "Broadcast the weights from one rank, and load or initialise them before DDP wraps the model."
        else:
            what = f"The ranks' copies of {listed(first)} began to differ at this step."
            advice = (
                "Each rank must apply the same update. Look for a forward pass that bypasses the DDP wrapper, a "
                "no_sync() around every backward call, or a learning rate that depends on the rank."
            )
        gap = figure(100 * max(self._latest.values()))
        message = f"{what} Their norms differ by up to {gap}%, in {len(self._latest):,} of the parameters."
        fix, affected = self._recent.fix(advice, onset, "leaves", "--step"), self._recent.names(self._latest)
        return [
            Alert(
                "drift",
                onset.number,
                onset.call,
                first[:MOST_FIRST],
                message,
                fix,
                track=onset.track,
                affected=affected,
            )
        ]

    def let_pass(self) -> list[LetPass]:
        return self._ended

    def _meet_again(self, onset: Step, step: Step) -> None:
        """As under local SGD."""
        if not self._ended:
            message = "The ranks' weights began to differ. This is not an alert, because they were made equal again."
            self._ended.append(LetPass("drift", onset.number, step.number, onset.track, message))
        self._longest, self._onset, self._steps_apart = max(self._longest, self._steps_apart), None, 0
