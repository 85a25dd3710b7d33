"""Finds the edges that each `--edit` means."""

from __future__ import annotations

from collections.abc import Sequence

from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.edits import Edit, EditPlan
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Edge, Trace
from gradtrace_cli.names.resolve import Region, Resolver
from gradtrace_cli.queries.common.describe import describe_use


def plan_edits(resolver: Resolver, edits: Sequence[Edit]) -> EditPlan:
    trace = resolver.trace
    plan: EditPlan = {}
    for edit in edits:
        tensors = resolver.tensors(edit.tensor)
        uses = [edge for tensor in tensors for edge in trace.uses[tensor]]
        edges = dict.fromkeys(edge for via in resolver.regions(edit.via) for edge in _edges_into(trace, uses, via))
        if not edges:
            hint = _who_uses(trace, tensors[0], uses)
            raise GradtraceError(
                f'--edit "{edit.text}" has nothing to change: {edit.via} does not use {edit.tensor}. {hint}'
            )
        for edge in edges:
            plan.setdefault(edge, []).append(edit)
    return plan


def _who_uses(trace: Trace, tensor: int, uses: list[int]) -> str:
    if uses:
        return f"It is used by {', '.join(dict.fromkeys(describe_use(trace, edge).label for edge in uses[:8]))}."
    if "int" in trace.tensors[tensor].dtype:
        return "It holds integers, which have no gradient. Name the tensor that is made from it."
    return "It is the root." if tensor in trace.roots else "The loss does not depend on it."


def _edges_into(trace: Trace, uses: list[int], via: Region) -> list[int]:
    def leading_to(tensors: set[int]) -> list[int]:
        return [edge for edge in uses if not tensors.isdisjoint(trace.outputs[trace.edges[edge].consumer])]

    if via.nodes:
        return [edge for edge in uses if trace.edges[edge].consumer in via.nodes]

    # In `b = 2 * x + 1`, b uses x although a nameless product lies between them.
    def nameless(edge: Edge) -> bool:
        return trace.tensors[edge.tensor].name is None

    # Failing that, the uses whose gradient all comes from B, as a head's does from its own loss term.
    def not_from_via(edge: Edge) -> bool:
        return edge.tensor not in via.tensors

    by_other_ways = leading_to(upstream(trace, set(trace.roots) - via.tensors, not_from_via))
    only_from_via = set(leading_to(upstream(trace, via.tensors))).difference(by_other_ways)
    return leading_to(upstream(trace, via.tensors, nameless)) or sorted(only_from_via)
