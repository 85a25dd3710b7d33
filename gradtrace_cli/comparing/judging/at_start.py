"""Where runs part whose weights differ from the start, or of which one has weights that the other lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradtrace_cli.comparing.judging.checks import Trial
from gradtrace_cli.comparing.judging.forward import forward_parting, frontiers
from gradtrace_cli.comparing.judging.matching import Alignment, Graph
from gradtrace_cli.comparing.judging.partings import Parting, Spot
from gradtrace_cli.comparing.judging.results import epsilon_of
from gradtrace_cli.comparing.records import Link, Recording, Weight
from gradtrace_cli.report.text import shape_text


def parting_at_start(trial: Trial, links: Sequence[Link]) -> Parting:
    """For sides whose initial weights differ. Only the data comes before that."""
    alignment = Alignment(trial, 0, 0)
    astray = frontiers(alignment)
    earlier = None if astray is None else forward_parting(alignment, *astray)
    if earlier is not None and earlier.phase == "data":
        return earlier
    link = min(links, key=lambda link: (trial.b.first.weights[link.b[0].index].use or 0, link.b[0].index))
    a, b = trial.a.first.weights[link.a[0].index], trial.b.first.weights[link.b[0].index]
    lone = [weight for weight in lone_weights(trial.a.first, trial.b.ranks)[1] if weight.use is not None]
    if earlier is not None and any((weight.use or 0) < (b.use or 0) for weight in lone):
        return at_lone_weight(alignment, earlier)
    evidence = [link.reason or "A and B initialise it with different values."]
    if len(links) > 1:
        evidence.append(f"{len(links):,} weights differ in all.")
    spots = _where_it_began(alignment.a, link.a[0].index), _where_it_began(alignment.b, link.b[0].index)
    return Parting("weights", b.step, *spots, link.change, epsilon_of(a.dtype, b.dtype), "Its initial value", evidence)


def _where_it_began(graph: Graph, index: int) -> Spot:
    """Native code may have loaded a weight. Then its first use is all that is known."""
    weight = graph.recording.weights[index]
    uses = (value.site for value in graph.values if index in value.weights)
    return Spot.of_weight(weight, weight.site if weight.site.location else next(uses, None))


def lone_weights(a: Recording, followers: Sequence[Recording]) -> tuple[list[Weight], list[Weight]]:
    """Those of each side that the other has nothing for."""
    paired = {part.index for b in followers for link in b.links for part in link.a}
    own = {part.index for link in followers[0].links for part in link.b}
    steps = min(len(a.steps), len(followers[0].steps))
    ours, theirs = (
        [
            weight
            for at, weight in enumerate(side.weights)
            if at not in taken and weight.step < steps and not weight.is_stray
        ]
        for side, taken in ((a, paired), (followers[0], own))
    )
    return ours, theirs


def at_lone_weight(alignment: Alignment, parting: Parting) -> Parting:
    """With as many numbers left over on both sides, they may be the same weights in another arrangement."""
    ours, theirs = lone_weights(alignment.a.recording, alignment.b.run.ranks)
    counts = [sum(math.prod(weight.shape) for weight in weights) for weights in (ours, theirs)]
    parting.phase, parting.doubt = "weights", "pairing" if counts[0] == counts[1] else None
    parting.evidence = []
    for side, weights, spot in (("A", ours, parting.a), ("B", theirs, parting.b)):
        if weights:
            first = min(weights, key=lambda weight: math.inf if weight.use is None else weight.use)
            spot.site, spot.name, spot.op = first.site if first.site.location else spot.site, first.name, None
            more = f", and {len(weights) - 1:,} more" if len(weights) > 1 else ""
            parting.evidence.append(f"Only {side} has {first.name} ({shape_text(first.shape)}){more}.")
    return parting
