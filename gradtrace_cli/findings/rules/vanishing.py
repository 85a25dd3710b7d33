"""vanishing: the gradient shrinks by many orders across depth or time, so that part of the model cannot learn.

nn.Sequential(*[layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Sigmoid())])
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gradtrace_cli.findings.common import NO_WHOLE_BACKWARD, at_nodes, line_of_node, parameters_behind, related
from gradtrace_cli.findings.depth import after_trial, describe_slope, optimizer_line, weights_line
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.confirmations import DepthTrial
from gradtrace_cli.model.corridor import downstream, layer_outputs
from gradtrace_cli.model.evidence import Backward, LeafState, ModuleSites
from gradtrace_cli.model.suspects.slopes import (
    Layer,
    Slope,
    best_uses,
    falling_slope,
    layers_of,
    saturating_node,
    slope_to,
    why_no_slope_shows,
)
from gradtrace_cli.model.trace import Finding, Site

_HOPELESS = 1e7  # even Adam, which rescales each gradient, is down at its epsilon
_STARVED = 1e3  # times less than the last layer gets, from which a layer counts as affected
_WITHOUT_STEPS = 1e6
_LEFT_BEHIND = 1e-3  # a layer's update, relative to that of the layer that moves most
_FEWEST_STEPS_IN_TIME = 20
_WEIGHTS_TRIED = 8
_FORGETS = 2 / 3  # the part of a sequence that a plain recurrence must miss; with less, the recent past may do


@dataclass
class _Case:
    finding: Finding
    total: float
    far_key: int | None  # None for a fall across time


class Vanishing(Rule):
    """The rule for a gradient that shrinks by many orders across depth or time."""

    kind = "vanishing"
    needs = (LeafState, ModuleSites)
    helped_by = (DepthTrial,)

    def __init__(self) -> None:
        self._obstacle: str | None = NO_WHOLE_BACKWARD
        # All by the line that calls backward
        self._latest: dict[Site, _Case | None] = {}  # a start near zero soon cures itself
        self._first_norms: dict[Site, dict[int, float]] = {}  # of each layer, by the key of its weight
        self._trials: dict[Site, DepthTrial] = {}

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterable[Finding]:
        if seen.ran and seen.asked is None:
            layers, site = layers_of(seen), seen.trace.site
            self._obstacle = self._obstacle and why_no_slope_shows(seen, layers)
            if site not in self._first_norms:
                self._first_norms[site] = {_key_of(seen, layer): layer.norm for layer in best_uses(layers)}
            self._trials.update((site, trial) for trial in seen.all(DepthTrial) if not trial.grows)
            self._latest[site] = self._across_depth(seen, layers) or _across_time(seen, layers)
        return ()

    def _across_depth(self, seen: Backward, layers: list[Layer]) -> _Case | None:
        trace, slope = seen.trace, falling_slope(seen, layers)
        if slope is None:
            return None
        starved = [layer.output for layer in best_uses(layers) if layer.norm * _STARVED < slope.layers[-1].norm]
        message = (
            "The gradient vanishes with depth: "
            f"at the first layers it is {1 / slope.total:.1g} times its size at the last."
        )
        place = _starved_start(seen, slope, layers, _STARVED)[-1]
        message += f" It falls below {1 / _STARVED:g} times that size at {trace.name_of(place.leaf)}."
        finding = _finding(seen, slope, place, message, parameters_behind(trace, starved))
        far_key, near_key = _key_of(seen, slope.layers[0]), _key_of(seen, slope.layers[-1])
        first = self._first_norms[trace.site]
        first_total = first[near_key] / first[far_key] if far_key in first and near_key in first else slope.total
        if first_total**2 < slope.total:  # most of the orders have come since
            finding = _made_by_training(seen, finding, slope, first_total)
        else:
            finding = after_trial(finding, self._trials.get(trace.site))
        return _Case(finding, slope.total, far_key)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        for case in filter(None, self._latest.values()):
            if case.far_key is None:
                yield case.finding
                continue
            ratio = timeline.update_ratio(case.far_key)
            ratios = [timeline.update_ratio(key) or 0.0 for key in timeline.updates]
            best = max((found for found in ratios if found < math.inf), default=0.0)
            if ratio is None:
                is_fault, evidence = case.total > _WITHOUT_STEPS, []
            else:
                is_fault = case.total > _HOPELESS or ratio <= _LEFT_BEHIND * best
                evidence = [
                    f"Relative to its norm, a step changes the earliest of these weights by {ratio:.1g}, "
                    f"and the fastest-moving weight by {best:.1g}."
                ]
            severity = "warning" if is_fault else "note"
            yield replace(case.finding, severity=severity, evidence=[*case.finding.evidence, *evidence])

    def unchecked(self, timeline: Timeline) -> str | None:
        return self._obstacle

    def accounts_for(self, own: Finding, other: Finding) -> bool:
        """What has vanished goes on to underflow, or to leave the weights as they were."""
        return other.kind in ("zero", "lost_update") and bool(other.tensors) and set(other.tensors) <= set(own.tensors)


def _key_of(seen: Backward, layer: Layer) -> int:
    return seen.leaves[layer.leaf].facts.key


def _made_by_training(seen: Backward, finding: Finding, slope: Slope, first_total: float) -> Finding:
    """The model was sound as it was built, so neither its first weights nor its activations are to blame."""
    return replace(
        finding,
        location=optimizer_line(seen, slope),
        fix="This came about in training. Lower the learning rate, or the weight decay if there is one.",
        evidence=[*finding.evidence, f"At the first backward call, the same ratio was {1 / first_total:.1g}."],
        related=[],
    )


def _across_time(seen: Backward, layers: list[Layer]) -> _Case | None:
    """The weights still learn from the last steps, so it is a fault only if nearly all of the sequence is lost, and
    the cell has no gate that could learn to keep it."""
    # The weight that reads each step's input is used as often as the recurrent one, and its uses form no chain.
    counts = Counter(layer.leaf for layer in layers).most_common(_WEIGHTS_TRIED)
    cases = (_along_uses(seen, layers, leaf) for leaf, count in counts if count >= _FEWEST_STEPS_IN_TIME)
    return next(filter(None, cases), None)


def _along_uses(seen: Backward, layers: list[Layer], leaf: int) -> _Case | None:
    trace = seen.trace
    uses = [layer for layer in layers if layer.leaf == leaf]
    if max(use.norm for use in uses) < _HOPELESS**2 * uses[0].norm:
        return None
    slope = slope_to(trace, uses[0], uses, grows=False)
    if slope is None or slope.total < _HOPELESS**2:
        return None
    length = len(layer_outputs(trace, leaf))
    place = _starved_start(seen, slope, uses, _HOPELESS)[-1]
    reached = len(uses) - 1 - uses.index(place)
    first, last = (trace.tensors[use.output].node or 0 for use in (uses[0], uses[-1]))
    is_gated = any(trace.nodes[node].op == "mul" and len(trace.inputs[node]) == 2 for node in range(first, last))
    reach = f"only the last {reached} of {length} time steps get more than {1 / _HOPELESS:g} of it"
    finding = _finding(seen, slope, place, f"The gradient vanishes across time: {reach}.", [trace.name_of(leaf)])
    finding.fix = (
        "Use an LSTM or GRU, initialise the recurrent weight with nn.init.orthogonal_, or shorten the sequence."
    )
    finding.severity = "note" if is_gated or reached > (1 - _FORGETS) * length else "warning"
    return _Case(finding, slope.total, None)


def _starved_start(seen: Backward, slope: Slope, layers: list[Layer], factor: float) -> list[Layer]:
    """From the far end on, the layers whose gradient is `factor` times smaller than that at the near end."""
    far, near = slope.layers[0], slope.layers[-1]
    later = downstream(seen.trace, [far.output])
    after = (layer for layer in layers if layer.output in later and layer != far)
    return [far, *itertools.takewhile(lambda layer: layer.norm * factor < near.norm, after)]


def _finding(seen: Backward, slope: Slope, place: Layer, message: str, names: list[str]) -> Finding:
    trace, weights = seen.trace, weights_line(seen, slope)
    activation = saturating_node(trace, slope)
    location = weights
    fix = "Initialise the weights larger (nn.init.kaiming_normal_), or add normalisation or residual connections."
    if activation is not None:
        location = line_of_node(seen, activation)
        fix = (
            f"Use ReLU or GELU in place of {trace.nodes[activation].op}, or add normalisation or residual connections."
        )
    lines = related(("the weights are initialised here", weights), besides=location)
    evidence = describe_slope(trace, slope, False)
    finding = Finding(Vanishing.kind, "warning", message, location, names, fix, evidence, lines)
    return at_nodes(finding, trace, [trace.tensors[place.output].node])
