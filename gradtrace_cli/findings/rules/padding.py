"""padding: padding counts in the loss, changes a real position's result, or hides the end token.

pooled = states.mean(1)    # over the padded positions too
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import library_line, related, spoken
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.teaching import at_site
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward, ModuleSites
from gradtrace_cli.model.teaching import PaddingEffect, PaddingFault, PaddingTrial
from gradtrace_cli.model.trace import Finding

_ATTENTION_FIX = "Give every call the padding's mask: attention_mask, key_padding_mask or attn_mask."
_POOLING_FIX = "Pool over the real positions only: mask the others first, and divide by each row's own length."
_SPREAD_FIXES = {
    **dict.fromkeys(("attention", "Attention", "Transformer", "softmax", "matmul", "bmm", "einsum"), _ATTENTION_FIX),
    **dict.fromkeys(("lstm", "gru", "rnn"), "Pass the rows through pack_padded_sequence, with their lengths."),
    **dict.fromkeys(("mean", "sum", "max", "pool"), _POOLING_FIX),
    "conv": "Set the padded positions to zero before each convolution.",
}


class Padding(Rule):
    """The rule for padding that has a part in what the model learns."""

    kind = "padding"
    spoils_what_lies_before = True
    needs = (PaddingTrial, ModuleSites)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for trial in seen.all(PaddingTrial):
            if trial.fault is not None:
                yield at_site(_finding(trial.fault), seen.trace, trial.fault.site)


def _finding(fault: PaddingFault) -> Finding:
    message, evidence, fix, role = _WORDS[fault.effect](fault)
    location = fault.site.location
    finding = Finding(Padding.kind, "warning", message, location, [], fix)
    finding.evidence = [f"{fault.padded:,} of the batch's {fault.total:,} positions are padding ({fault.filler})."]
    finding.evidence += filter(None, [evidence])
    other = fault.other_line.location if fault.other_line else None
    finding.related = related((role, other), library_line(fault.site), besides=location)
    finding.confirmed = _confirmation(fault)
    if fault.looks_meant is not None:
        finding.severity, finding.message = "note", f"{message} That may be deliberate: {fault.looks_meant}."
    return finding


def _confirmation(fault: PaddingFault) -> str:
    if fault.effect is PaddingEffect.HIDES_END:
        return "The loss's gradient shows which target each position is trained on."
    how = "real values in place of the padding, under the same masks"
    if fault.effect is PaddingEffect.POSITIONS:
        how = "each row's positions counted from its first real token"
    return f"In a rerun with {how}, the result changed by {100 * fault.change:.2g}%. It should not change at all."


def _taught(fault: PaddingFault) -> tuple[str, str, str, str]:
    return (
        "This loss counts the padded positions.",
        f"They make up {fault.count:,} of its {fault.out_of:,} terms.",
        "Set their labels to -100, or multiply their losses by the mask and divide by its sum.",
        "the targets are made here",
    )


def _picked(fault: PaddingFault) -> tuple[str, str, str, str]:
    return (
        "This takes the same position of every row, which in the shorter rows is padding.",
        f"That is so in {fault.count:,} of {fault.out_of:,} rows.",
        "Take each row's own last position, as in states[torch.arange(len(lengths)), lengths - 1].",
        "",
    )


def _spreads(fault: PaddingFault) -> tuple[str, str, str, str]:
    fixes = (fix for word, fix in _SPREAD_FIXES.items() if word in fault.op)
    message = f"This {spoken(fault.op)} lets the padding change the results for the real positions."
    return message, "", next(fixes, "Mask the padded positions before this."), "the layer is built here"


def _positions(fault: PaddingFault) -> tuple[str, str, str, str]:
    return (
        "The position ids count the padding too, so a row's result depends on how much padding it has.",
        f"{fault.count:,} of {fault.out_of:,} rows are padded on the left, and all get the same position ids.",
        "Pass position_ids=(mask.cumsum(-1) - 1).clamp(min=0), or pad on the right.",
        "",
    )


def _hides_end(fault: PaddingFault) -> tuple[str, str, str, str]:
    return (
        "The end token is masked together with the padding, so the model is never taught to stop.",
        f"The texts themselves end in {fault.filler}, and none of the {fault.out_of:,} targets is that token.",
        "Mask the labels by position, with the lengths or the attention mask, or pad with a token of its own.",
        "the loss is here",
    )


_WORDS = {
    PaddingEffect.TAUGHT: _taught,
    PaddingEffect.PICKED: _picked,
    PaddingEffect.SPREADS: _spreads,
    PaddingEffect.POSITIONS: _positions,
    PaddingEffect.HIDES_END: _hides_end,
}
