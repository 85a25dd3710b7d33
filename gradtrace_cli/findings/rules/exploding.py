"""exploding: the gradient grows by many orders across depth or time.

nn.init.normal_(layer.weight, std=1.0)    # in each of ten layers of width 256
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradtrace_cli.findings.common import NO_WHOLE_BACKWARD, at_nodes
from gradtrace_cli.findings.depth import after_trial, describe_slope, optimizer_line, weights_line
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.confirmations import DepthTrial
from gradtrace_cli.model.evidence import Backward, LeafState
from gradtrace_cli.model.suspects.slopes import (
    Layer,
    layers_of,
    rising_slope,
    whole_norm,
    why_no_slope_shows,
)
from gradtrace_cli.model.trace import Finding, Site


class Exploding(Rule):
    """The rule for a gradient that grows by many orders across depth or time."""

    kind = "exploding"
    needs = (LeafState,)
    helped_by = (DepthTrial,)

    def __init__(self) -> None:
        self._obstacle: str | None = NO_WHOLE_BACKWARD
        self._from_the_start: dict[Site, Finding | None] = {}  # by backward call
        self._latest: dict[Site, Finding | None] = {}

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterable[Finding]:
        if seen.ran and seen.asked is None:
            layers, site = layers_of(seen), seen.trace.site
            self._obstacle = self._obstacle and why_no_slope_shows(seen, layers)
            self._latest[site] = _finding(seen, layers, at_start=site not in self._from_the_start)
            self._from_the_start.setdefault(site, self._latest[site])
        return ()

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        for site, first in self._from_the_start.items():
            # A run that diverges explodes on its way to NaN, and then the NaN is the better finding.
            found = first or (None if timeline.cut_short else self._latest[site])
            if found is not None:
                yield found

    def unchecked(self, timeline: Timeline) -> str | None:
        return self._obstacle

    def accounts_for(self, own: Finding, other: Finding) -> bool:
        """Steps of that size overflow, or kill every unit."""
        return other.kind in ("nonfinite", "zero", "vanishing") and own.severity == "error"


def _finding(seen: Backward, layers: list[Layer], at_start: bool) -> Finding | None:
    trace, slope = seen.trace, rising_slope(seen, layers)
    if slope is None:
        return None
    location = weights_line(seen, slope)
    fix = (
        "Initialise these weights smaller, scale each residual branch down, or add normalisation. "
        "Clipping only hides it."
    )
    if not at_start:
        location = optimizer_line(seen, slope)
        fix = "This came about in training. Lower the learning rate, or clip the gradient."
    finding = Finding(
        Exploding.kind,
        "error" if at_start else "warning",
        f"The gradient explodes: it grows by a factor of {slope.total:.1g} on its way back through these layers.",
        location,
        list(dict.fromkeys(trace.name_of(layer.leaf) for layer in slope.layers)),
        fix,
        [
            *describe_slope(trace, slope, True),
            f"All parameters together have a gradient of norm {whole_norm(trace):.2g}.",
        ],
    )
    if at_start:
        finding = after_trial(finding, next((trial for trial in seen.all(DepthTrial) if trial.grows), None))
    return at_nodes(finding, trace, (trace.tensors[layer.output].node for layer in slope.layers))
