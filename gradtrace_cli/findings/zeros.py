"""Finds the node at which a live gradient becomes all zero, and says why."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gradtrace_cli.findings.common import line_of_node, related
from gradtrace_cli.model.evidence import Observation
from gradtrace_cli.model.trace import Finding, Location, Trace, norm_or_zero
from gradtrace_cli.queries.common.describe import label_of

# What is left of a gradient that is zero in exact arithmetic is rounding noise of about this relative size.
_NOISE = 1e-6

_FLAT = "round floor ceil trunc sign sgn heaviside floor_divide"
_SAMPLING = "bernoulli normal poisson uniform"
_DEAD = "relu threshold"
_CLAMPED = "clamp clamp_min clamp_max hardtanh hardsigmoid hardswish hardshrink softshrink maximum minimum max min"
_SATURATING = "sigmoid tanh softplus gelu silu elu erf exp"
_NORMALISING = "softmax log_softmax safe_softmax layer_norm batch_norm group_norm attention"
_PRODUCTS = "mul mm addmm bmm mv addmv dot convolution baddbmm"
_MASKING = "where masked_fill index index_select gather slice select copy_slices index_put embedding"
_REASONS = {
    _FLAT: (
        "{op} is flat: its derivative is zero everywhere",
        "Use a smooth function, or a straight-through estimator with its detach: `x + (f(x) - x).detach()`.",
    ),
    _SAMPLING: (
        "{op} draws a sample that cannot be differentiated",
        "Reparameterise it, as in `mean + std * torch.randn_like(std)`, or use .rsample().",
    ),
    _DEAD: (
        "Every unit of this {op} is dead: none that matters has a positive input",
        "Remove it from an output, use leaky_relu or softplus, or lower the learning rate that killed it.",
    ),
    _CLAMPED: (
        "{op} is flat for every value that it gets here",
        "Rescale its input or widen its limits, or use a smooth bound such as sigmoid.",
    ),
    _SATURATING: (
        "{op} is saturated for every value that it gets here",
        "Normalise its input. For a loss, use the version that takes logits.",
    ),
    _NORMALISING: (
        "{op} passes nothing back: its input is saturated, it runs over a dimension of size 1, "
        "or only the sum of its result is used",
        "Check its dimension and the scale of its input.",
    ),
    _PRODUCTS: (
        "{op} multiplies the gradient by an operand that is all zeros",
        "Give that factor, weight or input a value that is not zero.",
    ),
    "mse_loss l1_loss smooth_l1_loss huber_loss": (
        "The prediction and the target of this {op} are equal",
        "Check that the target is not the prediction itself.",
    ),
    _MASKING: ("{op} keeps none of the elements that have a gradient", "Check the mask or the index."),
}
_REASON_BY_OP = {op: reason for ops, reason in _REASONS.items() for op in ops.split()}
_NOISY_OPS = frozenset(f"{_SATURATING} {_NORMALISING}".split()) - {"exp"}


@dataclass(frozen=True, order=True)
class ZeroOrigin:
    """Where a gradient dies: on an edge, or with none, at a tensor whose branches or hooks wipe it out."""

    node: int
    tensor: int
    edge: int = -1


def find_zero_origins(trace: Trace, of: Sequence[int]) -> dict[int, ZeroOrigin]:
    """For each tensor that no live gradient reaches, the last place on its way where one did.
    Empty if one reaches all the tensors `of`, which is quick to see."""
    origins: dict[int, ZeroOrigin] = {}
    roots = set(trace.roots)
    alive = {root for root in roots if norm_or_zero(trace.tensors[root].grad) != 0}
    if all(_has_live_route(trace, tensor, alive) for tensor in of):
        return origins
    leaves_last = sorted(range(len(trace.nodes)), key=lambda node: (trace.nodes[node].is_leaf, -node))
    for node in leaves_last:
        for tensor in trace.outputs[node]:
            found = [_origin_on(trace, edge, origins) for edge in trace.uses[tensor]]
            if found and None not in found and tensor not in roots:
                origins[tensor] = max(filter(None, found))
            elif (found or tensor in roots) and _is_wiped_out(trace, tensor):
                origins[tensor] = ZeroOrigin(node, tensor)
    return origins


def _has_live_route(trace: Trace, tensor: int, alive: set[int]) -> bool:
    """Tries only each tensor's largest branch, so a "no" may be wrong. What it passes is added to `alive`."""
    while tensor not in alive:
        if not trace.uses[tensor] or _is_wiped_out(trace, tensor):
            return False
        edge = max(trace.uses[tensor], key=lambda use: norm_or_zero(trace.edges[use].grad))
        if _is_noise(trace, edge):
            return False
        alive.add(tensor)
        tensor = max(trace.outputs[trace.edges[edge].consumer], key=lambda made: norm_or_zero(trace.tensors[made].grad))
    return True


