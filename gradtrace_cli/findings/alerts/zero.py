"""A layer's gradient is exactly zero, and stays so."""

from __future__ import annotations

from collections.abc import Sequence

from gradtrace_cli.findings.alerts.detector import listed
from gradtrace_cli.findings.alerts.lasting import LastingDetector
from gradtrace_cli.findings.alerts.movers import grown_weights
from gradtrace_cli.model.history import Step

_DEAD = 0.99  # of a layer's units


class ZeroDetector(LastingDetector):
    """The detector of layers whose gradient stays exactly zero."""

    kind = "zero"

    def holds(self, step: Step, parameter: int) -> bool:
        return step.grad_norms[parameter] == 0 and not self._is_solved(step)

    def _is_solved(self, step: Step) -> bool:
        """A margin that every sample meets leaves no loss, and so no gradient."""
        start = self.recent.first.loss if self.recent.first else None
        return step.loss is not None and bool(start) and abs(step.loss) <= 1e-6 * abs(start or 0)

    def is_worth_telling(self, parameters: Sequence[int], onset: Step) -> bool:
        """A bias alone may cancel out, as a critic's last one does."""
        known = self.recent.parameters
        return any(known[at].is_matrix for at in parameters) or not any(parameter.is_matrix for parameter in known)

    def describe(self, parameters: Sequence[int], onset: Step) -> tuple[str, str]:
        recent = self.recent
        names = listed(recent.names(parameters))
        if onset is recent.first:
            message = f"The gradient of {names} has been exactly 0 from the start."
            return message, recent.fix("Find what multiplies it by zero.", onset, "check", "--steps")
        message = f"The gradient of {names} became exactly 0, and stayed so."
        samples = recent.history.activity
        fractions = samples[-1].dead if samples and samples[-1].step >= onset.number else {}
        dead = next((path for path, fraction in fractions.items() if fraction >= _DEAD), None)
        grown, how_grown = grown_weights(recent, onset)
        if dead is None and grown:
            message += f" {how_grown}"
            advice = "Large weights saturate a softmax or a tanh. Normalise its input, or add weight decay."
        elif dead is None:
            advice = "Look for dead or saturated units, or for a factor that has become 0."
        else:
            message += f" At {dead}, {fractions[dead]:.0%} of the ReLU units are dead."
            advice = (
                "A large update can push all of a ReLU's inputs below 0. Lower the learning rate, or use LeakyReLU."
            )
        return message, recent.fix(advice, onset, "grads", "--step")
