"""The one way of finding a state that lasts, such as a gradient of zero.

Experts, tasks and phases of training take turns. So an alert is withdrawn if the state ends, and after that the
state must last much longer.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Literal

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Detector, Recent, listed
from gradtrace_cli.findings.alerts.movers import Movers
from gradtrace_cli.findings.alerts.scales import BLOCK, LASTING, NEW
from gradtrace_cli.findings.alerts.weights import rewritten_weights
from gradtrace_cli.model.history import MOST_LET_PASS, Alert, AlertKind, LetPass, Step


class LastingDetector(Detector):
    """A detector of subjects that stay in a bad state. A subclass says in `holds` what that state is.

    The subjects are the parameters, by their places, unless it says otherwise.
    """

    kind: AlertKind
    state: str  # as in "The gradient of {} was 0"
    shows_in: Literal["gradient", "update"] | None = "gradient"
    sees_each_step = False

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._looked_at = 0  # the count of steps at the last look
        self._since: dict[int, tuple[Step, int]] = {}  # by subject: the step at which it began, and its count
        self._longest: dict[int, int] = defaultdict(int)  # by subject: the steps of its longest spell that has ended
        self._stuck: dict[int, Step] = {}  # by subject: the first step of a spell that is long enough for an alert
        self._ended: deque[LetPass] = deque(maxlen=MOST_LET_PASS)
        self._rewritten: dict[int, Movers] = {}  # by the step at which a spell began

    def subjects(self) -> Iterable[int]:
        return range(len(self.recent.parameters))

    def names(self, subjects: Iterable[int]) -> list[str]:
        return self.recent.names(subjects)

    def can_judge(self, step: Step) -> bool:
        return step.grad_norm is not None and math.isfinite(step.grad_norm)

    def holds(self, step: Step, subject: int) -> bool:
        raise NotImplementedError

    def is_worth_telling(self, subjects: Sequence[int], onset: Step) -> bool:
        return True

    def excuse(self, subjects: Sequence[int], onset: Step) -> str:
        """If it looks deliberate, a sentence that says so."""
        return ""

    def describe(self, subjects: Sequence[int], onset: Step) -> tuple[str, str]:
        """The message and the fix."""
        raise NotImplementedError

    def learn(self, latest: Step) -> None:
        """Called before each look, to note what is usual."""

    def was_overwritten(self, onset: Step) -> bool:
        """Whether the alert will say that something other than the optimizer changed a weight."""
        return self._rewritten.get(onset.number, Movers()).lead is not None

    def is_stuck(self, subject: int) -> bool:
        return subject in self._stuck

    def steps_stuck(self, subject: int) -> int:
        return self.recent.count - self._since[subject][1] + 1

    def see(self, step: Step) -> None:
        self.finish()

    def finish(self) -> None:
        unseen = itertools.islice(reversed(self.recent.steps), self.recent.count - self._looked_at)
        latest, self._looked_at = next(filter(self.can_judge, unseen), None), self.recent.count
        if latest is None:
            return
        self.learn(latest)
        before = dict(self._stuck)
        for subject in self.subjects():
            if self.holds(latest, subject):
                self._prolong(subject)
            elif subject in self._since:
                self._end(subject)
        if not (before or self._stuck):
            return
        if ended := {subject: onset for subject, onset in before.items() if self._stuck.get(subject) is not onset}:
            onset = min(ended.values(), key=lambda step: step.number)
            what = self.state.format(listed(self.names(ended)))
            message = f"{what}. This is not an alert, because it had ended by step {latest.number:,}."
            self._ended.append(LetPass(self.kind, onset.number, latest.number, onset.track, message))
        onsets = {onset.number: onset for onset in self._stuck.values()}
        self._rewritten = {
            number: self._rewritten.get(number) or rewritten_weights(self.recent, onset)
            for number, onset in sorted(onsets.items())[:MOST_FIRST]
        }

    def _end(self, subject: int) -> None:
        self._longest[subject] = max(self._longest[subject], self.recent.count - self._since.pop(subject)[1])
        self._stuck.pop(subject, None)

    def _prolong(self, subject: int) -> None:
        """Go back over the steps since the last look, or all of them if the spell is new."""
        known = self._since.get(subject)
        onset, is_unbroken = None, False
        for back, step in enumerate(reversed(self.recent.steps)):
            is_unbroken = known is not None and back >= BLOCK
            if is_unbroken or (self.can_judge(step) and not self.holds(step, subject)):
                break
            if self.can_judge(step):
                onset = step, self.recent.count - back
        if known is not None and not is_unbroken:
            self._end(subject)
        since = known if is_unbroken else onset
        if since is not None:
            self._since[subject] = since
            if self.steps_stuck(subject) > max(BLOCK, NEW * self._longest[subject]):
                self._stuck[subject] = since[0]

    def alerts(self) -> list[Alert]:
        return [self.alert(onset, stuck) for onset, stuck in self._events() if not self.excuse(stuck, onset)]

    def let_pass(self) -> list[LetPass]:
        excused = [(onset, words) for onset, stuck in self._events() if (words := self.excuse(stuck, onset))]
        return [*self._ended, *(LetPass(self.kind, onset.number, None, onset.track, words) for onset, words in excused)]

    def alert(self, onset: Step, stuck: list[int]) -> Alert:
        """A weight that something has overwritten comes before those that it has starved."""
        rewritten = self._rewritten.get(onset.number, Movers())
        first = dict.fromkeys([*rewritten.names, *self.names(one for one in stuck if self._stuck[one] is onset)])
        message, fix = self.describe(stuck, onset)
        return Alert(
            self.kind,
            onset.number,
            onset.call,
            list(first)[:MOST_FIRST],
            f"{message} {rewritten.text}".strip(),
            fix,
            track=onset.track,
            moved_at=rewritten.lead.step.number if rewritten.lead else onset.number,
            moved_in="weight" if rewritten.lead else self.shows_in,
            affected=self.names(stuck),
        )

    def _events(self) -> list[tuple[Step, list[int]]]:
        """Subjects that got stuck at about the same time are one event."""
        events: list[tuple[Step, list[int]]] = []
        for subject in sorted(self._stuck, key=self.order):
            since = self._stuck[subject]
            if not events or since.number - events[-1][0].number > 2 * LASTING * BLOCK:
                events.append((since, []))
            events[-1][1].append(subject)
        return [(onset, stuck) for onset, stuck in events if self.is_worth_telling(stuck, onset)]

    def order(self, subject: int) -> tuple[int, ...]:
        """Of those that began together, weights come before biases, and the last first: backward reaches it first."""
        return self._stuck[subject].number, not self.recent.parameters[subject].is_matrix, -subject
