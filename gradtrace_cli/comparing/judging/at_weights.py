"""Where runs part whose values and their gradients agree: in what is done to the gradients, or in the update."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtrace_cli.comparing.judging.checks import Check
from gradtrace_cli.comparing.judging.floors import MARGIN
from gradtrace_cli.comparing.judging.matching import Alignment, Graph
from gradtrace_cli.comparing.judging.partings import Parting, Spot, as_factor, weight_in
from gradtrace_cli.comparing.judging.results import distance, vector_of
from gradtrace_cli.comparing.records import Settings, Step, Weight
from gradtrace_cli.model.trace import NOWHERE, Site
from gradtrace_cli.report.text import plural


def outside_backward(alignment: Alignment, gradients: list[Check], worst: Check) -> Parting | None:
    """The gradients may be left over from before, changed afterwards, or not wanted at all."""
    a, b = alignment.a.step, alignment.b.step
    ours, theirs = weights_of(alignment, worst)
    if a.carried != b.carried and a.backward_sites and b.backward_sites:
        kept, cleared = ("A", "B") if a.carried else ("B", "A")
        said = (
            f"{kept} still has the gradients of the step before when backward begins, and {cleared} has cleared them."
        )
        return _at_weight(alignment, worst, a.backward_sites[0], b.backward_sites[0], said)
    if all(_agreed_after_backward(a, b, check) for check in gradients):
        if worst.a is None or worst.b is None:
            said = f"Both compute this gradient, and only {'B' if worst.a is None else 'A'} gives it to an optimizer."
            sites = [step.rewritten_at or (step.settings[0].made_at if step.settings else None) for step in (a, b)]
            return _at_weight(alignment, worst, sites[0], sites[1], said)
        said = "The gradients agree when backward ends, and are changed differently before the step."
        return _at_weight(alignment, worst, _last_touch(a), _last_touch(b), said)
    for side, weight, result in (("A", ours, worst.a), ("B", theirs, worst.b)):
        if result is None and weight.frozen_at is not None:
            return _at_weight(
                alignment, worst, ours.frozen_at or ours.site, theirs.frozen_at or theirs.site, f"{side} has frozen it."
            )
    return None


def _agreed_after_backward(a: Step, b: Step, check: Check) -> bool:
    ours, theirs = (step.after_backward.get(int(check.key.which)) for step in (a, b))
    if ours is None or theirs is None:
        return False
    gap = distance(vector_of(ours, 1 / a.scale), vector_of(theirs, 1 / b.scale))
    limit = min(MARGIN * check.floor, check.change / 2)
    return gap <= limit * math.sqrt(max(ours.squares / a.scale**2, theirs.squares / b.scale**2))


def _last_touch(step: Step) -> Site | None:
    return step.rewritten_at or (step.settings[0].stepped_at if step.settings else _last_backward(step))


def _last_backward(step: Step) -> Site | None:
    return step.backward_sites[-1] if step.backward_sites else None


def between_values_and_weights(alignment: Alignment, gradients: list[Check], worst: Check) -> Parting | None:
    """Every value has the right gradient, and yet a weight has not."""
    a, b = alignment.a, alignment.b
    for check in gradients:
        one, other = weights_of(alignment, check)
        if one.hook is not None or other.hook is not None:
            said = f"{'B' if other.hook else 'A'} has a hook on this weight."
            return _at_weight(
                alignment, check, one.hook or _last_backward(a.step), other.hook or _last_backward(b.step), said
            )
    ranks = len(a.run.ranks), len(b.run.ranks)
    if ranks != (1, 1):
        said = f"The activations get the right gradients, so look at how those of the {max(ranks)} ranks are combined."
        return _at_weight(alignment, worst, _last_touch_or_call(a.step), _last_touch_or_call(b.step), said)
    return None


def at_backward_call(alignment: Alignment, check: Check) -> Parting:
    return _at_weight(alignment, check, _last_backward(alignment.a.step), _last_backward(alignment.b.step))


def _last_touch_or_call(step: Step) -> Site | None:
    return step.rewritten_at or _last_backward(step)


def weights_of(alignment: Alignment, check: Check) -> tuple[Weight, Weight]:
    slot = check.key.which
    return weight_in(alignment.a.recording, slot, False), weight_in(alignment.b.recording, slot, True)


def _at_weight(alignment: Alignment, check: Check, in_a: Site | None, in_b: Site | None, *said: str) -> Parting:
    ours, theirs = weights_of(alignment, check)
    spots = Spot.of_weight(ours, in_a), Spot.of_weight(theirs, in_b)
    evidence = [*as_factor(check), *filter(None, said)]
    if check.a is None or check.b is None:
        evidence.insert(0, f"{'A' if check.a is None else 'B'} has none.")
    phase = "update" if check.key.what == "update" else "backward"
    return Parting(phase, alignment.number, *spots, check.change, check.floor, f"Its {check.key.what}", evidence)  # type: ignore[arg-type]


def without_update(alignment: Alignment) -> Parting:
    """One side has added up backward calls until its run was over."""
    a, b = alignment.a.step, alignment.b.step
    idle, other, step = ("B", "A", b) if a.is_update else ("A", "B", a)
    said = f"{other} updates its weights. {idle} makes {plural(len(step.backward_sites), 'backward call')} and no step."
    spots = (Spot(_last_touch(one) or NOWHERE) for one in (a, b))
    return Parting(
        "update", alignment.number, next(spots), next(spots), 1.0, alignment.trial.floors.epsilon, "", [said]
    )


def at_update(alignment: Alignment, check: Check) -> Parting:
    a, b = alignment.a, alignment.b
    weights = weights_of(alignment, check)
    ours, theirs = _settings_of(a, weights[0], alignment.number), _settings_of(b, weights[1], alignment.number)
    said = list(_other_settings(ours, theirs)) if ours and theirs else []
    # Settings that differ from the start were made so. Later, a scheduler has changed them.
    at_start = [_settings_of(graph, weight, 0) for graph, weight in zip((a, b), weights, strict=True)]
    is_as_made = bool(at_start[0] and at_start[1] and set(said) & set(_other_settings(at_start[0], at_start[1])))
    sites = []
    for graph, settings in ((a, ours), (b, theirs)):
        stepped_at = graph.step.written_at or (settings.stepped_at if settings else _last_touch(graph.step))
        sites.append(settings.made_at if settings and is_as_made else stepped_at)
    by_hand = [name for name, graph in (("A", a), ("B", b)) if graph.step.written_at is not None]
    said += (
        [f"{' and '.join(by_hand)} also change{'s' * (len(by_hand) == 1)} weights by hand."] if by_hand and ours else []
    )
    return _at_weight(alignment, check, sites[0], sites[1], "The gradients agree.", *said)


def _settings_of(graph: Graph, weight: Weight, number: int) -> Settings | None:
    index = next(at for at, other in enumerate(graph.recording.weights) if other is weight)
    return next((settings for settings in graph.recording.steps[number].settings if index in settings.weights), None)


def _other_settings(a: Settings, b: Settings) -> Iterator[str]:
    if a.optimizer != b.optimizer:
        yield f"The optimizer is {a.optimizer} in A and {b.optimizer} in B."
    for name, value in a.values.items():
        if b.values.get(name, value) != value:
            yield f"{name} is {value} in A and {b.values[name]} in B."


def at_buffer(alignment: Alignment, check: Check) -> Parting:
    spots = []
    for graph in (alignment.a, alignment.b):
        name = graph.recording.buffer_names[str(check.key.which)]
        module = name.rpartition(".")[0]
        site = next((value.site for value in graph.values if value.module == module), NOWHERE)
        spots.append(Spot(site, None, name, module))
    said = ["The gradients and the weights agree. This buffer is changed by the forward pass."]
    return Parting("update", alignment.number, spots[0], spots[1], check.change, check.floor, "It", said)
