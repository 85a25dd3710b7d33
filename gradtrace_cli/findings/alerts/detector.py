"""What every detector has: the recent steps of one optimizer, and the words for what it finds."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gradtrace_cli.findings.alerts.scales import BLOCK, FAR, LASTING
from gradtrace_cli.model.history import MISSING, Alert, History, LetPass, Parameter, Step
from gradtrace_cli.model.thinning import RECENT_STEPS

MOST_FIRST = 5  # parameters in an alert's `first`

# Gets a command's words and the step. Gives the last sentence of a fix, which says how to look at that step in full.
LookAt = Callable[[Sequence[str], Step], str]


@dataclass
class Recent:
    """One optimizer's latest steps, with what its detectors need to word an alert."""

    history: History
    parameters: Sequence[Parameter]
    look_at: LookAt
    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))
    first: Step | None = None
    count: int = 0  # of all its steps so far
    has_rival: bool = False  # another optimizer follows another loss, so that this one may rise in a healthy run
    _records: dict[int, list[tuple[int, float]]] = field(
        default_factory=dict
    )  # by group: each step with a new top rate
    _collapses: deque[int] = field(default_factory=lambda: deque(maxlen=BLOCK))

    def add(self, step: Step) -> None:
        before = self.steps[-1].rates if self.steps else []
        if step.rates != before:
            self._see_rates(step, before)
        self.steps.append(step)
        self.count += 1

    def highest_rate(self, group: int, before: Step) -> float:
        return max((rate for number, rate in self._records.get(group, ()) if number < before.number), default=0.0)

    def has_rate_collapsed(self, onset: Step) -> bool:
        """Whether it fell at once, shortly before that step, by more than any schedule lets it."""
        return any(0 <= onset.number - number <= LASTING * BLOCK for number in self._collapses)

    def _see_rates(self, step: Step, before: list[float]) -> None:
        if before and step.rates and FAR**3 * max(step.rates) <= max(before):
            self._collapses.append(step.number)
        for group, rate in enumerate(step.rates):
            records = self._records.setdefault(group, [])
            if not records or rate > records[-1][1]:
                records[:] = [*records[-RECENT_STEPS:], (step.number, rate)]

    def names(self, positions: Iterable[int]) -> list[str]:
        return [self.parameters[at].name for at in positions]

    def fix(self, advice: str, step: Step, *command: str) -> str:
        """The command's last word is the flag that takes the step's backward call."""
        return advice if step.call is None else f"{advice} {self.look_at([*command, str(step.call)], step)}"


class Detector:
    """The code that judges one optimizer's steps for one kind of event.

    It sees a step once that is the last of `recent.steps`.
    """

    sees_each_step = True  # or else the last of each block

    def __init__(self, recent: Recent) -> None:
        self.recent = recent

    def see(self, step: Step) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """No more steps will come."""

    def alerts(self) -> list[Alert]:
        raise NotImplementedError

    def let_pass(self) -> list[LetPass]:
        """What stood out, and is no alert."""
        return []


def change_norms(step: Step) -> list[float]:
    """By parameter, the norm of the change that the step made. It is empty if that was not measured."""
    pairs = zip(step.update_ratios or (), step.weight_norms or (), strict=False)
    return [0.0 if ratio == MISSING else ratio * weight for ratio, weight in pairs]


def median_of(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median(finite) if finite else None


def growth(before: float | None, after: float | None) -> float:
    """As a factor, which is 1 if it cannot be told."""
    return after / before if before and after is not None and before > 0 else 1.0


def figure(value: float) -> str:
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def times(factor: float) -> str:
    return f"{figure(float(f'{factor:.2g}'))}×"


def multiple(factor: float) -> str:
    """For a sentence."""
    return f"{times(factor)[:-1]} times"


def listed(names: Sequence[str], most: int = 2) -> str:
    shown = list(names) if len(names) <= most + 1 else [*names[:most], f"{len(names) - most:,} more"]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"
