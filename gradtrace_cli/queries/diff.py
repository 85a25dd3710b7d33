"""What changed between two runs, and where in backward they first part."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Grad, Trace, norm_or_zero
from gradtrace_cli.queries.common.absence import explain_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor, label_of
from gradtrace_cli.queries.common.matching import in_graph, match_tensors
from gradtrace_cli.queries.question import Answer

_HALF_TYPES = ("float16", "bfloat16")
_RTOL, _HALF_RTOL = 1e-4, 5e-2  # the default tolerance, without and with half precision
_NOISE, _HALF_NOISE = 1e-6, 4e-3  # the relative size of rounding errors
_BY_NORM_ALONE = "Some large gradients were compared by norm alone. `gradtrace record` also keeps their direction."


@dataclass
class LeafChange:
    name: str
    only_in: str  # "a" or "b"
    reason: str  # why the other run lacks it


@dataclass
class EdgeChange:
    source: str
    consumer: TensorInfo
    only_in: str


@dataclass
class GradChange:
    step: TensorInfo
    a: Grad | None
    b: Grad | None
    change: float  # ‖a - b‖ / max(‖a‖, ‖b‖)
    method: str  # exact, estimate or norms


@dataclass
class Diff(Answer):
    rtol: float
    compared: int
    leaves: list[LeafChange]
    edges: list[EdgeChange]
    grads: list[GradChange]  # in backward order
    first: TensorInfo | None

    @property
    def differs(self) -> bool:
        return bool(self.leaves or self.edges or self.grads)


def compare(a: Trace, b: Trace, rtol: float | None = None) -> Diff:
    if rtol is not None and not 0 <= rtol < math.inf:
        raise GradtraceError(f"--rtol must be a finite number that is not negative, and is {rtol}.")
    half = any(tensor.dtype in _HALF_TYPES and tensor.node is not None for tensor in (*a.tensors, *b.tensors))
    if rtol is None:
        rtol = _HALF_RTOL if half else _RTOL
    noise = min(rtol, _HALF_NOISE if half else _NOISE)
    pairs = match_tensors(a, b)
    back = {other: one for one, other in pairs.items()}
    remarks = Remarks()

    grads = {}
    for one in sorted(pairs, reverse=True):
        first, second = a.tensors[one].grad, b.tensors[pairs[one]].grad
        change, method = _change(first, second)
        if method == "norms":
            remarks.add(_BY_NORM_ALONE)
        if change > rtol:
            if max(norm_or_zero(first), norm_or_zero(second)) < noise * _scale_around(a, one) * 0.1:
                remarks.add("Gradients that are only rounding noise in both runs were not compared.")
            else:
                grads[one] = GradChange(describe_tensor(a, one), first, second, change, method)

    links_a, links_b = _links(a, set(pairs)), _links(b, set(back))
    gone = sorted(links_a - {(back[source], back[user]) for source, user in links_b}, key=lambda link: -link[1])
    added = sorted(links_b - {(pairs[source], pairs[user]) for source, user in links_a}, key=lambda link: -link[1])
    edges = [EdgeChange(label_of(a, source), describe_tensor(a, user), "a") for source, user in gone]
    edges += [EdgeChange(label_of(b, source), describe_tensor(b, user), "b") for source, user in added]
    leaves: list[LeafChange] = []
    differing = [*grads, *(user for _, user in gone), *(back[user] for _, user in added)]  # as tensors of a
    for own, other, matched, side in ((a, b, pairs, "a"), (b, a, back, "b")):
        lone = [leaf for leaf in own.leaves if leaf not in matched]
        if not lone:
            continue
        leaves += [LeafChange(own.name_of(leaf), side, _why_missing(other, own.name_of(leaf))) for leaf in lone]
        for leaf, user in _links(own, {*matched, *lone}):
            if leaf not in matched:
                edges.append(EdgeChange(own.name_of(leaf), describe_tensor(own, user), side))
                differing.append(user if side == "a" else back[user])
    first_in_backward = describe_tensor(a, max(differing)) if differing else None
    return Diff(Trace(names=a.names), remarks, rtol, len(pairs), leaves, edges, list(grads.values()), first_in_backward)


def _scale_around(trace: Trace, tensor: int) -> float:
    """The size of the gradients that this one was computed from."""
    users = (user for edge in trace.uses[tensor] for user in trace.outputs[trace.edges[edge].consumer])
    return max((norm_or_zero(trace.tensors[user].grad) for user in users), default=0.0)


def _change(a: Grad | None, b: Grad | None) -> tuple[float, str]:
    if a is None or b is None:
        return (0.0 if a is b else math.inf), "exact"
    if a.size != b.size or not (a.finite and b.finite):
        return (0.0 if (a.size, a.nans, a.infs) == (b.size, b.nans, b.infs) else math.inf), "exact"
    scale = max(a.norm, b.norm)
    if scale == 0:
        return 0.0, "exact"
    at_least = abs(a.norm - b.norm) / scale
    if a.values is not None and b.values is not None:
        return math.dist(a.values, b.values) / scale, "exact"
    if a.sketch is None or b.sketch is None:
        return at_least, "norms"
    first, second = array("d", a.sketch), array("d", b.sketch)
    estimate = math.dist(first, second) / math.sqrt(len(first)) / scale
    return max(at_least, min(estimate, (a.norm + b.norm) / scale)), "estimate"


def _links(trace: Trace, known: set[int]) -> set[tuple[int, int]]:
    """Edges between the known tensors, looking through the others: a new view or cast changes no link."""
    nearest: dict[int, frozenset[int]] = {}
    for node, inputs in enumerate(trace.inputs):
        behind = [
            frozenset([tensor]) if tensor in known else nearest.get(trace.tensors[tensor].node or 0, frozenset())
            for tensor in (trace.edges[edge].tensor for edge in inputs)
        ]
        nearest[node] = behind[0] if len(behind) == 1 else frozenset().union(*behind)
    users = (user for user in in_graph(trace) if user in known)
    return {(source, user) for user in users for source in nearest[trace.tensors[user].node or 0]}


def _why_missing(trace: Trace, name: str) -> str:
    tensor = trace.names.parameters.get(name, trace.names.variables.get(name))
    if tensor is None:
        return "there is no such tensor"
    if trace.tensors[tensor].node is not None:
        return "it is not a leaf"
    absence = explain_absence(trace, tensor)
    return absence.reason + (f" ({absence.location})" if absence.location else "")
