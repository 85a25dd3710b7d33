"""What edits, hooks and non-linear custom backwards do to a tangent: each becomes a factor for every element.

For what is linear that is exact. For the rest it is the ratio of the gradient after to the gradient before, which
keeps the shares conserved.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradtrace_cli.numerics.arithmetic import norm_of
from gradtrace_cli.numerics.layouts import dense_values
from gradtrace_cli.replay.edge_gradients import EdgeGradients
from gradtrace_cli.replay.passes import Passes, is_linear, noise_like, same_values
from gradtrace_cli.torch_compat.nodes import checkpoints_rereadable
from gradtrace_cli.torch_compat.tensors import Gradients

_NOT_LINEAR = (
    "{} that is not linear changed the gradient at {}. Its effect is spread over the paths through there, element "
    "by element; `paths` shows it apart, as the adjustment."
)


class Factors:
    """The factors by which a tangent is multiplied at each edit, hook and non-linear node."""

    def __init__(self, passes: Passes, gradients: EdgeGradients, tolerance: float) -> None:
        self._passes, self._trace, self._gradients, self._tolerance = passes, passes.graph.trace, gradients, tolerance
        self.linear = True
        self.opaque_hooks: set[int] = set()  # tensors whose hooks are linear, and mix the elements
        self._of_hooks: dict[int, Tensor] = {}
        self._of_nodes: dict[int, Tensor] = {}
        for tensor, effect in gradients.hook_effects.items():
            self._study_hooks(tensor, *effect)
        for edge, before in gradients.unedited.items():
            if not all(edit.linear for edit in passes.edits[edge]) and not same_values(before, gradients.by_edge[edge]):
                self._not_linear("An edit", self._trace.edges[edge].tensor)
        for node, arrived in gradients.into_doubtful.items():
            if self._trace.nodes[node].custom or node in passes.hooked:
                self._study_node(node, arrived)

    def past_hooks(self, tensor: int, tangent: Tensor | None) -> Tensor | None:
        factors = self._of_hooks.get(tensor)
        return tangent if tangent is None or factors is None else tangent * factors.conj()

    def past_edits(self, edge: int, tangent: Tensor, edited: Tensor) -> Tensor:
        edits = self._passes.edits.get(edge)
        if not edits:
            return tangent
        if all(edit.linear for edit in edits):
            return tangent * math.prod({"zero": 0.0, "reverse": -1.0}.get(e.action, e.amount) for e in edits)
        return tangent * _ratio(edited, self._gradients.unedited[edge]).conj()

    def past_nonlinear_node(self, node: int, tangents: dict[int, Tensor]) -> Gradients | None:
        factors = self._of_nodes.get(node)
        return None if factors is None else [tangent * factors.conj() for tangent in tangents.values()]

    def _not_linear(self, what: str, tensor: int) -> None:
        self.linear = False
        self._passes.remarks.add(_NOT_LINEAR.format(what, self._trace.name_of(tensor)))

    def _study_hooks(self, tensor: int, before: Tensor, after: Tensor) -> None:
        passes = self._passes
        # A pre-hook of the node also changes the gradient, and is not among those that can be probed.
        linear = passes.hooks_are_linear(tensor, before, self._tolerance)
        if linear and self._close(passes.through_hooks(tensor, before), after):
            noise = noise_like(before)
            factors = self._of_hooks[tensor] = passes.through_hooks(tensor, torch.ones_like(noise))
            if not self._close(factors * noise, passes.through_hooks(tensor, noise)):
                self.opaque_hooks.add(tensor)
        elif not same_values(before, after):
            self._of_hooks[tensor] = _ratio(after, before)
            self._not_linear("A hook", tensor)

    def _study_node(self, node: int, arrived: Gradients) -> None:
        trace, passes = self._trace, self._passes
        edges = [edge for edge in trace.inputs[node] if edge in self._gradients.by_edge]
        carrying = [(slot, gradient) for slot, gradient in enumerate(arrived) if gradient is not None]
        if not edges or not carrying:
            return
        actual = [self._gradients.unedited.get(edge, self._gradients.by_edge[edge]) for edge in edges]

        def backward(given: dict[int, Tensor]) -> Tensor:
            results = passes.call_node(node, [given.get(slot) for slot in range(len(arrived))], edges)
            return _joined([torch.zeros_like(a) if r is None else r for r, a in zip(results, actual, strict=True)])

        with checkpoints_rereadable():
            # Calling a node fires none of its hooks, so a difference here is theirs.
            as_called = self._close(backward(dict(carrying)), _joined(actual))
            if as_called and all(
                is_linear(lambda probe, slot=slot: backward({slot: probe}), gradient, self._tolerance)  # type: ignore[misc]
                for slot, gradient in carrying
            ):
                return
        slot, before = carrying[0]
        if len(edges) == len(arrived) == 1 and (before.shape, before.dtype) == (actual[0].shape, actual[0].dtype):
            self._of_nodes[node] = _ratio(actual[0], before)
            self._not_linear("A node hook or a custom backward", trace.outputs[node][slot])
        else:
            self.linear = False

    def _close(self, first: Tensor, second: Tensor) -> bool:
        return norm_of(dense_values(first) - dense_values(second)) <= self._tolerance * norm_of(second)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([dense_values(tensor).flatten().to(tensors[0].device) for tensor in tensors])


def _ratio(after: Tensor, before: Tensor) -> Tensor:
    after, before = after.to_dense(), before.to_dense()
    return torch.where((before == 0) | (after == 0), (after == before).to(after.dtype), after / before)
