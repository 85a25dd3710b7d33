"""loss_misuse: the loss compares every prediction with every target, or gets its input in the wrong form.

F.mse_loss(prediction, target)    # shapes (N,) and (N, 1)
F.cross_entropy(logits.softmax(1), labels)
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtrace_cli.findings.common import at_nodes, line_of_node, parameters_behind, related, spoken
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model import operations
from gradtrace_cli.model.confirmations import BroadcastTrial, FormTrial, GradientChange
from gradtrace_cli.model.evidence import Backward, LossSeen, ModuleSites
from gradtrace_cli.model.experiments import AllPairs, WrongForm
from gradtrace_cli.model.trace import Finding, Site, Trace

_FIXES = {
    "logits": "Pass the values from before the {activation}. {op} turns them into probabilities itself.",
    "log-probabilities": "Give it log_softmax of the logits.",
    "probabilities": "Give it softmax of the logits, or pass log_target=True with log_softmax.",
}


class LossMisuse(Rule):
    """The rule for a loss whose inputs have the wrong shape or form."""

    kind = "loss_misuse"
    spoils_what_lies_before = True
    needs = (AllPairs, WrongForm, LossSeen, ModuleSites)
    helped_by = (BroadcastTrial, FormTrial)

    def __init__(self) -> None:
        self._saw_a_loss = False
        self._broadcasts: dict[Site, BroadcastTrial] = {}
        self._forms: dict[Site, FormTrial] = {}
        self._pairings: dict[Site, Finding] = {}  # one that was harmless with some targets may not be with later ones

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        self._saw_a_loss |= bool(seen.first(LossSeen) or seen.first(WrongForm))
        self._broadcasts.update((trial.site, trial) for trial in seen.all(BroadcastTrial))
        self._forms.update((trial.site, trial) for trial in seen.all(FormTrial))
        for pairs in seen.all(AllPairs):
            finding = _after_trial(_all_pairs(seen.trace, pairs), pairs, self._broadcasts.get(pairs.site))
            known = self._pairings.get(pairs.site)
            if known is None or (known.severity == "note" and finding.severity != "note"):
                self._pairings[pairs.site] = at_nodes(finding, seen.trace, [_pairing_node(seen.trace, pairs)])
        for form in seen.all(WrongForm):
            finding, trial = _wrong_form(seen, form), self._forms.get(form.site)
            if trial is not None:
                finding.confirmed = (
                    f"Compared with a rerun that passes {form.wants}, this loss's gradient {_told(trial.change)}."
                )
                finding.severity = "note" if trial.change.is_same else finding.severity
            yield at_nodes(finding, seen.trace, [form.node if form.made_by is None else form.made_by])

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        return iter(self._pairings.values())

    def unchecked(self, timeline: Timeline) -> str | None:
        return None if self._saw_a_loss else "no loss function, sum or mean was seen"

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
        f"This {spoken(pairs.op)} broadcasts its operands, so it pairs every sample with every other, "
        "and the loss averages over all the pairs.",
        pairs.site.location,
        parameters_behind(trace, trace.outputs[pairs.node]),
        "Give both the same shape, with .squeeze(-1) on the one or .unsqueeze(-1) on the other.",
        [f"Shapes {first} and {second} broadcast to {pairs.result}: {terms:,} terms instead of {count:,}."],
        related(("averaged here", trace.nodes[pairs.node].site.location), besides=pairs.site.location),
    )


def _after_trial(finding: Finding, pairs: AllPairs, trial: BroadcastTrial | None) -> Finding:
    if trial is None or (trial.needs_uniform_operand and not pairs.has_uniform_operand):
        return finding
    when = " once the predictions are near their targets" if trial.is_at_other_values else ""
    finding.confirmed = (
        f"Compared with a rerun that has one term for each of the {math.prod(pairs.shapes[0]):,} samples, "
        f"this loss's gradient {_told(trial.change)}{when}."
    )
    if trial.change.is_same:
        finding.severity = "note"
        finding.message = (
            f"This {spoken(pairs.op)} broadcasts every sample against every other, "
            "but the gradient is the same as without that."
        )
    elif trial.change.is_parallel:
        finding.severity = "warning"
    return finding


def _told(change: GradientChange) -> str:
    if change.is_same:
        return "is the same to within rounding"
    direction = "has the same direction" if change.is_parallel else f"points {change.angle:.3g} degrees away"
    return f"is {change.ratio:.3g} times as large and {direction}"


def _wrong_form(seen: Backward, form: WrongForm) -> Finding:
    trace, used = seen.trace, line_of_node(seen, form.node)
    location, fix = used, _FIXES[form.wants].format(activation="activation", op=form.op)
    if form.made_by is not None:
        location = line_of_node(seen, form.made_by)
        fix = _FIXES[form.wants].format(activation=trace.nodes[form.made_by].op, op=form.op)
    elif form.got == "probabilities" and form.operand == "input":  # no one activation made them, as in a mixture
        fix = "Give it their log, as in `(p + 1e-12).log()`."
    return Finding(
        LossMisuse.kind,
        "error" if operations.is_loss(form.op) else "warning",
        f"{form.op} expects {form.wants} as its {form.operand}, but gets {form.got}.",
        location,
        parameters_behind(trace, trace.outputs[form.node]),
        fix,
        [f"The values that it gets lie between {form.lowest:.3g} and {form.highest:.3g}."],
        related((f"{form.op} is here", used), besides=location),
    )
