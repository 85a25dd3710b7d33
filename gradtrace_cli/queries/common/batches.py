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
    """Each with its batch axis. They are the model's outputs, or in two cases the last tensors that have the batch."""
    trace, layouts = inquiry.trace, _sequence_first_shapes(inquiry)
    axes = {tensor: _batch_axis(_shape(trace, tensor), layouts) for tensor in _batched(trace)}
    sizes = {tensor: _shape(trace, tensor)[axis] for tensor, axis in axes.items()}
    data_sizes = _leading_sizes_of_data(trace).union(batch for _, batch in layouts)
    found = _last_with_batch(trace, targets, sizes, data_sizes) & downstream(trace, targets)
    if any(_shape(trace, tensor)[:2] in layouts and not axes[tensor] for tensor in found):
        inquiry.remarks.add("A module has batch_first=False, so the batch may be axis 1. Use --axis to choose.")
    return {tensor: axes[tensor] for tensor in sorted(found)}


def _batch_axis(shape: Shape, sequence_first_shapes: Collection[Shape]) -> int:
    return 1 if shape[:2] in sequence_first_shapes and shape[0] != shape[1] else 0


def _last_with_batch(trace: Trace, targets: Sequence[int], sizes: dict[int, int], data_sizes: set[int]) -> set[int]:
    """`sizes` has the batch size of each tensor that data has gone into, and `data_sizes` those of the data itself."""
    models = modules_with_parameters(trace)
    outputs = _nearest_to_root(trace, {tensor for tensor in sizes if _leaves_a_model(trace, tensor, models)})
    unlike_data = [output for output in outputs if sizes[output] not in data_sizes]
    later = _around_outputs(trace, targets, outputs, sizes) | _rearranged(trace, unlike_data, sizes, data_sizes)
    candidates = outputs | later
    needed = {tensor for tensor in later if not _operands_serve_as_well(trace, tensor, candidates, sizes)}
    found = _nearest_to_root(trace, outputs | needed)
    # An inner layer with rows of another kind, such as a router's tokens, is no second batch.
    inner = upstream(trace, [tensor for tensor in found if sizes[tensor] in data_sizes]).intersection(unlike_data)
    return found - inner


def _around_outputs(trace: Trace, targets: Sequence[int], outputs: set[int], sizes: dict[int, int]) -> set[int]:
    """A gradient can go around the outputs, as to a policy's `log_std` or through a derivative in the loss."""
    output_sizes = {sizes[output] for output in outputs}
    around = downstream(trace, targets, lambda edge: edge.tensor not in outputs)
    return {tensor for tensor in sizes.keys() & around if sizes[tensor] in output_sizes or not outputs}


def _rearranged(trace: Trace, outputs: list[int], sizes: dict[int, int], data_sizes: set[int]) -> set[int]:
    """An output can lack the data's batch until the script rearranges it, as an LSTM's last state does."""
    later = downstream(trace, outputs, lambda edge: trace.nodes[edge.consumer].op not in ("sum", "mean"))
    return {tensor for tensor in sizes.keys() & later if sizes[tensor] in data_sizes}


def _operands_serve_as_well(trace: Trace, tensor: int, candidates: set[int], sizes: dict[int, int]) -> bool:
    """`residual` serves as well as `residual ** 2`, and has a name."""
    operands = (trace.edges[edge].tensor for edge in trace.inputs[trace.tensors[tensor].node or 0])
    are_alike = all(operand in candidates and sizes[operand] == sizes[tensor] for operand in operands)
    return are_alike and trace.tensors[tensor].name is None


def _leading_sizes_of_data(trace: Trace) -> set[int]:
    """Of the named tensors that are neither parameters nor computed from any."""
    given = [tensor for tensor in trace.tensors if tensor.name and tensor.facts and tensor.facts.is_leaf]
    return {tensor.shape[0] for tensor in given if tensor.shape and tensor.facts and not tensor.facts.parameter}


def _nearest_to_root(trace: Trace, candidates: Collection[int]) -> set[int]:
    """Those that backward reaches without passing another."""
    starts = [root for root in trace.roots if root not in candidates]
    before = upstream(trace, starts, lambda edge: edge.tensor not in candidates)
    nodes = {node for tensor in before if (node := trace.tensors[tensor].node) is not None}
    return {*trace.roots, *(trace.edges[edge].tensor for node in nodes for edge in trace.inputs[node])} & {*candidates}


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
