"""What the findings about a gradient that vanishes or explodes share."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from gradtrace_cli.model.confirmations import DepthTrial
from gradtrace_cli.model.evidence import Backward, OptimizerFacts
from gradtrace_cli.model.suspects.slopes import Slope
from gradtrace_cli.model.trace import Finding, Location, Trace

_HELPS = 100  # how many times flatter a fix must make the slope


def describe_slope(trace: Trace, slope: Slope, grows: bool) -> list[str]:
    far, near = slope.layers[0], slope.layers[-1]
    factor = slope.factor if grows else 1 / slope.factor
    unit = "repetition" if far.leaf == slope.layers[1].leaf else "layer"
    return [
        f"The gradient has norm {near.norm:.2g} at the output of the layer with {trace.name_of(near.leaf)}, and "
        f"{far.norm:.2g} at that of {trace.name_of(far.leaf)}, {slope.count} {unit}s earlier. "
        f"Each {unit} multiplies it by {factor:.2g} on average."
    ]


def weights_line(seen: Backward, slope: Slope) -> Location | None:
    """Where most of the layers got their first values."""
    states = [seen.leaves[layer.leaf] for layer in slope.layers]
    lines = Counter((state.written_at or state.facts.site).location for state in states)
    return lines.most_common(1)[0][0]


def optimizer_line(seen: Backward, slope: Slope) -> Location | None:
    """Where the optimizer of the layers is built. With none, the script updates them after its backward call."""
    keys = {seen.leaves[layer.leaf].facts.key for layer in slope.layers}
    sites = (optimizer.site for optimizer in seen.all(OptimizerFacts) if not keys.isdisjoint(optimizer.keys))
    return next(sites, seen.trace.site).location


def after_trial(finding: Finding, trial: DepthTrial | None) -> Finding:
    """Advice that a replay has shown not to help is taken back."""
    if trial is None:
        return finding
    change = (
        f"ReLU in place of {trial.activation}"
        if trial.activation
        else "the weights rescaled as in Kaiming initialisation"
    )
    after, before = (total if trial.grows else 1 / total for total in (trial.total_after, trial.total_before))
    result = f"In a rerun with {change}, these layers multiply the gradient by {after:.2g} instead of {before:.2g}."
    if trial.total_after * _HELPS <= trial.total_before:
        return replace(finding, confirmed=result)
    fix = (
        "Look for a constant that each layer multiplies by. Otherwise add normalisation, "
        "or scaled residual connections."
    )
    evidence = f"A rerun with {change} did not help: these layers still multiplied the gradient by {after:.2g}."
    return replace(finding, fix=fix, evidence=[*finding.evidence, evidence])
