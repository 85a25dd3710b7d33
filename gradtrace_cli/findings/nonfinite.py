"""Names the first operation to make a NaN or inf, and tells a bad forward value from a singular derivative."""

from __future__ import annotations

from collections.abc import Sequence

from gradtrace_cli.findings.common import about, line_of_node, related
from gradtrace_cli.model.corridor import downstream
from gradtrace_cli.model.evidence import NonFinite, Observation
from gradtrace_cli.model.trace import Edge, Finding, Grad
from gradtrace_cli.queries.common.describe import label_of, names_of_roots

_FIXES = {
    "log log2 log10 xlogy": "Keep its input above zero, as in `x.clamp_min(1e-8)`. After a softmax, use log_softmax.",
    "sqrt rsqrt": "Add a small number before the root, not after it: `(x + 1e-8).sqrt()`.",
    "std var": "Give it at least two different values, or use `(x.var(correction=0) + 1e-8).sqrt()`.",
    "div truediv rtruediv rdiv reciprocal": "Keep the divisor away from zero, as in `d.clamp_min(1e-8)`.",
    "pow rpow": "Keep the base above zero, as in `x.clamp_min(1e-8) ** p`.",
    "exp expm1": "Bound its input, or work with logarithms: logsumexp, log_softmax, softplus.",
    "acos asin atanh arccos arcsin logit": "Keep its input strictly inside the range: `x.clamp(-0.9999, 0.9999)`.",
    "softmax log_softmax scaled_dot_product_attention": "Make sure that no row is masked out entirely.",
    "mean": "Make sure that what is averaged is not empty.",
}
_FIX_BY_OP = {op: fix for ops, fix in _FIXES.items() for op in ops.split()}
_OVERFLOW = "Scale the values down, lower the learning rate, or compute this step in a wider type."
_MASKED = "Masking the result does not help, because 0 × inf is NaN: make the input safe before the operation."


def is_bad(grad: Grad | None) -> bool:
    return grad is not None and not grad.finite


def nonfinite_finding(seen: Observation, tensors: Sequence[int]) -> Finding | None:
    """For those of some tensors whose gradient is not finite, or for a root that is not."""
    trace = seen.trace
    bad = [tensor for tensor in tensors if is_bad(trace.tensors[tensor].grad)]
    names = [trace.name_of(tensor) for tensor in bad]
    if seen.root_nonfinite is not None:
        finding = _forward(seen.root_nonfinite)
        finding.evidence.append(
            f"It reaches {names_of_roots(trace)}." if trace.roots else "The script then raised an error about it."
        )
        return about(finding, *(names or [label_of(trace, root) for root in trace.roots]))
    if not bad:
        return None

    def poisoned(edge: Edge) -> bool:
        return is_bad(edge.grad)

    reached = downstream(trace, bad, poisoned)
    first = [
        index
        for index, edge in enumerate(trace.edges)
        if poisoned(edge) and edge.tensor in reached
        if not any(is_bad(trace.tensors[tensor].grad) for tensor in trace.outputs[edge.consumer])
    ]
    if first:
        return about(_backward(seen, max(first, key=lambda edge: trace.edges[edge].consumer)), *names)
    tensor = max(index for index in reached if is_bad(trace.tensors[index].grad))
    message = (
        f"The gradient of {label_of(trace, tensor)} stops being finite as its branches are summed, or in a hook on it."
    )
    finding = Finding(
        "nonfinite", "note" if seen.scaled else "error", message, trace.site_of(tensor).location, [], _OVERFLOW
    )
    return about(finding, *names)


def _forward(poison: NonFinite) -> Finding:
    count = f"{poison.nans or poison.infs:,} of {poison.size:,} elements"
    location, fix = poison.site.location, _FIX_BY_OP.get(poison.op, _OVERFLOW)
    if poison.source == "step":
        message = f"The optimizer's step puts {poison.value} into a parameter ({count})."
        fix = "Lower the learning rate, or keep the parameters in float32: Adam's eps is zero in float16."
    elif poison.source == "data":
        message, fix = (
            f"This tensor holds {poison.value} from the start ({count}).",
            "Drop or fill the missing values before they reach the model.",
        )
    elif poison.source == "mask":
        message, fix = (
            f"The {poison.value} put in here ({count}) is never masked out.",
            "Use a large finite number, or leave those elements out.",
        )
    else:
        message = f"{poison.op} makes {poison.value} in the forward pass ({count}, {poison.dtype})."
    evidence = (
        [f"At the first of them: {poison.op}({', '.join(poison.operands)}) = {poison.value}."]
        if poison.operands
        else []
    )
    masked = poison.masked_at.location if poison.masked_at else None
    lines = related(("the mask is applied here", masked), besides=location)
    return Finding("nonfinite", "error", message, location, [], fix, evidence, lines)


def _backward(seen: Observation, index: int) -> Finding:
    trace = seen.trace
    edge = trace.edges[index]
    node, grad, poison = trace.nodes[edge.consumer], edge.grad, seen.poison.get(edge.consumer)
    assert grad is not None
    what = f"{'nan' if grad.nans else 'inf'} in {grad.nans or grad.infs:,} of {grad.size:,} elements"
    if poison is not None and poison.source != "mask":
        finding = _forward(poison)
        finding.evidence.append(
            "The loss is finite, because those values are left out later. "
            f"But the backward of {node.op} still uses them, and gives {what}."
        )
        finding.fix += f" {_MASKED}"
        finding.related = related(("the gradient is poisoned here", node.site.location), besides=finding.location)
        return finding
    location = seen.backward_returns.get(index) or line_of_node(seen, edge.consumer)
    singular = seen.singular.get(edge.consumer)
    if seen.scaled and not (singular and singular.endswith((" 0 there", " 1 there", " -1 there"))):
        message = (
            "Scaled gradients overflowed. GradScaler skips such a step and lowers its scale, which is normal at first."
        )
        return Finding("nonfinite", "note", message, trace.site.location, [])
    evidence = ["The loss and the gradient that comes in are finite" + (f"; {singular}." if singular else ".")]
    lines = related(
        ("called here", node.site.location),
        ("the infinite value is put in here", poison.site.location if poison else None),
        besides=location,
    )
    return Finding(
        "nonfinite",
        "error",
        f"The derivative of {node.op} is {what}.",
        location,
        [],
        _FIX_BY_OP.get(node.op, _OVERFLOW),
        evidence,
        lines,
    )
