"""nonfinite: the first operation to make a NaN or inf, in the forward pass or as a singular derivative.

magnitude = (gx**2 + gy**2).sqrt()    # its slope at 0 is infinite
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradtrace_cli.findings.common import about, at_nodes, library_line, line_of_node, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.corridor import downstream
from gradtrace_cli.model.course import LateNonFinite
from gradtrace_cli.model.evidence import Backward, BackwardReturn, ForwardValues, ModuleSites, NonFinite, SingularValue
from gradtrace_cli.model.trace import Finding, Grad, Trace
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
    "linalg_eigh linalg_eig linalg_svd": (
        "Add a small diagonal whose entries all differ, since the derivative divides by the differences between "
        "eigenvalues or singular values. If only those values are needed, use eigvalsh or svdvals."
    ),
    "mean": "Make sure that what is averaged is not empty.",
}
_FIX_BY_OP = {op: fix for ops, fix in _FIXES.items() for op in ops.split()}
_OVERFLOW = "Scale the values down, lower the learning rate, or compute this in a wider dtype."
_MASKED = "Masking the result does not help, because 0 × inf is NaN: make the input safe before the operation."


class NonFiniteValue(Rule):
    """The rule for the first operation to make a NaN or inf."""

    kind = "nonfinite"
    late_fault = "NaN or inf"
    needs = (ForwardValues, BackwardReturn, ModuleSites)
    helped_by = (LateNonFinite,)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        finding = nonfinite_finding(seen, seen.trace.leaves if seen.ran else [])
        if finding is not None:
            if timeline.all_calls > 1 and finding.severity != "note":
                finding.evidence.append(f"This is backward call {timeline.all_calls}.")
            yield finding

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        late = timeline.late_nonfinite
        if late is not None and late.is_certain:
            message = f"{late.symptom} at step {late.step:,}, which is backward call {late.call:,}."
            fix = f"Find the operation that makes it: `gradtrace check --steps {late.call}`."
            yield Finding(self.kind, "error", message, late.location, [], fix, [timeline.why_unnamed])


def is_bad(grad: Grad | None) -> bool:
    return grad is not None and not grad.finite


def nonfinite_finding(seen: Backward, tensors: Sequence[int]) -> Finding | None:
    """For those of some tensors whose gradient is not finite, or for a root that is not."""
    trace = seen.trace
    bad = [tensor for tensor in tensors if is_bad(trace.tensors[tensor].grad)]
    names = [trace.name_of(tensor) for tensor in bad]
    values = seen.first(ForwardValues) or ForwardValues()
    if values.root is not None:
        finding = at_nodes(_forward(values.root), trace, [_first_to_hold(values, values.root)])
        finding.evidence.append(
            f"That value reaches {names_of_roots(trace)}."
            if trace.roots
            else "The script then raised an error about it."
        )
        return about(finding, *(names or [label_of(trace, root) for root in trace.roots]))
    if not bad:
        return None
    reached = downstream(trace, bad, lambda edge: is_bad(edge.grad))
    edge = _first_spoiled_edge(trace, reached)
    return about(_in_a_sum(seen, reached) if edge is None else _at_an_operation(seen, values, edge), *names)


def _first_spoiled_edge(trace: Trace, reached: set[int]) -> int | None:
    """The first that backward comes to, of the edges whose operation got a finite gradient and gave one that is not."""
    spoiled = [
        index
        for index, edge in enumerate(trace.edges)
        if is_bad(edge.grad) and edge.tensor in reached
        if not any(is_bad(trace.tensors[tensor].grad) for tensor in trace.outputs[edge.consumer])
    ]
    return max(spoiled, key=lambda edge: trace.edges[edge].consumer, default=None)


def _at_an_operation(seen: Backward, values: ForwardValues, edge: int) -> Finding:
    node = seen.trace.edges[edge].consumer
    origin = values.nodes.get(node)
    began = _first_to_hold(values, origin) if origin is not None and origin.source == "made" else node
    return at_nodes(_backward(seen, edge), seen.trace, [began])


def _in_a_sum(seen: Backward, reached: set[int]) -> Finding:
    trace = seen.trace
    tensor = max(index for index in reached if is_bad(trace.tensors[index].grad))
    message = (
        f"The gradient of {label_of(trace, tensor)} becomes NaN or inf when the gradients from its uses "
        "are summed, "
        "or in a hook on it."
    )
    severity = "note" if seen.scale != 1 else "error"
    finding = Finding("nonfinite", severity, message, trace.site_of(tensor).location, [], _OVERFLOW)
    return at_nodes(finding, trace, [trace.tensors[tensor].node])


def _first_to_hold(values: ForwardValues, origin: NonFinite) -> int | None:
    """The node that made a NaN, or if that is outside the graph, the first to compute with it."""
    return min((node for node, found in values.nodes.items() if found == origin), default=None)


def _inside(module: str | None) -> str:
    return f" in {module}" if module else ""


def _forward(origin: NonFinite) -> Finding:
    count = f"{origin.nans or origin.infs:,} of {origin.size:,} elements"
    location, fix = origin.site.location, _FIX_BY_OP.get(origin.op, _OVERFLOW)
    if origin.source == "step":
        message = f"The optimizer's step puts {origin.value} into a parameter ({count})."
        fix = "Lower the learning rate, and check the optimizer's eps."
        if origin.dtype == "float16":
            fix = "Lower the learning rate, or keep the parameters in float32: Adam's eps is zero in float16."
    elif origin.source == "data":
        message, fix = (
            f"This tensor holds {origin.value} from the start ({count}).",
            "Drop or fill the missing values before they reach the model.",
        )
    elif origin.source == "mask":
        message, fix = (
            f"The {origin.value} put in here ({count}) is never masked out.",
            "Use a large finite number, or leave those elements out.",
        )
    else:
        message = (
            f"{origin.op}{_inside(origin.module)} makes {origin.value} in the forward pass ({count}, {origin.dtype})."
        )
    evidence = (
        [f"At the first such element, {origin.op}({', '.join(origin.operands)}) = {origin.value}."]
        if origin.operands
        else []
    )
    masked = origin.masked_at.location if origin.masked_at else None
    lines = related(library_line(origin.site), ("the mask is applied here", masked), besides=location)
    return Finding("nonfinite", "error", message, location, [], fix, evidence, lines)


def _backward(seen: Backward, index: int) -> Finding:
    trace = seen.trace
    edge = trace.edges[index]
    node, grad, origin = (
        trace.nodes[edge.consumer],
        edge.grad,
        (seen.first(ForwardValues) or ForwardValues()).nodes.get(edge.consumer),
    )
    assert grad is not None
    what = f"{'nan' if grad.nans else 'inf'} in {grad.nans or grad.infs:,} of {grad.size:,} elements"
    if origin is not None and origin.source != "mask":
        finding = _forward(origin)
        if origin.source == "data":  # missing values are no fault in themselves
            finding.message = (
                f"This line computes with {origin.value} from the data, and masks the result only afterwards."
            )
            finding.fix = "Select the valid elements first, or fill the others with torch.nan_to_num."
            finding.location = node.site.location
        finding.evidence.append(
            "The loss is finite, because those values are left out later. "
            f"But the backward of {node.op} still uses them, and gives {what}."
        )
        finding.fix += f" {_MASKED}"
        places = ("the gradient becomes NaN here", node.site.location), ("the data is from here", origin.site.location)
        finding.related = related(*places, besides=finding.location)
        return finding
    returns = (found.location for found in seen.all(BackwardReturn) if found.edge == index)
    location = next(returns, line_of_node(seen, edge.consumer))
    singular = next((found for found in seen.all(SingularValue) if found.node == edge.consumer), None)
    at_pole = singular is not None and singular.value in (0, 1, -1)
    if seen.scale != 1 and not at_pole:
        message = (
            "Scaled gradients overflowed. GradScaler skips such a step and lowers its scale, which is normal at first."
        )
        return Finding("nonfinite", "note", message, trace.site.location, [])
    evidence = [
        f"The loss is finite, and so is the gradient at the output of {node.op}"
        + (f". Its {singular.operand} is {singular.value:.4g} at such an element." if singular else ".")
    ]
    lines = related(
        ("called here", node.site.location),
        library_line(node.site),
        ("the infinite value is put in here", origin.site.location if origin else None),
        besides=location,
    )
    return Finding(
        "nonfinite",
        "error",
        f"The derivative of {node.op}{_inside(trace.module_of(edge.consumer))} is {what}.",
        location,
        [],
        _FIX_BY_OP.get(node.op, _OVERFLOW),
        evidence,
        lines,
    )
