"""Carries only the columns of a lane that can be other than zero, from a split back to the product before it.

    q, k, v = qkv(x).chunk(3, -1)

A path through `v` has a gradient in a third of the columns, and needs only a third of the weight.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from gradtrace_cli.model import operations
from gradtrace_cli.model.corridor import Corridor
from gradtrace_cli.replay.batching import PRODUCTS
from gradtrace_cli.replay.passes import Passes

_SPLITS = ("SplitBackward0", "SplitWithSizesBackward0")


class Columns:
    """The splits of a corridor after which lanes stay narrow, and the reshapes that they pass on to the product."""

    def __init__(self, passes: Passes, between: Corridor) -> None:
        self._trace, self._source = passes.graph.trace, between.sources[0]
        self.of_pieces: dict[int, range] = {}  # by tensor
        self.reshapes: set[int] = set()
        if passes.edits or passes.graph.runs_user_code():  # those take whole gradients
            return
        for node in between.nodes:
            if self._trace.nodes[node].grad_fn in _SPLITS:
                self._plan(node)

    def _plan(self, split: int) -> None:
        trace, whole = self._trace, self._input_of(split)
        ends = [0, *itertools.accumulate(map(self._width_of, trace.outputs[split]))]
        pieces = dict(zip(trace.outputs[split], map(range, ends, ends[1:]), strict=True))
        # On a device, lanes are ranked together, which takes one shape.
        if ends[-1] != self._width_of(whole) or trace.tensors[whole].device != "cpu":
            return
        if all(pieces.values()) and (reshapes := self._reshapes_behind(whole)) is not None:
            self.of_pieces.update(pieces)
            self.reshapes.update(reshapes)

    def _reshapes_behind(self, tensor: int) -> list[int] | None:
        """Those between a product and a tensor. None if anything else lies there, or the columns do not stay."""
        trace, width = self._trace, self._width_of(tensor)
        reshapes: list[int] = []
        while tensor != self._source and len(trace.uses[tensor]) == 1 and self._width_of(tensor) == width:
            node = trace.tensors[tensor].node or 0
            if trace.nodes[node].grad_fn in PRODUCTS:
                return reshapes
            if trace.nodes[node].op not in operations.RESHAPES:
                break
            reshapes.append(node)
            tensor = self._input_of(node)
        return None

    def reshaped(self, node: int, gradient: Tensor) -> Tensor:
        """The backward of one of the `reshapes`, for some columns."""
        shape = self._trace.tensors[self._input_of(node)].shape or ()
        return gradient.reshape(*shape[:-1], gradient.shape[-1])

    def widened(self, tensor: int, gradient: Tensor, columns: range) -> Tensor:
        return torch.nn.functional.pad(gradient, (columns.start, self._width_of(tensor) - columns.stop))

    def _input_of(self, node: int) -> int:
        return self._trace.edges[self._trace.inputs[node][0]].tensor

    def _width_of(self, tensor: int) -> int:
        shape = self._trace.tensors[tensor].shape
        return shape[-1] if shape else 0
