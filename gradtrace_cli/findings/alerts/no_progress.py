"""no_progress: the gradient is not zero, and yet no update changes the loss.

A loss that only fails to fall proves nothing, since those of RL and GANs need not. So it must stand quite still, or
the updates must be too small to move it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gradtrace_cli.findings.alerts.detector import Recent, change_norms, figure, listed
from gradtrace_cli.findings.alerts.lasting import LastingDetector
from gradtrace_cli.findings.alerts.scales import FAR, NOISE, ROUNDING
from gradtrace_cli.model.history import Alert, Step

_WHOLE = "the loss"
_NEGLIGIBLE = FAR * ROUNDING  # of the loss, as the most that one step can change it by


def _reach(step: Step) -> float:
    """To first order, the most by which the step's update can have changed the loss."""
    return sum(max(norm, 0) * change for norm, change in zip(step.grad_norms, change_norms(step), strict=False))


class _ProgressDetector(LastingDetector):
    kind = "no_progress"
    shows_in = None

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._subjects = [_WHOLE]

    def subjects(self) -> Iterable[int]:
        return range(len(self._subjects))

    def names(self, subjects: Iterable[int]) -> list[str]:
        return [self._subjects[subject] for subject in subjects]

    def order(self, subject: int) -> tuple[int, ...]:
        return self._stuck[subject].number, subject

    def alert(self, onset: Step, stuck: list[int]) -> Alert:
        term = self._subjects[stuck[0]] if stuck[0] else None
        return replace(super().alert(onset, stuck), first=[], affected=[], moved_at=None, term=term)


class StillLossDetector(_ProgressDetector):
    """The detector of a loss, or a term of it, that keeps one value while the weights move."""

    state = "The value of {} did not change"

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._values: dict[int, float | None] = {}  # by subject, the one that it may be stuck at
        self._measured: Step | None = None

    def learn(self, latest: Step) -> None:
        self._subjects += [name for name in latest.terms if name not in self._subjects]
        self._measured = next((step for step in reversed(self.recent.steps) if step.update_ratios), None)
        for subject in self.subjects():
            if not self.holds(latest, subject):
                self._values[subject] = self._value(latest, subject)

    def holds(self, step: Step, subject: int) -> bool:
        """The loss of GRPO, or of PPO's first epoch, is 0 by construction, and trains well."""
        value, kept = self._value(step, subject), self._values.get(subject)
        if value is None or kept is None or abs(kept) <= NOISE * (step.grad_norm or math.inf):
            return False
        return abs(value - kept) <= ROUNDING * abs(kept)

    def is_worth_telling(self, subjects: Sequence[int], onset: Step) -> bool:
        """A loss stands still too once it has converged, and a term once it has reached a clamp."""
        step = self._measured
        if step is None or _reach(step) < FAR**2 * _NEGLIGIBLE * abs(self._values[subjects[0]] or 0):
            return False
        has_never_moved = self.steps_stuck(subjects[0]) >= self.recent.count - 1  # some terms lack the first step
        return has_never_moved or (subjects[0] == 0 and self._gradient_varies())

    def describe(self, subjects: Sequence[int], onset: Step) -> tuple[str, str]:
        assert self._measured is not None
        lead, step = subjects[0], self._measured
        what = f"The loss term {listed(self.names(subjects))}" if lead else "The loss"
        message = (
            f"{what} has stayed at {self._values[lead]:.4g} for {self.steps_stuck(lead):,} steps, although the weights "
            f"change: the gradient norm is {figure(step.grad_norm or 0)}, and a step moves the weights by "
            f"{figure(step.update_ratio or 0)} of their norm."
        )
        advice = (
            "If a reference model or a target shares its weights with the model, give it its own with copy.deepcopy. "
            "Otherwise, look for a clamp on the loss, or for code that undoes each update."
        )
        return message, self.recent.fix(advice, onset, "check", "--steps")

    def _value(self, step: Step, subject: int) -> float | None:
        return step.terms.get(self._subjects[subject]) if subject else step.loss

    def _gradient_varies(self) -> bool:
        """At a bound that the weights are held to, it does not."""
        last, before = self.recent.steps[-1].grad_norm or 0, self.recent.steps[-2].grad_norm or 0
        return abs(last - before) > FAR**2 * _NEGLIGIBLE * last


class TinyUpdateDetector(_ProgressDetector):
    """The detector of updates that are far too small to change the loss."""

    state = "The updates were too small to change {}"

    def can_judge(self, step: Step) -> bool:
        return bool(step.update_ratios and step.loss) and super().can_judge(step)

    def holds(self, step: Step, subject: int) -> bool:
        """With no update at all, it is `lost_update`. With next to no gradient, the model has converged."""
        loss, ratio = abs(step.loss or 0), step.update_ratio or 0
        is_tiny = ratio < _NEGLIGIBLE and _reach(step) < _NEGLIGIBLE * loss and any(step.rates or [1])
        # Far-off targets make the slope look small too. Updates at the edge of float32 tell those apart.
        least_slope = loss * (_NEGLIGIBLE if ratio < ROUNDING / FAR else 1 / FAR**2)
        return is_tiny and self._slope(step) > least_slope

    def is_worth_telling(self, subjects: Sequence[int], onset: Step) -> bool:
        """A warm-up begins with such updates, and a decay comes to them little by little."""
        steps = self.recent.steps
        is_warming_up = sum(steps[-1].rates) > sum(onset.rates)
        return not is_warming_up and (onset is self.recent.first or self.recent.has_rate_collapsed(onset))

    def describe(self, subjects: Sequence[int], onset: Step) -> tuple[str, str]:
        rate = f"With a learning rate of {figure(max(onset.rates))}, a" if onset.rates else "A"
        ratio, loss = figure(onset.update_ratio or 0), figure(onset.loss or 0)
        message = (
            f"The optimizer's updates are too small to change the loss. {rate} step moves the weights by {ratio} of "
            f"their norm, which can change the loss of {loss} by at most {figure(_reach(onset))}."
        )
        return message, self.recent.fix("Raise the learning rate.", onset, "leaves", "--step")

    def _slope(self, step: Step) -> float:
        """As `_reach`, for a change as large as the weights themselves."""
        return (step.grad_norm or 0) * math.hypot(*step.weight_norms or ())
