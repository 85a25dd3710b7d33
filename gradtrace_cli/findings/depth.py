"""Measures how the gradient shrinks or grows from layer to layer, for `vanishing` and `exploding`."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from gradtrace_cli.model import operations
from gradtrace_cli.model.corridor import downstream
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.trace import Location, Trace, norm_or_zero

_FEWEST_LAYERS = 4
_NOTICEABLE = 1.1  # a factor between two layers
_GRADUAL_PART = 100.0


class Layer(NamedTuple):
    """One use of a weight matrix or kernel, with the size of the gradient at its output."""

    output: int  # a tensor
    leaf: int  # its weight
    norm: float  # of the gradient at its output


@dataclass
class Slope:
    """A steady change of the gradient's size, from the loss back to one layer."""

    layers: list[Layer]  # those that take part, from the far end toward the loss
    total: float  # how many times smaller, or larger, it is at the far end
    count: int  # the layers that it takes for that

    @property
    def factor(self) -> float:
        return float(self.total ** (1 / self.count))


def layers_of(seen: Backward) -> list[Layer]:
    """Each use of a weight matrix or kernel, in forward order."""
    trace, found = seen.trace, {}
    for leaf, outputs in seen.weight_outputs.items():
        for output in outputs:
            norm = norm_or_zero(trace.tensors[output].grad)
            if 0 < norm < math.inf:
                found[output] = Layer(output, leaf, norm)
    return [found[output] for output in sorted(found)]


def slope_to(trace: Trace, far: Layer, layers: list[Layer], grows: bool) -> Slope | None:
    """None unless the change is spread over many layers. One or two large factors are a gate that starts near zero,
    a layer scale or a normalisation of small values, and those are meant."""
    sign = -1 if grows else 1
    records = [far]  # each is further from the far layer's size than all before it
    later = downstream(trace, [far.output])
    after = [layer for layer in layers if layer.output in later]
    for layer in after:
        if (layer.norm / records[-1].norm) ** sign > _NOTICEABLE:
            records.append(layer)
    factors = sorted((near.norm / other.norm) ** sign for other, near in itertools.pairwise(records))
    if len(factors) < _FEWEST_LAYERS or math.prod(factors[:-2]) < _GRADUAL_PART:
        return None
    return Slope(records, math.prod(factors), after.index(records[-1]))


def describe_slope(trace: Trace, slope: Slope, grows: bool) -> list[str]:
    far, near = slope.layers[0], slope.layers[-1]
    factor = slope.factor if grows else 1 / slope.factor
    unit = "use of it" if far.leaf == slope.layers[1].leaf else "layer"
    return [
        f"It starts at {trace.name_of(near.leaf)}, whose output has a gradient of norm {near.norm:.2g}. Each {unit} "
        f"multiplies that by {factor:.2g} on average, and after {slope.count} it is {far.norm:.2g}, at "
        f"{trace.name_of(far.leaf)}."
    ]


def weights_line(seen: Backward, slope: Slope) -> Location | None:
    """Where most of the layers got their first values."""
    states = [seen.leaves[layer.leaf] for layer in slope.layers]
    lines = Counter((state.written_at or state.facts.site).location for state in states)
    return lines.most_common(1)[0][0]


def saturating_node(trace: Trace, slope: Slope) -> int | None:
    """An activation on the way, if activations do more of the shrinking than weights."""
    first, last = (trace.tensors[layer.output].node or 0 for layer in (slope.layers[0], slope.layers[-1]))
    later, shrinking = downstream(trace, [slope.layers[0].output]), {}
    for node in range(first, last):
        if trace.nodes[node].op in operations.SATURATING and trace.outputs[node][0] in later:
            arriving = norm_or_zero(trace.tensors[trace.outputs[node][0]].grad)
            leaving = norm_or_zero(trace.edges[trace.inputs[node][0]].grad)
            if arriving and leaving:
                shrinking[node] = math.log(arriving / leaving)
    return max(shrinking, key=shrinking.__getitem__) if sum(shrinking.values()) > math.log(slope.total) / 2 else None
