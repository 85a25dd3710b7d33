"""Checks that the rows of a trace file fit together, so that nothing later need doubt it. Problems are ValueErrors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradtrace_cli.model.trace import MOST_VALUES, SKETCH_SIZE, Trace


def check_trace(trace: Trace) -> None:
    tensors, nodes, calls, names = trace.tensors, trace.nodes, trace.calls, trace.names

    def within(what: str, rows: list[Any], indices: Iterable[int | None]) -> None:
        _require(all(index is None or 0 <= index < len(rows) for index in indices), f"there is no such {what}")

    within("node", nodes, [*(t.node for t in tensors), *(e.consumer for e in trace.edges)])
    within("node", nodes, (node for cut in trace.cuts for node in (*cut.consumers, *cut.added_at)))
    within("tensor", tensors, [*trace.roots, *(e.tensor for e in trace.edges), *(call.output for call in calls)])
    within("tensor", tensors, [*names.variables.values(), *names.parameters.values()])
    within("tensor", tensors, (value for local in names.locals for value in local.values))
    within("tensor", tensors, (tensor for cut in trace.cuts for tensor in (cut.source, *cut.upstream)))
    within("call", calls, (node.call for node in nodes))
    within("cut", trace.cuts, (cut for tensor in tensors if tensor.facts for cut in tensor.facts.cuts))
    within("edge", trace.edges, (edit.edge for edit in trace.edits))
    _require(all(call.parent is None or 0 <= call.parent < at for at, call in enumerate(calls)), "calls form a loop")
    for edge in trace.edges:
        maker = tensors[edge.tensor].node
        in_order = maker is not None and (maker < edge.consumer or nodes[maker].is_leaf)
        _require(in_order and not nodes[edge.consumer].is_leaf, "the nodes are out of order")
    _require(all(trace.outputs), "a node has no value")
    for grad in filter(None, (*(t.grad for t in tensors), *(e.grad for e in trace.edges))):
        _require(not grad.norm < 0, "a norm is negative")
        _require(grad.sketch is None or len(grad.sketch) == 8 * SKETCH_SIZE, "a sketch is malformed")
        _require(grad.packed is None or len(grad.packed) == 8 * grad.size <= 8 * MOST_VALUES, "values are malformed")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