def _is_wiped_out(trace: Trace, tensor: int) -> bool:
    total, uses = norm_or_zero(trace.tensors[tensor].grad), trace.uses[tensor]
    if len(uses) < 2 or trace.tensors[tensor].summed is not None:
        return total == 0
    return total == 0 or total < _NOISE * sum(norm_or_zero(trace.edges[edge].grad) for edge in uses) < math.inf


def _is_noise(trace: Trace, edge: int) -> bool:
    found = trace.edges[edge]
    op = trace.nodes[found.consumer].op
    if op not in _NOISY_OPS or (found.slot > 0 and op != "attention"):
        return False
    # Queries and keys rightly get very little while the weights are small. A layer norm over one element divides
    # its noise by the root of its epsilon.
    margin = 1e-3 if op == "attention" else 1e3 if op == "layer_norm" and _is_one_wide(trace, found.tensor) else 1
    scale = max(norm_or_zero(trace.tensors[tensor].grad) for tensor in trace.outputs[found.consumer])
    return norm_or_zero(found.grad) < _NOISE * margin * scale < math.inf


def _is_one_wide(trace: Trace, tensor: int) -> bool:
    return (trace.tensors[tensor].shape or ())[-1:] == (1,)


def _origin_on(trace: Trace, edge: int, origins: dict[int, ZeroOrigin]) -> ZeroOrigin | None:
    found = trace.edges[edge]
    used = [tensor for tensor in trace.outputs[found.consumer] if trace.uses[tensor] or tensor in trace.roots]
    if used and all(tensor in origins for tensor in used):
        return max(origins[tensor] for tensor in used)
    return (
        ZeroOrigin(found.consumer, found.tensor, edge)
        if norm_or_zero(found.grad) == 0 or _is_noise(trace, edge)
        else None
    )


def zero_finding(seen: Observation, origin: ZeroOrigin) -> Finding:
    trace = seen.trace
    if origin.edge < 0:
        return _wiped_out(trace, origin.tensor)
    node, edge = trace.nodes[origin.node], trace.edges[origin.edge]
    arriving = max(norm_or_zero(trace.tensors[tensor].grad) for tensor in trace.outputs[origin.node])
    leaving = "none" if edge.grad is None else f"{edge.grad.norm:.3g}"
    evidence = [f"A gradient of norm {arriving:.3g} reaches this {node.op}, and {leaving} leaves it."]
    location, called = line_of_node(seen, origin.node), node.site.location
    if any(edit.edge == origin.edge for edit in trace.edits):
        return Finding("zero", "note", "--edit sets this gradient to zero.", called, [])
    if node.custom:
        location = seen.backward_returns.get(origin.edge, location)
        kind, what = ("cut", "None") if edge.grad is None else ("zero", "zeros")
        message = f"The backward of {node.op} returns {what} for {label_of(trace, edge.tensor)}, which requires grad."
        fix = "Return that input's gradient, in the position that it has among forward's arguments."
        return Finding(
            kind, "error", message, location, [], fix, evidence, related(("applied here", called), besides=location)
        )
    what, fix = _REASON_BY_OP.get(
        node.op, ("The derivative of {op} is zero for every value that it gets here", "Check its inputs.")
    )
    if node.op in _NORMALISING.split() and _is_one_wide(trace, edge.tensor):
        what = "{op} runs over a dimension of size 1, so its result is a constant"
        fix = "Remove it, or use another dimension. One logit needs a sigmoid, or binary_cross_entropy_with_logits."
    initialised = _zero_initialisation(seen, origin) if node.op in _PRODUCTS.split() else None
    if initialised is not None:
        location, what = initialised[1], f"{initialised[0]} is set to zeros here, so nothing gets back through it"
    kind = "cut" if node.op in _SAMPLING.split() else "zero"
    message = what.replace("{op}", "The matrix product" if node.op.endswith("mm") else node.op) + "."
    return Finding(
        kind,
        "error" if norm_or_zero(edge.grad) == 0 else "warning",
        message,
        location,
        [],
        fix,
        evidence,
        related(("used here", called), besides=location),
    )


