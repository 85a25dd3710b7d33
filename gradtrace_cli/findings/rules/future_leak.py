"""future_leak: in a task that predicts what comes next, an output depends on the input that it is to predict.

nn.Conv1d(width, width, 3, padding=1)    # padded on both sides, so it sees one position ahead
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradtrace_cli.findings.common import spoken
from gradtrace_cli.findings.leaks import leak_finding
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward, ModuleSites
from gradtrace_cli.model.experiments import FutureTrial
from gradtrace_cli.model.trace import Finding

_MASK = "Check the mask: each position may see itself and those before it. "
_FIXES = {
    "scaled_dot_product_attention": f"{_MASK}Pass is_causal=True, or a boolean mask that is True where it may attend.",
    "multi_head_attention_forward": f"{_MASK}In MultiheadAttention, True, or -inf in a float mask, blocks a position.",
    "conv": "Pad on the left only, as in F.pad(x, ((kernel - 1) * dilation, 0)), with padding=0 in the layer.",
    "pool": "Pad on the left, so that each window ends at its own position.",
    "norm": "Normalise each position by itself, over the features only.",
    **dict.fromkeys(("lstm", "gru", "rnn"), "Use bidirectional=False."),
    **dict.fromkeys(
        ("masked_fill", "softmax", "where", "add", "mul"), f"{_MASK}Fill the rest with -inf before the softmax."
    ),
}


class FutureLeak(Rule):
    """The rule for an output that depends on the input that it is to predict."""

    kind = "future_leak"
    spoils_what_lies_before = True
    needs = (FutureTrial, ModuleSites)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for trial in seen.all(FutureTrial):
            leak = trial.leak
            if leak is None:
                continue
            message = f"This {spoken(leak.op)} lets an output see the input that it is to predict."
            evidence = "The targets are the model's own later inputs, so no prediction may depend on a later input."
            fixes = (fix for word, fix in _FIXES.items() if word in leak.op)
            fix = next(fixes, "Let each position use only itself and those before it.")
            confirmed = (
                f"In a rerun with other inputs from position {leak.position} of {leak.size} onwards, "
                "the prediction of that "
                f"position or an earlier one changed by {leak.change:.2g}. It should not change at all."
            )
            yield replace(leak_finding(seen.trace, self.kind, leak, message, evidence, fix), confirmed=confirmed)
