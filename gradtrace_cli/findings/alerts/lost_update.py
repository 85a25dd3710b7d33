"""A parameter gets a gradient of some size, and the steps leave it exactly as it was."""

from __future__ import annotations

from collections.abc import Sequence

from gradtrace_cli.findings.alerts.detector import Recent, figure, listed
from gradtrace_cli.findings.alerts.lasting import LastingDetector
from gradtrace_cli.findings.alerts.scales import FAR
from gradtrace_cli.model.history import Step


class LostUpdateDetector(LastingDetector):
    """The detector of parameters that get a gradient and do not move."""

    kind = "lost_update"
    shows_in = "update"
    state = "optimizer.step() did not change {}"

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._highest_rate = 0.0
        self._weights: Sequence[float] = ()

    def can_judge(self, step: Step) -> bool:
        return step.update_ratios is not None and super().can_judge(step)

    def learn(self, latest: Step) -> None:
        self._highest_rate = max([self._highest_rate, *latest.rates])
        self._weights = latest.weight_norms or ()

    def holds(self, step: Step, subject: int) -> bool:
        if step.update_ratios is None or step.weight_norms is None or step.update_ratios[subject] != 0:
            return False
        if step.weight_norms[subject] != self._weights[subject]:  # the sample missed the rows that moved
            return False
        # Rounding noise, or the gradient of a model that has converged, is too small to move anything.
        start = self.recent.first.grad_norm if self.recent.first else None
        if step.grad_norms[subject] <= max((step.grad_norm or 0) / FAR, start or 0) / FAR**2:
            return False
        if not any(step.rates):
            return True
        # So is the end of a decay. A group at a rate of 0 beside others that learn is frozen on purpose.
        return step.rates[self.recent.parameters[subject].group] > self._highest_rate / FAR**2

    def describe(self, subjects: Sequence[int], onset: Step) -> tuple[str, str]:
        names = listed(self.recent.names(subjects))
        if onset.rates and not any(onset.rates):
            message = "The weights have stopped changing, because the learning rate has been 0 since this step."
            advice = "Check the scheduler's total number of steps, and how often scheduler.step() is called."
        elif onset.clip == 0:
            message = f"The gradient of {names} is cleared between backward() and optimizer.step()."
            advice = "Call zero_grad() before backward(), or after optimizer.step()."
        else:
            name, norm = self.recent.parameters[subjects[0]].name, figure(onset.grad_norms[subjects[0]])
            message = f"optimizer.step() does not change {names}, although {name} has a gradient of norm {norm}."
            advice = "Check that those parameters are still in the optimizer, or raise the learning rate."
            if self.recent.parameters[subjects[0]].is_narrow:
                advice = "Half precision rounds small updates away. Keep the weights in float32, and use autocast."
        return message, self.recent.fix(advice, onset, "leaves", "--step")