def _wiped_out(trace: Trace, tensor: int) -> Finding:
    found, name = trace.tensors[tensor], label_of(trace, tensor)
    location = trace.site_of(tensor).location
    branches = sorted((trace.edges[edge] for edge in trace.uses[tensor]), key=lambda edge: -norm_or_zero(edge.grad))
    if norm_or_zero(found.summed) or len(branches) == 1:
        return Finding(
            "zero",
            "error",
            f"A hook on {name} turns its gradient into zeros.",
            location,
            [],
            "Check what the hook returns.",
        )
    if not branches:
        return Finding(
            "zero", "error", "The gradient passed to backward is zero.", trace.site.location, [], "Pass another."
        )
    lines = [trace.nodes[edge.consumer].site.location for edge in branches[:3]]
    norms = ", ".join(f"{norm_or_zero(edge.grad):.3g}" for edge in branches[:4])
    return Finding(
        "zero",
        "error" if norm_or_zero(found.grad) == 0 else "warning",
        f"The gradients from the uses of {name} cancel each other.",
        lines[0],
        [],
        "The result does not depend on that tensor. Look for x - x, or a mean or norm over a dimension of size 1.",
        [f"Branches of norm {norms} sum to {norm_or_zero(found.grad):.3g}."],
        related(
            *(("also used here", line) for line in dict.fromkeys(lines[1:])), ("made here", location), besides=lines[0]
        ),
    )


def _other_factors(trace: Trace, origin: ZeroOrigin) -> list[int]:
    """The edges of a product's other operands, less its bias."""
    op = trace.nodes[origin.node].op
    bias = {"addmm": 0, "addmv": 0, "baddbmm": 0}.get(op, 2)
    return [edge for edge in trace.inputs[origin.node] if edge != origin.edge and trace.edges[edge].slot != bias]


def _zero_initialisation(seen: Observation, origin: ZeroOrigin) -> tuple[str, Location] | None:
    trace = seen.trace
    others = _other_factors(trace, origin)
    # Two zero factors hold each other there, and either's start is to blame.
    for edge in [*others, *([origin.edge] if others and not will_pass(trace, origin) else [])]:
        tensor = trace.edges[edge].tensor
        while (
            (node := trace.tensors[tensor].node) is not None
            and len(trace.inputs[node]) == 1
            and trace.nodes[node].op in ("t", "to")
        ):
            tensor = trace.edges[trace.inputs[node][0]].tensor
        state = seen.states.get(tensor)
        for site in (state.written_at, trace.site_of(tensor)) if state else ():
            if site and site.location and re.search(r"zero|fill_\(0|constant_\(.*, *0", site.location.text):
                return trace.name_of(tensor), site.location
    return None


def will_pass(trace: Trace, origin: ZeroOrigin) -> bool:
    """Whether the zero is a trainable factor that has a gradient itself, as LoRA's is at the start."""
    factors = (*_PRODUCTS.split(), "batch_norm", "layer_norm", "group_norm")
    if origin.edge < 0 or trace.nodes[origin.node].op not in factors:
        return False
    return any(norm_or_zero(trace.edges[edge].grad) for edge in _other_factors(trace, origin))
