"""What the detectors share that find parameters stuck in some state.

Experts, tasks and phases of training take turns. So an alert is withdrawn if the state ends, and after that the
parameter must be in it for much longer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Detector, Recent
from gradtrace_cli.model.history import Alert, AlertKind, Step

PATIENCE = 20  # steps
_STEPS_BETWEEN_LOOKS = 16


class LastingDetector(Detector):
    """A detector of parameters that stay in a bad state. A subclass says in `holds` what that state is."""

    kind: AlertKind

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._count = 0
        self._latest: Step | None = None  # the last step since the last look that could be judged
        self._since: dict[int, tuple[Step, int]] = {}  # by parameter: the step at which it began, and its count
        self._longest: dict[int, int] = defaultdict(int)  # by parameter: the steps of its longest spell that has ended
        self._stuck: dict[int, Step] = {}  # by parameter: the first step of a spell that is long enough for an alert

    def can_judge(self, step: Step) -> bool:
        return step.grad_norm is not None and math.isfinite(step.grad_norm)

    def holds(self, step: Step, parameter: int) -> bool:
        raise NotImplementedError

    def is_worth_telling(self, parameters: Sequence[int], onset: Step) -> bool:
        return True

    def describe(self, parameters: Sequence[int], onset: Step) -> tuple[str, str]:
        """The message and the fix."""
        raise NotImplementedError

    def learn(self) -> None:
        """Called before each look, to note what is usual."""

    def is_stuck(self, parameter: int) -> bool:
        return parameter in self._stuck

    def see(self, step: Step) -> None:
        self._count += 1
        if self.can_judge(step):
            self._latest = step
        if self._count % _STEPS_BETWEEN_LOOKS == 0:
            self.finish()

    def finish(self) -> None:
        latest, self._latest = self._latest, None
        if latest is None:
            return
        self.learn()
        for parameter in range(len(self.recent.parameters)):
            if self.holds(latest, parameter):
                self._prolong(parameter)
            elif parameter in self._since:
                self._longest[parameter] = max(self._longest[parameter], self._count - self._since.pop(parameter)[1])
                self._stuck.pop(parameter, None)

    def _prolong(self, parameter: int) -> None:
        """Go back over the steps since the last look, or all of them if the spell is new."""
        known = self._since.get(parameter)
        onset, is_unbroken = None, False
        for back, step in enumerate(reversed(self.recent.steps)):
            is_unbroken = known is not None and back >= _STEPS_BETWEEN_LOOKS
            if is_unbroken or (self.can_judge(step) and not self.holds(step, parameter)):
                break
            if self.can_judge(step):
                onset = step, self._count - back
        if known is not None and not is_unbroken:
            self._longest[parameter] = max(self._longest[parameter], self._count - known[1])
            self._stuck.pop(parameter, None)
        since = known if is_unbroken else onset
        if since is not None:
            self._since[parameter] = since
            if self._count - since[1] + 1 >= max(PATIENCE, 3 * self._longest[parameter]):
                self._stuck[parameter] = since[0]

    def alerts(self) -> list[Alert]:
        """Parameters that got stuck at about the same time are one event."""
        events: list[tuple[Step, list[int]]] = []
        for parameter in sorted(self._stuck, key=self._order):
            since = self._stuck[parameter]
            if not events or since.number - events[-1][0].number > 5 * PATIENCE:
                events.append((since, []))
            events[-1][1].append(parameter)
        return [self._alert(onset, stuck) for onset, stuck in events if self.is_worth_telling(stuck, onset)]

    def _alert(self, onset: Step, stuck: list[int]) -> Alert:
        first = self.recent.names(parameter for parameter in stuck if self._stuck[parameter] is onset)
        return Alert(self.kind, onset.number, onset.call, first[:MOST_FIRST], *self.describe(stuck, onset))

    def _order(self, parameter: int) -> tuple[int, bool, int]:
        """Of those that began together, weights come before biases, and the last first: backward reaches it first."""
        return self._stuck[parameter].number, not self.recent.parameters[parameter].is_matrix, -parameter
