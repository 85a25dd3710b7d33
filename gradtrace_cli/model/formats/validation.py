"""Checks that the rows of a trace file fit together, so that nothing later need doubt it. Problems are ValueErrors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradtrace_cli.model.trace import MOST_VALUES, SKETCH_SIZE, Grad, Trace


def check_trace(trace: Trace) -> None:
    _check_node_references(trace)
    _check_tensor_references(trace)
    _check_other_references(trace)
    _check_order(trace)
    _require(all(trace.outputs), "a node has no value")
    for grad in filter(None, (*(t.grad for t in trace.tensors), *(e.grad for e in trace.edges))):
        _check_grad(grad)


def _check_node_references(trace: Trace) -> None:
    _within("node", trace.nodes, (tensor.node for tensor in trace.tensors))
    _within("node", trace.nodes, (edge.consumer for edge in trace.edges))
    _within("node", trace.nodes, (node for cut in trace.cuts for node in (*cut.consumers, *cut.added_at)))


def _check_tensor_references(trace: Trace) -> None:
    tensors, names = trace.tensors, trace.names
    _within("tensor", tensors, [*trace.roots, *names.variables.values(), *names.parameters.values()])
    _within("tensor", tensors, (edge.tensor for edge in trace.edges))
    _within("tensor", tensors, (call.output for call in trace.calls))
    _within("tensor", tensors, (value for local in names.locals for value in local.values))
    _within("tensor", tensors, (tensor for cut in trace.cuts for tensor in (cut.source, *cut.upstream)))


def _check_other_references(trace: Trace) -> None:
    _within("call", trace.calls, (node.call for node in trace.nodes))
    _within("cut", trace.cuts, (cut for tensor in trace.tensors if tensor.facts for cut in tensor.facts.cuts))
    _within("edge", trace.edges, (edit.edge for edit in trace.edits))


def _check_order(trace: Trace) -> None:
    """A call comes after its parent, and a node after those that made its inputs. So neither can form a loop."""
    for at, call in enumerate(trace.calls):
        _require(call.parent is None or 0 <= call.parent < at, "calls form a loop")
    tensors, nodes = trace.tensors, trace.nodes
    for edge in trace.edges:
        maker = tensors[edge.tensor].node
        in_order = maker is not None and (maker < edge.consumer or nodes[maker].is_leaf)
        _require(in_order and not nodes[edge.consumer].is_leaf, "the nodes are out of order")


def _check_grad(grad: Grad) -> None:
    _require(not grad.norm < 0, "a norm is negative")
    _require(grad.sketch is None or len(grad.sketch) == 8 * SKETCH_SIZE, "a sketch is malformed")
    _require(grad.packed is None or len(grad.packed) == 8 * grad.size <= 8 * MOST_VALUES, "values are malformed")


def _within(what: str, rows: list[Any], indices: Iterable[int | None]) -> None:
    _require(all(index is None or 0 <= index < len(rows) for index in indices), f"there is no such {what}")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
