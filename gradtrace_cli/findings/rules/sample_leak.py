"""sample_leak: the prediction for one sample depends on the input of another.

summary = state.reshape(batch, 2 * hidden)    # state has shape (2, batch, hidden)
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import spoken
from gradtrace_cli.findings.leaks import leak_finding
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model import operations
from gradtrace_cli.model.evidence import Backward, ModuleSites
from gradtrace_cli.model.experiments import SampleTrial
from gradtrace_cli.model.trace import Finding


class SampleLeak(Rule):
    """The rule for a prediction that depends on another sample's input."""

    kind = "sample_leak"
    spoils_what_lies_before = True
    needs = (SampleTrial, ModuleSites)

    def __init__(self) -> None:
        self._was_tried = False

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        self._was_tried |= seen.first(SampleTrial) is not None
        for leak in filter(None, (trial.leak for trial in seen.all(SampleTrial))):
            message = (
                f"This {spoken(leak.op)} mixes the samples of a batch, "
                "so each prediction depends on other samples' inputs."
            )
            evidence = f"The {leak.size} samples lie along axis {leak.axis} of the input."
            finding = leak_finding(seen.trace, self.kind, leak, message, evidence, _fix_for(leak.op))
            finding.confirmed = (
                f"In a rerun with sample {leak.position} replaced, its own prediction changes by "
                f"{leak.own_change:.2g}, and another sample's by {leak.change:.2g}."
            )
            if leak.op in operations.STATISTICS and finding.severity == "error":
                finding.severity = "warning"  # a few methods do normalise a batch as a whole
            yield finding

    def unchecked(self, timeline: Timeline) -> str | None:
        return None if self._was_tried else "the forward pass was not rerun"


def _fix_for(op: str) -> str:
    if op in operations.STATISTICS:
        return "It gives one number for the whole batch. Pass dim= with every axis but the batch, and keepdim=True."
    if op in operations.RESHAPES:
        return "A reshape does not swap axes. Use transpose or permute first, to put the batch in its place."
    if op in operations.RECURRENT_LAYERS | operations.ATTENTION_LAYERS:
        return "It takes the batch axis for the sequence. Set batch_first to match its input, or transpose the input."
    if op in operations.ADDITIONS | operations.SCALINGS | {"cat"}:
        return (
            "Its operands have the samples in different orders. Check whether repeat should be repeat_interleave, "
            "or the reverse."
        )
    return "It works along the batch axis. Pass the dim of the features or classes."
