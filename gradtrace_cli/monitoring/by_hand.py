"""Finds the steps of a script that has no optimizer: between two backward calls, its weights change."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from gradtrace_cli.model.history import Track
from gradtrace_cli.monitoring.graphs import nodes_behind
from gradtrace_cli.monitoring.naming import Naming
from gradtrace_cli.monitoring.readings import Gradient, Loss, Reading
from gradtrace_cli.numerics.gauge import Gauge, Numbers
from gradtrace_cli.numerics.updates import Update
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, is_freed

_CALLS_SEARCHED = 16  # in a row, at the start; after that, one in as many
_MOST_SETS = 32  # of parameters. A script that makes new tensors at each step has none to follow.


class ByHand:
    """Stands in for an optimizer: it measures the weights at each backward call, and their change until the next."""

    def __init__(self, naming: Naming, gauge: Gauge) -> None:
        self._naming, self._gauge = naming, gauge
        self._parameters: list[Tensor] = []
        self._track = Track("by hand", ())
        self._sets = 0
        self._open: Reading | None = None

    def after_backward(
        self, call: BackwardCall, result: object, loss: Loss, held: set[int], scale: Numbers | None
    ) -> None:
        """`held` identifies the parameters of the optimizers that there are, though none has stepped."""
        if loss.call <= _CALLS_SEARCHED or loss.call % _CALLS_SEARCHED == 0:
            self._search(call, held)
        if not self._parameters or any(map(is_freed, self._parameters)):
            return
        returned = dict(zip(map(id, call.inputs), result, strict=True)) if isinstance(result, tuple) and result else {}
        gradients = [
            parameter.grad if call.accumulate_grad else returned.get(id(parameter)) for parameter in self._parameters
        ]
        if any(gradient is not None for gradient in gradients):
            gradient = Gradient(self._gauge.norms(gradients), scale)
            update = Update(self._parameters, self._gauge)
            self._open = Reading(self._track, [loss], gradient, update=update, is_by_hand=True)

    def close(self) -> Reading | None:
        """Call before the next backward call, and at the end."""
        reading, self._open = self._open, None
        if reading is None or reading.update is None or any(map(is_freed, self._parameters)):
            return None
        reading.update.finish()
        return reading

    def _search(self, call: BackwardCall, held: set[int]) -> None:
        leaves = [leaf for leaf in _leaves_of(call) if not held or id(leaf) in held]
        # Beside a model's parameters, a plain tensor that requires grad is an input.
        leaves = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves
        known = set(map(id, self._parameters))
        new = [leaf for leaf in leaves if id(leaf) not in known]
        if new and self._sets < _MOST_SETS:
            self._sets += 1
            self._parameters = self._naming.in_order([*self._parameters, *new])
            self._track = Track("by hand", self._naming.described(self._parameters, groups={}))


def _leaves_of(call: BackwardCall) -> Sequence[Tensor]:
    if call.inputs:
        return [tensor for tensor in call.inputs if isinstance(tensor, Tensor) and tensor.is_leaf]
    return [node.variable for node in nodes_behind(call.roots) if isinstance(node, AccumulateGrad)]
