"""no_progress: the gradient is not zero, and yet no update can change the loss.

reference = policy    # and not a frozen copy, so DPO's margin is always zero
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import nodes_at, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.teaching import at_site, line_that_differs
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.teaching import Cancelling, ProgressTrial
from gradtrace_cli.model.trace import Finding, Trace


class NoProgress(Rule):
    """The rule for a term of the loss that compares a model with itself."""

    kind = "no_progress"
    spoils_what_lies_before = True
    needs = (ProgressTrial,)

    def __init__(self) -> None:
        self._was_tried = False

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for trial in seen.all(ProgressTrial):
            self._was_tried = True
            if trial.found is not None and (norm := _gradient_through(seen.trace, trial.found)):
                yield at_site(_finding(trial.found, norm), seen.trace, trial.found.site)

    def unchecked(self, timeline: Timeline) -> str | None:
        return None if self._was_tried else "no line called backward twice"


def _gradient_through(trace: Trace, found: Cancelling) -> float:
    """Without one, the term only does nothing, as a KL penalty against the policy itself does."""
    grads = (trace.tensors[tensor].grad for node in nodes_at(trace, found.site) for tensor in trace.outputs[node])
    return max((grad.norm for grad in grads if grad is not None), default=0.0)


def _finding(found: Cancelling, norm: float) -> Finding:
    location = line_that_differs(found.second_pass, found.site)
    return Finding(
        NoProgress.kind,
        "error",
        "The loss compares the model with a reference that uses the same weights, so no update can change it.",
        location,
        [],
        "Compute the reference with a frozen copy, as in copy.deepcopy(model).requires_grad_(False), "
        "or with the adapter off.",
        [f"The term stays at {found.value:.4g}, while its gradient, of norm {norm:.2g}, goes on pushing the weights."],
        related(("the two are compared here", found.site.location), besides=location),
        confirmed=(
            "In a rerun with every weight changed at random, "
            f"both sides of the comparison changed by up to {found.moved:.2g}, "
            "and the term did not change at all."
        ),
    )
