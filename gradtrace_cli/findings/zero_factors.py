"""Finds out why a product passes no gradient back: what its other factor is, and whether that will change."""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.zero_origins import ZeroOrigin
from gradtrace_cli.model import operations
from gradtrace_cli.model.corridor import carries_gradient, upstream
from gradtrace_cli.model.evidence import Backward, LeafState
from gradtrace_cli.model.trace import Edge, Trace


def other_factors(trace: Trace, origin: ZeroOrigin) -> list[Edge]:
    """The operands that a product multiplies the gradient by."""
    op = trace.nodes[origin.node].op
    if op not in operations.PRODUCTS | operations.NORM_LAYERS:
        return []
    others = [trace.edges[edge] for edge in trace.inputs[origin.node] if edge != origin.edge]
    return [edge for edge in others if edge.slot != operations.BIAS_SLOTS.get(op)]


def _chain_behind(trace: Trace, tensor: int) -> Iterator[tuple[int, int]]:
    """The nodes of one input that lead up to a tensor, latest first, each with that edge."""
    while (node := trace.tensors[tensor].node) is not None and len(trace.inputs[node]) == 1:
        yield node, trace.inputs[node][0]
        tensor = trace.edges[trace.inputs[node][0]].tensor


def dead_factor(trace: Trace, origin: ZeroOrigin) -> ZeroOrigin | None:
    """A weight gets zeros if its input comes from dead units, and then those are the cause."""
    for factor in other_factors(trace, origin):
        for node, edge in _chain_behind(trace, factor.tensor):
            passes_nothing = carries_gradient(factor) and not carries_gradient(trace.edges[edge])
            if passes_nothing and trace.nodes[node].op in operations.RECTIFIERS:
                return ZeroOrigin(node, trace.edges[edge].tensor, edge)
    return None


def has_learning_zero_factor(seen: Backward, origin: ZeroOrigin) -> bool:
    """Whether the zero comes from a parameter that is all zeros and has a gradient itself, as LoRA's does at first."""
    factors = [edge.tensor for edge in other_factors(seen.trace, origin) if carries_gradient(edge)]
    learning = upstream(seen.trace, factors, carries_gradient).intersection(seen.leaves)
    return any(seen.leaves[leaf].all_zero for leaf in learning)


def zero_operand(seen: Backward, origin: ZeroOrigin, temporary: bool) -> LeafState | None:
    """The parameter of zeros that is to blame. Two zero factors hold each other there, so then either will do."""
    trace, factors = seen.trace, other_factors(seen.trace, origin)
    if factors and not temporary:
        factors.append(trace.edges[origin.edge])
    for factor in factors:
        chain = [factor.tensor, *(trace.edges[edge].tensor for _, edge in _chain_behind(trace, factor.tensor))]
        if chain[-1] in seen.leaves and seen.leaves[chain[-1]].all_zero:
            return seen.leaves[chain[-1]]
    return None
