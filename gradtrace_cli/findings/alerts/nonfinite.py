"""A loss, a gradient or a weight becomes NaN or inf."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Detector, Recent, figure, growth, listed
from gradtrace_cli.findings.alerts.scales import BLOCK, FAR, LASTING
from gradtrace_cli.model.history import MISSING, MOST_SKIPS, Alert, Step

_STEPS_TO_END = LASTING * BLOCK  # without one
_IN_BACKWARD = "Look for an operation with an infinite derivative, such as sqrt(0), or log(0) behind a torch.where."


@dataclass
class _Outbreak:
    onset: Step
    first: list[str]
    text: str
    advice: str
    last: Step
    count: int = 1
    steps_since: int = 0


class NonfiniteDetector(Detector):
    """The detector of a NaN or inf in the loss, the gradient or the weights."""

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._events: list[_Outbreak] = []
        self._skips = 0

    def see(self, step: Step) -> None:
        self._skips = self._skips + 1 if step.skipped else 0
        is_gradient_bad = self._skips >= MOST_SKIPS if step.skipped else _is_bad(step.grad_norm)
        is_bad = is_gradient_bad or _is_bad(step.loss) or _is_bad(step.update_ratio)
        event = self._events[-1] if self._events and self._events[-1].steps_since < _STEPS_TO_END else None
        if event is not None and is_bad:
            event.last, event.count, event.steps_since = step, event.count + 1, 0
        elif event is not None:
            event.steps_since += 1
        elif is_bad:
            self._events.append(self._begin(step))

    def alerts(self) -> list[Alert]:
        return list(map(self._alert, self._events))

    def _begin(self, step: Step) -> _Outbreak:
        recent = self.recent
        gradients = self._bad_among(step.grad_norms)
        if weights := self._bad_among(step.weight_norms or ()):
            text = f"There was already NaN or inf in {listed(weights)} when this step began."
            advice = "Check the previous step, and any other code that writes to the weights."
            return _Outbreak(step, weights, text, advice, step)
        if _is_bad(step.loss) and self._has_run_away():
            text = f"The loss became {step.loss}, after it had grown to {figure(recent.steps[-2].loss or 0)}."
            return _Outbreak(step, gradients, text, "Find what made the loss grow before this step.", step)
        if _is_bad(step.loss):
            text = f"The loss was {step.loss}, so the problem is in the batch or in the forward pass."
            # It reaches every gradient, so those say nothing of where it began.
            own = gradients if len(gradients) < sum(norm != MISSING for norm in step.grad_norms) else []
            advice = "Check that batch for NaN or inf, and then any log, division or exp in the model or the loss."
            return _Outbreak(step, own, text, advice, step)
        if step.skipped:
            onset = recent.steps[-MOST_SKIPS]
            text = f"GradScaler skipped {MOST_SKIPS} steps in a row, as the gradient was NaN or inf at every scale."
            return _Outbreak(onset, gradients, text, _IN_BACKWARD, step, MOST_SKIPS)
        if gradients:
            text = f"The gradient of {listed(gradients)} was NaN or inf, although the loss was finite."
            return _Outbreak(step, gradients, text, _IN_BACKWARD, step)
        updates = self._bad_among(step.update_ratios or ())
        where = listed(updates or ["the weights"])
        text = f"optimizer.step() put NaN or inf in {where}, although the gradient was finite."
        advice = "Check the learning rate. In float16, also check the optimizer's eps, since 1e-8 is rounded to 0."
        return _Outbreak(step, updates, text, advice, step)

    def _has_run_away(self) -> bool:
        first, steps = self.recent.first, self.recent.steps
        return first is not None and len(steps) > 1 and growth(first.loss, steps[-2].loss) > FAR**3

    def _bad_among(self, values: Iterable[float]) -> list[str]:
        """Weights come before biases, and the last first, as backward reaches it first."""
        bad = [at for at, value in enumerate(values) if _is_bad(value)]
        return self.recent.names(sorted(bad, key=lambda at: (not self.recent.parameters[at].is_matrix, -at)))

    def _alert(self, event: _Outbreak) -> Alert:
        onset, end = event.onset, event.last.number if event.steps_since else None
        if end is None:
            outcome = " The run did not recover." if event.count > 1 else ""
        else:
            outcome = " The next step was finite." if event.count == 1 else f" It kept happening until step {end:,}."
        fix = self.recent.fix(event.advice, onset, "check", "--steps")
        term = next((name for name, value in onset.terms.items() if _is_bad(value)), None)
        whose = f" The loss term {term} was {onset.terms[term]}." if term else ""
        first, message = event.first[:MOST_FIRST], event.text + whose + outcome
        return Alert(
            "nonfinite", onset.number, onset.call, first, message, fix, end, None, onset.track, term, onset.number
        )


def _is_bad(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)
