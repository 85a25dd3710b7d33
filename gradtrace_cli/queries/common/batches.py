"""Finds where a graph is split by sample: at the model's outputs, along their batch axis."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from gradtrace_cli.model import operations
from gradtrace_cli.model.corridor import downstream, upstream
from gradtrace_cli.model.modules import calls_outward
from gradtrace_cli.model.trace import Shape, Trace
from gradtrace_cli.queries.common.terms import activations, modules_with_parameters
from gradtrace_cli.queries.inquiry import Inquiry

# These bring in data that has no history, whatever the shape of their result.
_TAKE_DATA = operations.LOOKUPS | operations.RECURRENT_LAYERS | operations.NORM_LAYERS | {"index", "index_select"}


def sample_tensors(inquiry: Inquiry, targets: Sequence[int]) -> dict[int, int]:
    """Each with its batch axis. They are the model's outputs, except where a gradient goes around those, as to a
    policy's `log_std` or through a derivative in the loss. There it is the last tensor that still has the batch."""
    trace = inquiry.trace
    batched, layouts = _batched(trace), _sequence_first_shapes(inquiry)
    models = modules_with_parameters(trace)
    outputs = _nearest_to_root(trace, {tensor for tensor in batched if _leaves_a_model(trace, tensor, models)})

    def axis(tensor: int) -> int:
        shape = _shape(trace, tensor)
        return int(shape[:2] in layouts and shape[0] != shape[1])

    def size(tensor: int) -> int:
        return _shape(trace, tensor)[axis(tensor)]

    sizes = set(map(size, outputs))
    around = downstream(trace, targets, lambda edge: edge.tensor not in outputs)
    later = {tensor for tensor in batched & around if size(tensor) in sizes or not sizes}
    candidates = outputs | later
    # `residual` serves as well as `residual ** 2`, and has a name.
    nameless = {tensor for tensor in later - outputs if trace.tensors[tensor].name is None}
    needless = {tensor for tensor in nameless if _is_made_of(trace, tensor, candidates)}
    found = _nearest_to_root(trace, candidates - needless) & downstream(trace, targets)
    if any(_shape(trace, tensor)[:2] in layouts and not axis(tensor) for tensor in found):
        inquiry.remarks.add("A module has batch_first=False, so the batch may be axis 1. --axis chooses.")
    return {tensor: axis(tensor) for tensor in sorted(found)}


def _nearest_to_root(trace: Trace, candidates: Collection[int]) -> set[int]:
    """Those that backward reaches without passing another."""
    starts = [root for root in trace.roots if root not in candidates]
    before = upstream(trace, starts, lambda edge: edge.tensor not in candidates)
    nodes = {node for tensor in before if (node := trace.tensors[tensor].node) is not None}
    return {*trace.roots, *(trace.edges[edge].tensor for node in nodes for edge in trace.inputs[node])} & {*candidates}


def _is_made_of(trace: Trace, tensor: int, others: set[int]) -> bool:
    return others.issuperset(trace.edges[edge].tensor for edge in trace.inputs[trace.tensors[tensor].node or 0])


def _leaves_a_model(trace: Trace, tensor: int, models: Collection[str]) -> bool:
    """A model that returns its own loss lets only a scalar out, and then the outputs are those of its layers."""
    calls = calls_outward(trace, trace.nodes[trace.tensors[tensor].node or 0].call)
    maker = next((call for call in calls if trace.calls[call].module in models), None)
    users = (trace.nodes[trace.edges[edge].consumer].call for edge in trace.uses[tensor])
    return maker is not None and (tensor in trace.roots or any(maker not in calls_outward(trace, u) for u in users))


def _batched(trace: Trace) -> set[int]:
    """The tensors that data has gone into, up to where it is reduced to a scalar. A weight decay is not among them,
    even if the weight has as many rows as the batch."""
    others = [leaf for leaf in trace.leaves if not ((facts := trace.tensors[leaf].facts) and facts.parameter)]
    has_parameters = len(others) < len(trace.leaves)
    entries = activations(trace).union(others if has_parameters else ())
    for node, outputs in enumerate(trace.outputs):
        if _takes_data(trace, node) or (not has_parameters and trace.nodes[node].op in operations.MATRIX_PRODUCTS):
            entries.update(outputs)
    found = downstream(trace, entries, lambda edge: bool(_shape(trace, edge.tensor)))
    return {tensor for tensor in found if _shape(trace, tensor) and trace.tensors[tensor].node is not None}


def _takes_data(trace: Trace, node: int) -> bool:
    op, edges = trace.nodes[node].op, [trace.edges[edge] for edge in trace.inputs[node]]
    if op in operations.MATRIX_PRODUCTS:
        return sum(edge.slot != operations.BIAS_SLOTS.get(op) for edge in edges) < 2
    if len(edges) == 1 and op not in operations.VIEWS and trace.outputs[node]:  # as in `slope * x`
        grows = math.prod(_shape(trace, trace.outputs[node][0])) > math.prod(_shape(trace, edges[0].tensor))
        return grows or op in _TAKE_DATA
    return op in _TAKE_DATA


def _sequence_first_shapes(inquiry: Inquiry) -> set[Shape]:
    """The length and the batch size, as the layers with batch_first=False saw them."""
    trace, modules = inquiry.trace, inquiry.sequence_first_modules()
    outputs = (call.output for call in trace.calls if call.module in modules and call.output is not None)
    return {shape[:2] for output in outputs if len(shape := _shape(trace, output)) == 3}


def _shape(trace: Trace, tensor: int) -> Shape:
    return trace.tensors[tensor].shape or ()
