"""loss_misuse: the loss compares every prediction with every target, or gets its input in the wrong form.

F.mse_loss(prediction, target)    # shapes (N,) and (N, 1)
F.cross_entropy(logits.softmax(1), labels)
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtrace_cli.findings.common import at_nodes, line_of_node, parameters_behind, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model import operations
from gradtrace_cli.model.evidence import Backward, ModuleSites
from gradtrace_cli.model.experiments import AllPairs, WrongForm
from gradtrace_cli.model.trace import Finding, Trace

_FIXES = {
    "logits": "Give it the values from before the {activation}. It applies that itself.",
    "log-probabilities": "Give it log_softmax of the logits.",
    "probabilities": "Give it softmax of the logits, or pass log_target=True with log_softmax.",
}


class LossMisuse(Rule):
    """The rule for a loss whose inputs have the wrong shape or form."""

    kind = "loss_misuse"
    spoils_what_lies_before = True
    needs = (AllPairs, WrongForm, ModuleSites)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for pairs in seen.all(AllPairs):
            yield at_nodes(_all_pairs(seen.trace, pairs), seen.trace, [_pairing_node(seen.trace, pairs)])
        for form in seen.all(WrongForm):
            yield at_nodes(_wrong_form(seen, form), seen.trace, [form.node if form.made_by is None else form.made_by])

    def accounts_for(self, own: Finding, other: Finding) -> bool:
        """The log of a target that is negative already is NaN."""
        return other.kind in ("nonfinite", "zero") and own.location == other.location


def _pairing_node(trace: Trace, pairs: AllPairs) -> int:
    """The operation that broadcast, or if it made no node, the one that averaged."""
    before = reversed(range(pairs.node + 1))
    return next((node for node in before if trace.nodes[node].site == pairs.site), pairs.node)


def _all_pairs(trace: Trace, pairs: AllPairs) -> Finding:
    first, second = pairs.shapes
    count, terms = math.prod(first), math.prod(pairs.result)
    return Finding(
        LossMisuse.kind,
        "note" if pairs.spelled_out else "error",
        f"This {pairs.op} pairs every sample with every other, and the loss averages over all the pairs.",
        pairs.site.location,
        parameters_behind(trace, trace.outputs[pairs.node]),
        "Give both the same shape, with .squeeze(-1) on the one or .unsqueeze(-1) on the other.",
        [f"Shapes {first} and {second} broadcast to {pairs.result}: {terms:,} terms and not {count:,}."],
        related(("averaged here", trace.nodes[pairs.node].site.location), besides=pairs.site.location),
    )


def _wrong_form(seen: Backward, form: WrongForm) -> Finding:
    trace, used = seen.trace, line_of_node(seen, form.node)
    location, activation = used, "activation"
    if form.made_by is not None:
        location, activation = line_of_node(seen, form.made_by), trace.nodes[form.made_by].op
    return Finding(
        LossMisuse.kind,
        "error" if operations.is_loss(form.op) else "warning",
        f"{form.op} wants {form.wants} as its {form.operand}, and gets {form.got}.",
        location,
        parameters_behind(trace, trace.outputs[form.node]),
        _FIXES[form.wants].format(activation=activation),
        [f"The values that it gets lie between {form.lowest:.3g} and {form.highest:.3g}."],
        related((f"{form.op} is here", used), besides=location),
    )
