"""unreachable_target: the output's range excludes the targets, or it cannot vary where they do.

F.mse_loss(decoder(code).sigmoid(), pictures)    # pictures in [-1, 1]
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtrace_cli.findings.common import line_of_node, nodes_at, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.teaching import at_site
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward, ModuleSites
from gradtrace_cli.model.experiments import WrongForm
from gradtrace_cli.model.teaching import OutOfRange, RangeTrial, Sameness, VariationTrial
from gradtrace_cli.model.trace import Finding, Trace

# Of the loss of a model that has learnt nothing. Noisy targets stray a little over a bound that suits them.
_FAULT, _NOTE = 0.1, 0.01


class UnreachableTarget(Rule):
    """The rule for targets that no weights can make the output reach."""

    kind = "unreachable_target"
    spoils_what_lies_before = True
    needs = (RangeTrial, ModuleSites)
    helped_by = (VariationTrial, WrongForm)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for found in (trial.found for trial in seen.all(RangeTrial)):
            if found is not None and found.floor > _NOTE and not _has_plainer_cause(seen, found):
                yield at_site(_out_of_range(seen, found), seen.trace, found.site)
        for same in (trial.found for trial in seen.all(VariationTrial)):
            if same is not None:
                yield at_site(_sameness(same), seen.trace, same.loss)


def _has_plainer_cause(seen: Backward, found: OutOfRange) -> bool:
    """A loss that gets probabilities for logits is `loss_misuse`, and an activation that passes nothing is `zero`."""
    trace = seen.trace
    edges = [trace.edges[edge] for node in _bounding_nodes(trace, found) for edge in trace.inputs[node]]
    is_dead = bool(edges) and all(edge.grad is not None and edge.grad.norm == 0 for edge in edges)
    return is_dead or any(form.site == found.loss for form in seen.all(WrongForm))


def _bounding_nodes(trace: Trace, found: OutOfRange) -> list[int]:
    return [node for node in nodes_at(trace, found.site) if trace.nodes[node].op == found.op][-1:]


def _out_of_range(seen: Backward, found: OutOfRange) -> Finding:
    nodes = _bounding_nodes(seen.trace, found)
    location = line_of_node(seen, nodes[-1]) if nodes else found.site.location
    reach = _interval(*found.reach)
    fix = f"Scale the targets into that range, or leave out the {found.op}."
    if found.targets is None:
        message = f"This {found.op} keeps the logits {reach}, so the model can never be sure of a class."
        evidence, fix = [], f"Give {found.loss_op} the values from before the {found.op}, or multiply them by a scale."
    else:
        message = f"This {found.op} keeps the output {reach}, and {found.outside:.0%} of the targets lie outside that."
        evidence = [f"The targets lie {_interval(*found.targets)}."]
        if found.op == found.loss_op:
            message = (
                f"{found.op} needs targets between 0 and 1, and {found.outside:.0%} of these lie outside that range."
            )
            fix = "Scale the targets into that range."
    evidence.append(
        f"Even the best possible output leaves {found.floor:.0%} of the loss that a constant prediction would have."
    )
    severity = "warning" if found.floor > _FAULT else "note"
    finding = Finding(UnreachableTarget.kind, severity, message, location, [], fix, evidence)
    finding.related = related(("the loss is here", found.loss.location), besides=location)
    if found.op != found.loss_op:
        finding.confirmed = (
            f"The input of the {found.op} was varied from -10,000 to 10,000, and the output never left that range."
        )
    return finding


def _interval(low: float, high: float) -> str:
    if math.isinf(high):
        return f"at or above {low:.3g}"
    return f"at or below {high:.3g}" if math.isinf(low) else f"between {low:.3g} and {high:.3g}"


def _sameness(found: Sameness) -> Finding:
    length, location = found.shape[found.axis], found.site.location
    return Finding(
        UnreachableTarget.kind,
        "error",
        f"This {found.op} gives every position the same input, so the output cannot vary where the targets do.",
        location,
        [],
        "Give each position an input of its own: the previous target, or an embedding of the position.",
        [f"Along axis {found.axis} of shape {found.shape}, all {length} outputs are equal, and the targets are not."],
        related(("the loss is here", found.loss.location), besides=location),
        confirmed="In a rerun without dropout, and again with every weight changed at random, "
        "the outputs stayed equal.",
    )
