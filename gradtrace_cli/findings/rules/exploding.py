"""exploding: the gradient grows by many orders across depth or time.

nn.init.normal_(layer.weight, std=1.0)    # in each of ten layers of width 256
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from gradtrace_cli.findings.common import at_nodes
from gradtrace_cli.findings.depth import describe_slope, layers_of, slope_to, weights_line
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward, LeafState
from gradtrace_cli.model.trace import Finding, Site, norm_or_zero

_TOO_MUCH = 1e4


class Exploding(Rule):
    """The rule for a gradient that grows by many orders across depth or time."""

    kind = "exploding"
    needs = (LeafState,)

    def __init__(self) -> None:
        self._from_the_start: dict[Site, Finding | None] = {}  # by backward call
        self._latest: dict[Site, Finding | None] = {}

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterable[Finding]:
        if seen.ran and seen.asked is None:
            site = seen.trace.site
            self._latest[site] = _finding(seen, timeline, at_start=site not in self._from_the_start)
            self._from_the_start.setdefault(site, self._latest[site])
        return ()

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        for site, first in self._from_the_start.items():
            # A run that diverges explodes on its way to NaN, and then the NaN is the better finding.
            found = first or (None if timeline.cut_short else self._latest[site])
            if found is not None:
                yield found

    def accounts_for(self, own: Finding, other: Finding) -> bool:
        """Steps of that size overflow, or kill every unit."""
        return other.kind in ("nonfinite", "zero", "vanishing") and own.severity == "error"


def _finding(seen: Backward, timeline: Timeline, at_start: bool) -> Finding | None:
    trace, layers = seen.trace, layers_of(seen)
    if not layers:
        return None
    strongest = max(layers, key=lambda layer: layer.norm)
    if strongest.norm < _TOO_MUCH * min(layer.norm for layer in layers):
        return None
    # A side branch can have a small gradient for reasons of its own. It counts only if all that follow it do too.
    ceiling, main = 0.0, []
    for layer in reversed(layers):
        if layer.norm >= ceiling:
            ceiling = layer.norm
            main.append(layer)
    slope = slope_to(trace, strongest, main[::-1], grows=True)
    whole = math.hypot(*(norm_or_zero(trace.tensors[leaf].grad) for leaf in trace.leaves))
    if slope is None or slope.total < _TOO_MUCH or whole < _TOO_MUCH / 10:
        return None
    location = weights_line(seen, slope)
    fix = "Start these weights smaller, scale each residual branch down, or add normalisation. Clipping only hides it."
    if not at_start and timeline.optimizers:
        location = next(iter(timeline.optimizers.values())).site.location
        fix = (
            "It was not so at the first step, so the weights have grown: lower the learning rate, or clip the gradient."
        )
    finding = Finding(
        Exploding.kind,
        "error" if at_start else "warning",
        f"The gradient explodes on its way back: it grows {slope.total:.1g} times.",
        location,
        list(dict.fromkeys(trace.name_of(layer.leaf) for layer in slope.layers)),
        fix,
        [*describe_slope(trace, slope, True), f"All parameters together have a gradient of norm {whole:.2g}."],
    )
    return at_nodes(finding, trace, (trace.tensors[layer.output].node for layer in slope.layers))
