"""Tries the fix that is advised for a gradient which shrinks or grows from layer to layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradtrace_cli.experiments.changes import Change, Replace
from gradtrace_cli.experiments.confirming.comparing import finite_norms
from gradtrace_cli.experiments.confirming.confirmation import Confirmation
from gradtrace_cli.experiments.entries import TapeEntry
from gradtrace_cli.model.confirmations import DepthTrial
from gradtrace_cli.model.suspects.slopes import Layer, Slope, falling_slope, layers_of, rising_slope, saturating_node


class DepthRemedied(Confirmation):
    """The experiment that shows whether the first weights, or an activation, make a gradient vanish or explode."""

    provides = (DepthTrial,)

    def run(self) -> Iterator[DepthTrial]:
        layers = layers_of(self.seen) if self.seen.asked is None else []
        for grows, slope in ((False, falling_slope(self.seen, layers)), (True, rising_slope(self.seen, layers))):
            if slope is not None and self.is_due((self.trace.site, grows)):
                yield from self._trial(slope, layers, grows)

    def _trial(self, slope: Slope, layers: list[Layer], grows: bool) -> Iterator[DepthTrial]:
        ends = [self.call.entry_of(self.trace.tensors[slope.layers[at].output].node) for at in (0, -1)]
        if ends[0] is None or ends[1] is None:
            return
        far, near = ends[0].outputs[0], ends[1].outputs[0]
        node = None if grows else saturating_node(self.trace, slope)
        activation = None if node is None else self.trace.nodes[node].op
        change = _ReluInPlaceOf(activation) if activation else self._rescaled(slope, layers, grows)
        gradients = self.call.gradients(change, self.call.slots_of([slope.layers[0].leaf]), [far, near])
        far_norm, near_norm = finite_norms([gradients.get(far), gradients.get(near)])
        if far_norm and near_norm:
            yield DepthTrial(grows, activation, slope.total, far_norm / near_norm if grows else near_norm / far_norm)

    def _rescaled(self, slope: Slope, layers: list[Layer], grows: bool) -> Change:
        """To the size at which a layer keeps its input's variance: before a ReLU, or if they are too large, alone."""
        between = [layer.leaf for layer in layers if slope.layers[0].output <= layer.output <= slope.layers[-1].output]
        values = {slot: slot.value() for slot in self.call.slots_of(between)}
        for weight, norm in zip(values.values(), finite_norms(values.values()), strict=True):
            wanted = math.sqrt((1 if grows else 2) * len(weight))  # the norm, if each row has that sum of squares
            factor = wanted / (norm or wanted)
            weight.mul_(min(factor, 1.0) if grows else max(factor, 1.0))
        return Replace(values)


class _ReluInPlaceOf(Change):
    """A change that swaps every use of one activation for ReLU."""

    def __init__(self, activation: str) -> None:
        self._activation = activation

    def call(self, entry: TapeEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_hidden_layer = entry.name == self._activation and math.prod(entry.outputs[0].shape[1:]) > 1
        return torch.relu(args[0]) if is_hidden_layer else super().call(entry, args, kwargs)
