"""Says where two runs first part, in the order of causes: data, weights, forward, backward, update."""

from __future__ import annotations

import math

from gradtrace_cli.comparing.judging.at_start import at_lone_weight
from gradtrace_cli.comparing.judging.at_weights import (
    at_backward_call,
    at_buffer,
    at_update,
    between_values_and_weights,
    outside_backward,
    weights_of,
    without_update,
)
from gradtrace_cli.comparing.judging.backward import Blame, Gradients
from gradtrace_cli.comparing.judging.checks import Check, Trial
from gradtrace_cli.comparing.judging.forward import forward_parting, frontiers
from gradtrace_cli.comparing.judging.matching import Alignment, Graph
from gradtrace_cli.comparing.judging.partings import Parting, Spot, as_factor
from gradtrace_cli.comparing.records import Value
from gradtrace_cli.report.text import number

# A fault shows at least as plainly where it begins as in the weights. Less than this share of that is no lead.
_LEAST_SHARE = 0.1
_CAUSES = {
    "hook": "{side} has a hook on it that changes the gradient.",
    "custom": "In {side} it comes from the backward of the custom Function {op}.",
    "cut": "In {side} no gradient flows back through {op}, whose result does not require grad.",
    "compiled": "In {side} it comes from compiled code.",
}


def parting_of(trial: Trial) -> Parting:
    """For a trial in which some check differs."""
    checks = trial.differing
    first = checks[0]
    checks = [check for check in checks if check.rank == first.rank]
    alignment = Alignment(trial, first.key.step, first.rank)
    gradients = [check for check in checks if check.key.what == "gradient"]
    worst = max(gradients or checks, key=lambda check: (check.key.what == first.key.what, check.floors))
    if alignment.a.step.is_update != alignment.b.step.is_update and not alignment.has_same_batches:
        return without_update(alignment)
    if first.key.what == "update":
        return at_update(alignment, worst)
    if first.key.what == "buffer":
        return at_buffer(alignment, first)
    parting = _in_passes(alignment, gradients, worst)
    if math.isnan(parting.change):
        parting.change, parting.floor, parting.measured = worst.change, worst.floor, _subject(alignment, worst)
    if parting.doubt == "pairing":
        return at_lone_weight(alignment, parting)
    return parting


def _in_passes(alignment: Alignment, gradients: list[Check], worst: Check) -> Parting:
    astray = frontiers(alignment)
    least = _LEAST_SHARE * min(max((check.change for check in gradients), default=0.0), 1.0)
    of_a, of_b = (Gradients(alignment, graph, least) for graph in (alignment.a, alignment.b))
    if astray is not None and not (gradients and _is_harmless(alignment, of_b, astray[1])):
        return forward_parting(alignment, *astray)
    if not gradients:
        a, b = (Spot.of_value(graph.values[graph.step.roots[-1]]) for graph in (alignment.a, alignment.b))
        return Parting("forward", alignment.number, a, b, math.nan, math.nan, "")
    outside = outside_backward(alignment, gradients, worst)
    if outside is not None:
        outside.is_outside_passes = True
        return outside
    slots = {check.key.which for check in gradients}
    links = [link for link in alignment.b.recording.links if any(part.index in slots for part in link.a)]
    ours = of_a.blame({part.index for link in links for part in link.a})
    theirs = of_b.blame({part.index for link in links for part in link.b})
    blames = [blame for blame in (ours, theirs) if blame is not None and blame.witness is not None]
    if astray is not None and blames and not any(blame.is_sure for blame in blames):
        return forward_parting(alignment, *astray)  # that loss sent back the right numbers, but to the wrong places
    return _in_backward(alignment, ours, theirs, gradients, worst)


def _is_harmless(alignment: Alignment, gradients: Gradients, index: int) -> bool:
    """Micro-batches and ranks have losses of their own, which are right if they send back the right gradient."""
    values = alignment.b.values
    inputs = [at for at in values[index].inputs if values[at].is_learned]
    outputs = [at for at, value in enumerate(values) if value.is_output and value.print and value.print.shape]
    if alignment.has_same_batches or not all(map(alignment.b.is_matched, outputs)):
        return False
    return bool(inputs) and all(map(gradients.agrees, inputs))


def _in_backward(
    alignment: Alignment, ours: Blame | None, theirs: Blame | None, gradients: list[Check], worst: Check
) -> Parting:
    if ours is None or theirs is None:
        return between_values_and_weights(alignment, gradients, worst) or at_backward_call(alignment, worst)
    has_witness = ours.witness is not None or theirs.witness is not None
    if not has_witness and (at_weights := between_values_and_weights(alignment, gradients, worst)) is not None:
        return at_weights
    if not (ours.is_sure or theirs.is_sure) and (ours.is_forward or theirs.is_forward):
        return forward_parting(alignment, ours.index, theirs.index)
    parting = _between(alignment, ours, theirs)
    if theirs.gap is None or theirs.witness is None:
        parting.evidence = [*as_factor(worst), *parting.evidence]
        return parting
    parting.change, parting.floor, factor, _ = theirs.gap
    parting.measured = f"The gradient of {_called(alignment.b.values[theirs.witness])}"
    if factor and abs(factor - 1) > max(0.9 * parting.change, 1e-3):
        parting.evidence.insert(0, f"B's is {number(factor)} times as large as A's.")
    return parting


def _between(alignment: Alignment, ours: Blame, theirs: Blame) -> Parting:
    """The side that has a likely cause says where it is, and the other is shown at the same place."""
    a, b = alignment.a, alignment.b
    if ours.is_sure and not theirs.is_sure:
        spots, cause = (_spot_of(a, ours), _same_place(a, ours, b, theirs)), _cause_in("A", a, ours)
    else:
        spots, cause = (_same_place(b, theirs, a, ours), _spot_of(b, theirs)), _cause_in("B", b, theirs)
    return Parting("backward", alignment.number, *spots, math.nan, math.nan, "", cause)


def _same_place(graph: Graph, blame: Blame, other: Graph, its_own: Blame) -> Spot:
    twin = _twin_of(graph, blame.index)
    return _spot_of(other, its_own) if twin is None or its_own.is_hook else Spot.of_value(other.values[twin])


def _cause_in(side: str, graph: Graph, blame: Blame) -> list[str]:
    value = graph.values[blame.index]
    cause = _CAUSES.get("hook" if blame.is_hook else value.kind)
    return [] if cause is None else [cause.format(side=side, op=value.op)]


def _twin_of(graph: Graph, index: int) -> int | None:
    """The other side's value at a place. After a cut, that is the next value that both sides have."""
    is_cut = graph.values[index].kind == "cut"
    for at in graph.users[index] if is_cut else [index]:
        twins = [twin for match in graph.matches[at] for twin in match.other.indices]
        if twins:
            return min(twins)
    return None


def _spot_of(graph: Graph, blame: Blame) -> Spot:
    value = graph.values[blame.index]
    return Spot.of_value(value, value.hook if blame.is_hook else None)


def _called(value: Value) -> str:
    return value.name or (f"{value.module}'s {value.op}" if value.module else value.op)


def _subject(alignment: Alignment, check: Check) -> str:
    if check.key.what in ("loss", "output"):
        return f"The {check.key.what}"
    return f"The {check.key.what} of {weights_of(alignment, check)[1].name}"
