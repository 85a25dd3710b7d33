"""A weight's gradient is many orders below its own past and the rest of the model's."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gradtrace_cli.findings.alerts.detector import Recent, figure, listed
from gradtrace_cli.findings.alerts.lasting import LastingDetector
from gradtrace_cli.findings.alerts.scales import FAR, NEW, ROUNDING
from gradtrace_cli.findings.alerts.weights import FIND_THE_WRITE, grown_weights
from gradtrace_cli.model.history import Step

_RECOVERY = 1 / FAR**2  # of its highest share of the whole gradient
_FALL = _RECOVERY**2


class VanishingDetector(LastingDetector):
    """The detector of weights whose gradient has fallen by many orders and stays there."""

    kind = "vanishing"
    state = "The gradient of {} was very close to 0"

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._highest = [0.0] * len(recent.parameters)
        self._highest_share = [0.0] * len(recent.parameters)

    def learn(self, latest: Step) -> None:
        """From the least of a few steps, so that one spike does not set the standard."""
        steps = [step for step in itertools.islice(reversed(self.recent.steps), NEW) if self.can_judge(step)]
        whole = max((step.grad_norm or 0 for step in steps), default=0)
        if whole:
            norms = list(map(min, zip(*(step.grad_norms for step in steps), strict=True)))
            self._highest = list(map(max, self._highest, norms))
            self._highest_share = [
                max(share, norm / whole) for share, norm in zip(self._highest_share, norms, strict=True)
            ]

    def holds(self, step: Step, subject: int) -> bool:
        norm = step.grad_norms[subject]
        if norm <= 0 or not self.recent.parameters[subject].is_matrix:
            return False
        share = norm / (step.grad_norm or norm)
        if self.is_stuck(subject) and share < _RECOVERY * self._highest_share[subject]:
            # A saturated softmax may leave rounding noise, which creeps up as the weights grow. That is no recovery.
            return True
        if norm < _FALL * self._highest[subject]:
            # All gradients fall together as a model converges. That is trouble only if nothing has been learned.
            return share < _FALL * self._highest_share[subject] or self._has_learned_nothing(step)
        # Adam makes full steps of a small gradient, down to its eps.
        return share < ROUNDING and (step.update_ratios is None or 0 <= step.update_ratios[subject] < ROUNDING)

    def _has_learned_nothing(self, step: Step) -> bool:
        start = self.recent.first.loss if self.recent.first else None
        return start is not None and step.loss is not None and step.loss > start + abs(start) / FAR

    def is_worth_telling(self, subjects: Sequence[int], onset: Step) -> bool:
        """Between measured updates, `holds` cannot tell whether a small gradient still moves its weight."""
        measured = next((step for step in reversed(self.recent.steps) if step.update_ratios), onset)
        return any(self.holds(measured, parameter) for parameter in subjects)

    def describe(self, subjects: Sequence[int], onset: Step) -> tuple[str, str]:
        recent, lead = self.recent, subjects[0]
        name, *others = recent.names(subjects)
        norm, highest = onset.grad_norms[lead], self._highest[lead]
        change = f"fell from {figure(highest)} to {figure(norm)}" if norm < _FALL * highest else f"is {figure(norm)}"
        whole = f"the total gradient norm is {figure(onset.grad_norm or 0)}"
        message = f"Almost no gradient reaches {name}: its gradient norm {change}, and {whole}."
        if others:
            message += f" The gradient of {listed(others)} has vanished too."
        grown, how_grown = grown_weights(recent, onset)
        if not grown:  # a softmax can saturate before its weights stand out
            grown, how_grown = grown_weights(recent, recent.steps[-1])
        if grown:
            message += f" {how_grown}"
        advice = "Look for a saturated sigmoid, tanh or softmax next to that layer, or add a residual connection."
        return message, recent.fix(FIND_THE_WRITE if self.was_overwritten(onset) else advice, onset, "grads", "--step")
