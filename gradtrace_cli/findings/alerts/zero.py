"""A layer's gradient is exactly zero, or no longer arrives, and stays so."""

from __future__ import annotations

from collections.abc import Sequence

from gradtrace_cli.findings.alerts.detector import listed
from gradtrace_cli.findings.alerts.lasting import LastingDetector
from gradtrace_cli.findings.alerts.scales import BLOCK, FAR, LASTING, ROUNDING
from gradtrace_cli.findings.alerts.weights import FIND_THE_WRITE, grown_weights
from gradtrace_cli.model.history import MISSING, Step


class ZeroDetector(LastingDetector):
    """The detector of layers whose gradient stays exactly zero."""

    kind = "zero"
    state = "The gradient of {} was exactly 0"

    def holds(self, step: Step, subject: int) -> bool:
        return step.grad_norms[subject] == 0 and subject not in step.frozen and not self._is_solved(step)

    def _is_solved(self, step: Step) -> bool:
        """A margin that every sample meets leaves no loss, and so no gradient."""
        start = self.recent.first.loss if self.recent.first else None
        return step.loss is not None and bool(start) and abs(step.loss) <= ROUNDING * abs(start or 0)

    def is_worth_telling(self, subjects: Sequence[int], onset: Step) -> bool:
        """A bias alone may cancel out, as a critic's last one does."""
        known = self.recent.parameters
        return any(known[at].is_matrix for at in subjects) or not any(parameter.is_matrix for parameter in known)

    def describe(self, subjects: Sequence[int], onset: Step) -> tuple[str, str]:
        recent = self.recent
        names = listed(recent.names(subjects))
        if onset is recent.first:
            message = f"The gradient of {names} has been exactly 0 since the first step."
            advice = "Look for a factor of 0, a mask or dead ReLU units before or after those layers."
            return message, recent.fix(advice, onset, "check", "--steps")
        message = f"The gradient of {names} became exactly 0, and has stayed 0 since."
        samples = recent.history.activity
        fractions = samples[-1].dead if samples and samples[-1].step >= onset.number else {}
        dead = next((path for path, fraction in fractions.items() if 1 - fraction <= 1 / FAR**2), None)
        grown, how_grown = grown_weights(recent, onset)
        if dead is None and grown:
            message += f" {how_grown}"
            advice = "Large weights can saturate a softmax or a tanh. Normalise its input, or add weight decay."
        elif dead is None:
            advice = "Look for dead ReLU units, a saturated sigmoid or tanh, or a factor that has become 0."
        else:
            message += f" At module {dead}, {fractions[dead]:.0%} of the ReLU units gave 0 for a whole batch."
            advice = (
                "A large update can push all of a ReLU's inputs below 0. Lower the learning rate, or use LeakyReLU."
            )
        return message, recent.fix(FIND_THE_WRITE if self.was_overwritten(onset) else advice, onset, "grads", "--step")


class NoGradientDetector(LastingDetector):
    """The detector of layers that had a gradient, and get none any more though they are still in use."""

    kind = "zero"
    state = "No gradient reached {}"

    def can_judge(self, step: Step) -> bool:
        return True

    def holds(self, step: Step, subject: int) -> bool:
        return step.grad_norms[subject] == MISSING or subject in step.frozen

    def is_worth_telling(self, subjects: Sequence[int], onset: Step) -> bool:
        """What never had one is for `check`. It takes a sample of the activations to tell whether a layer rests."""
        return onset is not self.recent.first and self.steps_stuck(subjects[0]) >= LASTING * BLOCK

    def excuse(self, subjects: Sequence[int], onset: Step) -> str:
        said = f"{self.state.format(listed(self.names(subjects)))} from this step on. This is not an alert, because"
        thawed = [subject for subject in subjects if subject not in self.recent.steps[-1].frozen]
        if not thawed:
            return f"{said} requires_grad was set to False."
        own = {parameter.name.rpartition(".")[0] for parameter in self.recent.parameters}
        since = (sample for sample in self.recent.history.activity if sample.step > onset.number)
        called = {path for sample in since for path in sample.rms} & own
        if called.isdisjoint(name.rpartition(".")[0] for name in self.names(thawed)):
            return f"{said} those layers were not seen to run."
        return ""

    def describe(self, subjects: Sequence[int], onset: Step) -> tuple[str, str]:
        message = (
            f"No gradient has reached {listed(self.names(subjects))} since this step, although those layers still run "
            "and have requires_grad=True."
        )
        advice = "Look for a .detach() after them, or for a loss term that is left out from this step on."
        return message, self.recent.fix(advice, onset, "leaves", "--step")
