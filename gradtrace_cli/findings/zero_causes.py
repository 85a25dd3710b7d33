"""Says why a gradient becomes zero at a place: only what follows from the operation, or what a replay has shown."""

from __future__ import annotations

from dataclasses import replace

from gradtrace_cli.findings.common import at_nodes, library_line, line_of_node, nodes_at, related, spoken
from gradtrace_cli.model import operations
from gradtrace_cli.model.confirmations import Ending, ZeroTrial
from gradtrace_cli.model.evidence import Backward, BackwardReturn
from gradtrace_cli.model.suspects.zero_factors import zero_operand
from gradtrace_cli.model.suspects.zero_origins import ZeroOrigin, is_one_wide
from gradtrace_cli.model.trace import Finding, Trace, norm_or_zero
from gradtrace_cli.queries.common.describe import label_of, names_of_roots

_KIND = "zero"
_NOT_ZERO = "Give that factor, weight or input a value that is not zero."
_REASONS = {
    operations.FLAT: (
        "{op} passes no gradient, because its derivative is zero everywhere",
        "Use a smooth function, or a straight-through estimator: `x + (f(x) - x).detach()`.",
    ),
    operations.SAMPLING: (
        "{op} draws a sample that cannot be differentiated",
        "Reparameterise it, as in `mean + std * torch.randn_like(std)`, or use .rsample().",
    ),
    operations.RECTIFIERS: (
        "Every unit of this {op} is dead: no input that affects the loss is positive, so it passes no gradient",
        "If it is the model's last operation, remove it. Otherwise use leaky_relu or softplus, "
        "or lower the learning rate.",
    ),
    operations.CLAMPS: (
        "{op} passes no gradient, because every input lies where its output is constant",
        "Rescale its input or widen its limits, or use a smooth bound such as sigmoid.",
    ),
    operations.SATURATING: (
        "{op} is saturated for every input, so it passes no gradient",
        "Normalise its input. For a loss, use the version that takes logits.",
    ),
    operations.NORMALISATIONS: (
        "{op} passes no gradient. Either its input is saturated, it runs over a dimension of size 1, "
        "or only the sum of its result is used",
        "Check its dimension and the scale of its input.",
    ),
    operations.PRODUCTS: ("{op} multiplies the gradient by zeros, or by values that cancel it", _NOT_ZERO),
    operations.DISTANCE_LOSSES: (
        "The prediction and the target of this {op} are equal, so its gradient is zero",
        "Check that the target is not the prediction itself.",
    ),
    operations.MASKS: ("{op} keeps none of the elements that have a gradient", "Check the mask or the index."),
}


def on_an_edge(seen: Backward, origin: ZeroOrigin, temporary: bool, trial: ZeroTrial | None) -> Finding:
    """For an operation that gets a gradient and passes only zeros on to one of its inputs."""
    trace = seen.trace
    node, edge = trace.nodes[origin.node], trace.edges[origin.edge]
    if any(edit.edge == origin.edge for edit in trace.edits):
        return Finding(_KIND, "note", "--edit sets this gradient to zero.", node.site.location, [])
    arriving = max(norm_or_zero(trace.tensors[tensor].grad) for tensor in trace.outputs[origin.node])
    leaving = "is None" if edge.grad is None else f"{edge.grad.norm:.3g}"
    what, fix = _reason(trace, origin, trial)
    finding = Finding(
        "cut" if node.op in operations.SAMPLING else _KIND,
        "error" if norm_or_zero(edge.grad) == 0 else "warning",
        what.replace("{op}", "The matrix product" if node.op.endswith("mm") else node.op) + ".",
        line_of_node(seen, origin.node),
        [],
        fix,
        [f"The gradient has norm {arriving:.3g} at the output of this {spoken(node.op)}, and {leaving} at its input."],
        confirmed=_confirmation(trace, trial),
    )
    if node.custom:
        finding = _from_custom_backward(seen, origin, finding)
    elif (state := zero_operand(seen, origin, temporary)) is not None and not _is_of_one_element(trace, origin):
        finding.location = (state.written_at or state.facts.site).location
        finding.message = (
            f"{trace.name_of(state.tensor)} is set to zeros here, so what is multiplied by it gets a zero gradient."
        )
    elif trial is not None and trial.ending is not None and not trial.ending.is_origin:
        return _dropped_elsewhere(seen, trial.leaf, trial.ending, finding)
    finding.related = related(("used here", node.site.location), library_line(node.site), besides=finding.location)
    return at_nodes(finding, trace, [origin.node])


def _reason(trace: Trace, origin: ZeroOrigin, trial: ZeroTrial | None) -> tuple[str, str]:
    op, operand = trace.nodes[origin.node].op, label_of(trace, origin.tensor)
    if _is_of_one_element(trace, origin):
        return (
            "{op} runs over a dimension of size 1, so its result is a constant",
            "Remove it, or use another dimension. For a single logit, use sigmoid or binary_cross_entropy_with_logits.",
        )
    if op in operations.PRODUCTS and trial is not None and trial.ending is not None and trial.ending.is_origin:
        return "{op} multiplies the gradient by an operand that is all zeros", _NOT_ZERO
    observed = (
        f"The gradient that goes from this {op} to {operand} is all zeros",
        f"Check how the result of this {op} is used, and the values that it is given.",
    )
    return next((reason for ops, reason in _REASONS.items() if op in ops), observed)


