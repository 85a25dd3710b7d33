"""Gradients that were there at first, and that training has made zero."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradtrace_cli.findings.common import related
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model import operations
from gradtrace_cli.model.course import MeasuredStep
from gradtrace_cli.model.trace import Finding

_FEWEST_SILENT_STEPS = 50


def after_steps(finding: Finding, timeline: Timeline, key: int | None = None) -> Finding:
    """An activation that passed a gradient at first is not at fault for passing none now: its input has changed.

    The finding moves to the optimizer, where those of all such layers become one. `key` is that of a leaf behind it.
    """
    ops = {operations.operation_of(node.grad_fn) for node in finding.nodes}
    keys = [key] if key is not None else [k for k, leaf in timeline.leaves.items() if leaf.name in finding.tensors]
    stepped = (optimizer for optimizer in timeline.optimizers.values() if timeline.stepped[optimizer.key])
    owners = [optimizer for optimizer in stepped if not set(keys).isdisjoint(optimizer.keys)]
    # With several optimizers, the steps of another may be the cause, as a discriminator's are.
    if not ops or not ops <= operations.RECTIFIERS | operations.SATURATING or len(owners) != len(timeline.optimizers):
        return finding
    return replace(
        finding,
        message=f"Training with this optimizer has pushed the inputs of a {min(ops)} into the range where its "
        "gradient is zero.",
        location=owners[0].site.location,
        evidence=[finding.message, *finding.evidence],
        related=related((f"the {min(ops)}", finding.location), *finding.related, besides=owners[0].site.location),
        fix="Lower the learning rate, warm it up, or normalise the layer's input.",
    )


@dataclass
class _Silence:
    first_loss: float | None = None
    has_had_gradient: bool = False
    since: MeasuredStep | None = None  # the first of the latest steps in a row that had none
    latest: MeasuredStep | None = None


class Silences:
    """For each optimizer, the steps at the end of the run in which all its gradients were zero."""

    def __init__(self) -> None:
        self._by_optimizer: dict[int, _Silence] = {}

    def add(self, step: MeasuredStep) -> None:
        silence = self._by_optimizer.setdefault(step.optimizer, _Silence())
        if silence.first_loss is None and step.loss:
            silence.first_loss = step.loss[0]
        if any(norm > 0 for norm in step.grad_norms):
            silence.has_had_gradient, silence.since = True, None
        elif 0 in step.grad_norms:
            silence.since, silence.latest = silence.since or step, step

    def findings(self, timeline: Timeline) -> Iterator[Finding]:
        """A loss that has fallen may have nothing left to teach, so it must be as high as it was at first."""
        for silence in self._by_optimizer.values():
            since, latest, first_loss = silence.since, silence.latest, silence.first_loss
            if not silence.has_had_gradient or since is None or latest is None or first_loss is None:
                continue
            count = latest.number - since.number + 1
            if count >= _FEWEST_SILENT_STEPS and latest.loss and latest.loss[0] >= first_loss > 0:
                yield Finding(
                    "zero",
                    "error",
                    f"From step {since.number:,} on, this optimizer gets only zero gradients, and its loss stays high.",
                    latest.site.location,
                    [timeline.name_of(key) for key in latest.keys],
                    f"Run check again with --steps {since.call + 10} to name the operation that passes no gradient.",
                    [
                        f"The gradients were zero in each of the last {count:,} steps. "
                        f"The loss was {first_loss:.3g} at first, and is now {latest.loss[0]:.3g}."
                    ],
                )
