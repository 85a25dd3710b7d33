"""One backward pass that keeps the edges' gradients whole, and notices where a hook changed one."""

from __future__ import annotations

import math
from collections.abc import Collection

from torch import Tensor

from gradtrace_cli.capture.gradients.interrupts import interruptible
from gradtrace_cli.model.corridor import Corridor
from gradtrace_cli.model.trace import Node
from gradtrace_cli.numerics.arithmetic import norm_of
from gradtrace_cli.replay.passes import Passes, is_zero, minus, plus, same_values
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, Gradients, has_tensor_hooks

_SMALL_WEIGHT = 4096  # elements; these are copied like any other gradient


def implied_edges(passes: Passes, between: Corridor) -> set[int]:
    """The edges whose gradient need not be held: all that enters the node before such an edge leaves by it."""
    trace, implied = passes.graph.trace, set()
    ends = {*trace.roots, *between.sources}
    for node in between.nodes:
        outputs = trace.outputs[node]
        if trace.nodes[node].custom:
            continue
        uses = [edge for tensor in outputs for edge in trace.uses[tensor] if edge in between.edges]
        if len(uses) != 1 or not ends.isdisjoint(outputs) or uses[0] in passes.edits:
            continue
        edge = trace.edges[uses[0]]
        # The root's edges are measured, so that the check of their sum tests all the tangents before them.
        is_checked = _is_doubtful(trace.nodes[edge.consumer]) or not ends.isdisjoint(trace.outputs[edge.consumer])
        if not is_checked:
            implied.add(uses[0])
    return implied


def _is_doubtful(node: Node) -> bool:
    """Its tangent comes from the user's code, from our own formula, or from a double backward that is fragile."""
    return node.custom or node.op in ("attention", "logcumsumexp", "matrix_exp", "linalg_matrix_exp")


class EdgeGradients:
    """The whole gradients of a corridor's edges, from one backward pass that is run when this is made."""

    def __init__(self, passes: Passes, between: Corridor, asked: list[int], implied: Collection[int]) -> None:
        """The pass goes back as far as the tensors that are `asked` for."""
        self._passes, self._trace, self._between = passes, passes.graph.trace, between
        self._tolerance = passes.tolerance(between)
        self.by_edge: dict[int, Tensor] = {}
        self._implied = implied
        # Without hooks or custom backwards, each tensor's gradient is just the sum of its edges.
        self._user_code_runs = passes.graph.runs_user_code()
        self.unheld: set[int] = set()  # the implied edges that had a gradient
        self.unedited: dict[int, Tensor] = {}
        self.hook_effects: dict[int, tuple[Tensor, Tensor]] = {}  # by tensor: before and after
        self.into_doubtful: dict[int, Gradients] = {}  # what arrived at the nodes whose tangents must be checked
        self._sums: dict[int, Tensor | None] = {}
        for root, seed in zip(self._trace.roots, passes.seeds, strict=True):
            self._sums[root] = plus(self._sums.get(root), seed)
        with interruptible(self._trace) as self._check_interrupt, passes.hooks(between.nodes, self._after_node):
            self.by_tensor = dict(zip(asked, passes.gradients(asked), strict=True))
        for tensor, whole in self.by_tensor.items():
            self._notice_hooks(tensor, whole)

    def _after_node(self, node: int, results: Gradients, gradients: Gradients) -> Gradients:
        self._check_interrupt()
        passes, trace = self._passes, self._trace
        edited = passes.edited(node, results, report=True)
        for tensor, total in zip(trace.outputs[node], gradients, strict=True):
            self._notice_hooks(tensor, total)
        if _is_doubtful(trace.nodes[node]) or node in passes.hooked:
            self.into_doubtful[node] = [None if gradient is None else gradient.clone() for gradient in gradients]
        for edge in trace.inputs[node]:
            found = trace.edges[edge]
            gradient, before = edited[found.slot], results[found.slot]
            if edge not in self._between.edges or gradient is None or before is None:
                continue
            # A hook may write to the buffer, so it is copied. A large weight without hooks is spared that cost.
            if self._user_code_runs and not self._is_plain_weight(found.tensor):
                gradient = gradient.clone()
                self._sums[found.tensor] = plus(self._sums.get(found.tensor), gradient)
            if edge in self._implied and node not in passes.hooked:
                self.unheld.add(edge)
            else:
                self.by_edge[edge] = gradient
            if edge in passes.edits:
                self.unedited[edge] = before.clone()
        passes.progress("Running backward", len(self.by_edge) + len(self.unheld), len(self._between.edges))
        return edited

    def _is_plain_weight(self, tensor: int) -> bool:
        """A parameter with no hooks, or the nameless transpose that a Linear takes of one."""
        found = self._trace.tensors[tensor]
        node = self._passes.graph.nodes[found.node or 0]
        if type(node).__name__ == "TBackward0" and found.name is None:
            node = node.next_functions[0][0]
        if type(node) is not AccumulateGrad or has_tensor_hooks(node.variable):
            return False
        return math.prod(found.shape or ()) > _SMALL_WEIGHT

    def _notice_hooks(self, tensor: int, total: Tensor | None) -> None:
        summed = self._sums.pop(tensor, None)
        if not self._user_code_runs or summed is None or total is None or self._is_plain_weight(tensor):
            return
        if same_values(summed, total):
            # If branches cancel to zero, a hook that scales them leaves the sum as it was, so it has to be probed.
            changed = len(self._trace.uses[tensor]) > 1 and is_zero(total)
        else:
            difference = minus(total, summed)
            changed = difference is not None and not norm_of(difference) <= self._tolerance * norm_of(summed)
        if changed:
            self.hook_effects[tensor] = (summed, total.clone())