def _is_of_one_element(trace: Trace, origin: ZeroOrigin) -> bool:
    is_normalisation = trace.nodes[origin.node].op in operations.NORMALISATIONS
    return is_normalisation and is_one_wide(trace, trace.outputs[origin.node][0])


def _from_custom_backward(seen: Backward, origin: ZeroOrigin, finding: Finding) -> Finding:
    op, operand = seen.trace.nodes[origin.node].op, label_of(seen.trace, origin.tensor)
    lines = (found.location for found in seen.all(BackwardReturn) if found.edge == origin.edge)
    kind, returned = ("cut", "None") if seen.trace.edges[origin.edge].grad is None else (_KIND, "zeros")
    return replace(
        finding,
        kind=kind,
        location=next(lines, finding.location),
        message=f"The backward of {op} returns {returned} for {operand}, which requires grad.",
        fix="Return that input's gradient, in the position that it has among forward's arguments.",
    )


def _dropped_elsewhere(seen: Backward, leaf: str, ending: Ending, at_origin: Finding) -> Finding:
    """The gradient is not all zeros where the fault is, as at an index that keeps some other part of a tensor."""
    trace, op = seen.trace, spoken(ending.op)
    message = f"This {op} discards every value that depends on {leaf}."
    fix = "Check which elements it keeps, and along which dimension it works."
    if ending.keeps_first_step_of is not None:
        message = (
            f"This {op} keeps only the first step of one direction of the {ending.keeps_first_step_of}. "
            f"At that step the hidden state is still all zeros, so {leaf} gets a zero gradient."
        )
        fix = (
            "A reverse direction starts at the last position and ends at the first. Use the final states that the "
            "layer returns, as in torch.cat([h_n[-2], h_n[-1]], dim=-1) for two directions, or h_n[-1] for one."
        )
    nodes = nodes_at(trace, ending.site)
    same_op = [node for node in nodes if trace.nodes[node].op == ending.op]
    location = line_of_node(seen, same_op[-1]) if same_op else ending.site.location
    lines = related(("the gradient is all zeros from here", at_origin.location), besides=location)
    evidence = [f"{names_of_roots(trace)} does not depend on {leaf}, so its gradient is zero."]
    finding = replace(at_origin, message=message, location=location, fix=fix, evidence=evidence)
    finding.related = lines + related(library_line(ending.site))
    return at_nodes(finding, trace, (same_op or nodes)[-1:])


def _confirmation(trace: Trace, trial: ZeroTrial | None) -> str | None:
    if trial is None:
        return None
    if trial.norm_if_bypassed:
        return (
            f"In a rerun with the derivative of this {trial.op} set to 1, {trial.leaf} gets a gradient of norm "
            f"{trial.norm_if_bypassed:.3g}."
        )
    if trial.ending is None:
        return None
    return (
        f"In a rerun with {trial.leaf} changed by 10%, {names_of_roots(trace)} stays the same to within rounding. "
        f"The change gets no further than the {spoken(trial.ending.op)} at {trial.ending.site.location}."
    )


def at_a_tensor(trace: Trace, tensor: int, trial: ZeroTrial | None) -> Finding:
    """For a gradient that a hook wipes out, or whose branches cancel."""
    found, name, made = trace.tensors[tensor], label_of(trace, tensor), trace.site_of(tensor).location
    branches = sorted((trace.edges[edge] for edge in trace.uses[tensor]), key=lambda edge: -norm_or_zero(edge.grad))
    if norm_or_zero(found.summed) or len(branches) == 1:
        message = f"A hook on {name} turns its gradient into zeros."
        return at_nodes(Finding(_KIND, "error", message, made, [], "Check what the hook returns."), trace, [found.node])
    if not branches:
        message = "The gradient passed to backward is zero."
        return Finding(_KIND, "error", message, trace.site.location, [], "Pass backward a gradient that is not zero.")
    first, *others = dict.fromkeys(trace.nodes[edge.consumer].site.location for edge in branches[:3])
    norms = ", ".join(f"{norm_or_zero(edge.grad):.3g}" for edge in branches[:4])
    finding = Finding(
        _KIND,
        "error" if norm_or_zero(found.grad) == 0 else "warning",
        f"The gradients from the uses of {name} cancel each other.",
        first,
        [],
        "Look for a tensor that is subtracted from itself, or for a mean or norm over a dimension of size 1.",
        [f"Its uses give gradients of norm {norms}, and their sum has norm {norm_or_zero(found.grad):.3g}."],
        related(*(("also used here", line) for line in others), ("made here", made), besides=first),
        [trace.refer_to(branches[0].consumer)],
        _confirmation(trace, trial),
    )
    if trial is not None and trial.norm_nearby:
        finding.severity = "note"
        finding.message = f"The gradient of {name} is zero at its present value only, as it is at a minimum."
        finding.fix = "If it should move from here, another term of the loss must move it."
        finding.confirmed = (
            f"In a rerun with {trial.leaf} changed by 10%, {name} gets a gradient of norm {trial.norm_nearby:.3g}."
        )
    return finding
