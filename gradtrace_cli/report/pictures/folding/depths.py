"""The size of the gradient by distance from the root, which shows it vanish or explode."""

from __future__ import annotations

from dataclasses import dataclass

from gradtrace_cli.model.trace import size_of
from gradtrace_cli.report.pictures.folding.selection import Selection


@dataclass(frozen=True)
class DepthPoint:
    depth: int  # operations on the longest route from the tensor to a root
    tensor: int
    is_leaf: bool


def depth_profile(selection: Selection, most: int) -> tuple[list[DepthPoint], int]:
    """The intermediate and the leaf with the largest gradient in each band of depths, and the width of a band."""
    trace = selection.trace
    depths = dict.fromkeys(trace.roots, 0)
    for node in reversed(selection.nodes):
        beyond = 1 + max(depths.get(tensor, 0) for tensor in trace.outputs[node])
        for edge in selection.inputs(node):
            tensor = trace.edges[edge].tensor
            depths[tensor] = max(depths.get(tensor, 0), beyond)
    band = max(depths.values(), default=0) // most + 1
    largest: dict[tuple[int, bool], DepthPoint] = {}
    for tensor, depth in depths.items():
        maker = trace.tensors[tensor].node
        if maker is None or _is_transposed_leaf(selection, maker):
            continue
        point = DepthPoint(depth, tensor, trace.nodes[maker].is_leaf)
        rival = largest.setdefault((depth // band, point.is_leaf), point)
        if size_of(trace.tensors[tensor].grad) > size_of(trace.tensors[rival.tensor].grad):
            largest[depth // band, point.is_leaf] = point
    return sorted(largest.values(), key=lambda point: point.depth), band


def _is_transposed_leaf(selection: Selection, node: int) -> bool:
    """A Linear's transposed weight would put a weight's gradient among those of the activations."""
    trace = selection.trace
    if trace.nodes[node].op != "t" or not trace.inputs[node]:
        return False
    return trace.nodes[trace.tensors[trace.edges[trace.inputs[node][0]].tensor].node or 0].is_leaf
