"""label_shift: a causal model is taught the token that it has just read, or one further on than the next.

model(input_ids=text[:, :-1], labels=text[:, 1:])    # transformers shifts the labels again
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import library_line, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.teaching import at_site
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.teaching import Shift, ShiftTrial
from gradtrace_cli.model.trace import Finding


class LabelShift(Rule):
    """The rule for targets that are not shifted by one against the inputs."""

    kind = "label_shift"
    spoils_what_lies_before = True
    needs = (ShiftTrial,)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for trial in seen.all(ShiftTrial):
            if trial.shift is not None:
                yield at_site(_finding(trial.shift), seen.trace, trial.shift.loss)


def _finding(shift: Shift) -> Finding:
    library = library_line(shift.loss)
    if shift.offset == 0:
        message = (
            "Each position of this causal model is trained to predict its own input token, instead of the next one."
        )
        fix = "Shift the targets by one: predict tokens[:, 1:] from tokens[:, :-1]."
        target = "the input at that same position"
    else:
        message = f"Each position is trained to predict the token {shift.offset} places ahead, instead of the next one."
        fix = "Shift the targets once, by one: the output at position t is compared with the input at t + 1."
        if library[1] is not None:
            fix = "Pass the inputs themselves as the labels. The library's loss shifts them."
        target = f"{shift.offset} places after the last input that the position reads"
    location = (shift.picked_at or shift.loss).location
    finding = Finding(LabelShift.kind, "error", message, location, [], fix)
    finding.evidence = [f"At all {shift.positions:,} positions that can be compared, the target is {target}."]
    finding.related = related(("the loss is here", shift.loss.location), library, besides=location)
    finding.confirmed = (
        "The loss's gradient shows which target each position has. "
        f"In a rerun with the token at position {shift.changed_position} "
        "replaced, no earlier prediction changed, so the model is causal."
    )
    if shift.offset > 2 or not shift.has_memory:
        meant = "it may be a forecast" if shift.has_memory else "no position sees another, so it may not be a sequence"
        finding.severity, finding.message = "note", f"{message} That may be deliberate: {meant}."
    return finding
