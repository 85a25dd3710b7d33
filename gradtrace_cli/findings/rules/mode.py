"""mode: training and evaluation are mixed up, or the model that is evaluated is a copy that training never updates.

model.eval()
validate(model)    # and no model.train() afterwards
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gradtrace_cli.findings.common import library_line, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import CALLS_TO_BE_SURE, Timeline
from gradtrace_cli.model.modes import CopyUpdated, EvalSpell, Evaluation, Resampled, TrainingEffect
from gradtrace_cli.model.trace import Finding


class MixedModes(Rule):
    """The rule for a model that trains as if it were evaluated, or is evaluated as if it trained or had not."""

    kind = "mode"
    late_fault = "the wrong train or eval mode"
    needs = (EvalSpell, Evaluation, CopyUpdated, Resampled)

    def __init__(self) -> None:
        self._spells: dict[int, list[EvalSpell]] = defaultdict(list)  # by model, as is the next
        self._evaluations: dict[int, list[Evaluation]] = defaultdict(list)
        self._updated: set[int] = set()
        self._resampled: set[int] = set()

    def at_event(self, event: object, timeline: Timeline) -> None:
        if isinstance(event, EvalSpell):
            self._spells[event.model].append(event)
        elif isinstance(event, Evaluation):
            self._evaluations[event.model].append(event)
        elif isinstance(event, CopyUpdated):
            self._updated.add(event.model)
        elif isinstance(event, Resampled):
            self._resampled.add(event.model)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        for spells in self._spells.values():
            yield from _trained_in_eval_mode(spells, timeline)
        for model, evaluations in self._evaluations.items():
            if model not in self._updated:
                yield from _never_updated(evaluations, timeline)
            for evaluation in evaluations:
                yield from _unsteady(evaluation, model in self._resampled, timeline)

    def unchecked(self, timeline: Timeline) -> str | None:
        evaluations = (evaluation for found in self._evaluations.values() for evaluation in found)
        return "no evaluation was seen" if all(evaluation.feeds_training for evaluation in evaluations) else None


def _names(keys: list[int], timeline: Timeline) -> list[str]:
    return [name for key in keys if key in timeline.leaves and (name := timeline.leaves[key].name)]


def _trained_in_eval_mode(spells: list[EvalSpell], timeline: Timeline) -> Iterator[Finding]:
    """A script that has once chosen eval mode for its training, with no evaluation in between, means it."""
    first, steps = spells[0], sum(spell.steps for spell in spells)
    if any(spell.is_setting or spell.evaluated_at is None for spell in spells) or steps < CALLS_TO_BE_SURE:
        return
    if not (first.layers or first.lost):  # the mode makes no difference to this model
        return
    assert first.evaluated_at is not None and first.trained_at is not None
    evidence = [f"{steps:,} optimizer steps trained it in eval mode, from step {first.after_step + 1:,} on."]
    if first.layers:
        evidence.append(f"These of its layers behave differently in eval mode: {', '.join(first.layers)}.")
    deeds, location = " and ".join(first.lost), first.began_at.location
    yield Finding(
        MixedModes.kind,
        "warning" if first.was_meant_to_train or first.repeats else "note",
        f"This puts {first.kind} in eval mode for an evaluation, and training then goes on in that mode.",
        location,
        _names(first.keys, timeline),
        "Call .train() on it after each evaluation.",
        evidence,
        related(
            ("evaluated here", first.evaluated_at.location),
            ("trained here", first.trained_at.location),
            besides=location,
        ),
        confirmed=f"A training pass {deeds} in train mode, and one in eval mode did not." if deeds else None,
    )


def _unsteady(evaluation: Evaluation, is_resampled: bool, timeline: Timeline) -> Iterator[Finding]:
    if evaluation.feeds_training:
        return
    effects = [] if is_resampled else evaluation.effects
    if evaluation.is_adapted:  # it goes by each task's own statistics, and those that it keeps are thrown away with it
        effects = [effect for effect in effects if effect.is_random]
    names = _names(evaluation.keys, timeline)
    if evaluation.is_training:
        if effects and evaluation.scored_at is not None:
            yield _in_train_mode(evaluation, effects, names)
        return
    for effect in effects:
        if not (effect.layer_is_training and effect.layer_is_part):  # or the script has switched it back on
            yield _deaf_to_mode(evaluation, effect, names)


def _in_train_mode(evaluation: Evaluation, effects: list[TrainingEffect], names: list[str]) -> Finding:
    assert evaluation.scored_at is not None
    location = evaluation.site.location
    deeds = dict.fromkeys("is random" if effect.is_random else "moves its running statistics" for effect in effects)
    return Finding(
        MixedModes.kind,
        "warning",
        f"This evaluates {evaluation.kind} in train mode, so the evaluation {' and '.join(deeds)}.",
        location,
        names,
        "Call .eval() on it before the evaluation, and .train() afterwards.",
        [
            "This forward pass is an evaluation: it runs without grad, its result is compared with targets, "
            "and no training loss uses it."
        ],
        related(
            ("compared with targets here", evaluation.scored_at.location),
            (effects[0].op, effects[0].site.location),
            besides=location,
        ),
        confirmed=" ".join(dict.fromkeys(filter(None, map(_measured, effects)))) or None,
    )


def _deaf_to_mode(evaluation: Evaluation, effect: TrainingEffect, names: list[str]) -> Finding:
    deed = "drops units at random" if effect.is_random else "moves the running statistics"
    if effect.layer_is_training:
        evidence = "Its layer is not among the model's modules(), so eval() does not reach it."
        fix = "Make the layer in __init__, and keep it as an attribute or in an nn.ModuleList."
    else:
        evidence = "The module that calls it is in eval mode."
        is_attention = effect.op == "scaled_dot_product_attention"
        fix = f"Pass {'`dropout_p=p if self.training else 0.0`' if is_attention else '`training=self.training`'}."
    location, library = effect.site.location, library_line(effect.site)
    return Finding(
        MixedModes.kind,
        "note" if library[1] else "warning",  # some speech models are built to keep theirs on
        f"{effect.op} {deed} here, although {evaluation.kind} is being evaluated in eval mode.",
        location,
        names,
        fix,
        [evidence],
        related(library, ("the evaluation", evaluation.site.location), besides=location),
        confirmed=_measured(effect),
    )


def _measured(effect: TrainingEffect) -> str | None:
    if effect.amount is None:
        return None
    if effect.is_random:
        return f"{effect.op} was run again on the same input, and its result differed by up to {effect.amount:.3g}."
    return f"One pass moved a running statistic of {effect.op} by {effect.amount:.3g}."


def _never_updated(evaluations: list[Evaluation], timeline: Timeline) -> Iterator[Finding]:
    """A reference that the loss uses is meant to stay, and so is a baseline that is scored once beside the model."""
    stale = [evaluation for evaluation in evaluations if evaluation.stale is not None]
    if not stale or stale[-1] is not evaluations[-1]:
        return
    last, copy = stale[-1], stale[-1].stale
    assert copy is not None
    if not copy.is_average and any(evaluation.feeds_training for evaluation in evaluations):
        return
    lines_scored = [evaluation.site for evaluation in stale if evaluation.scored_at is not None]
    is_followed = len(lines_scored) > len(set(lines_scored))  # scored again, as if it might have changed
    if not (copy.is_average or last.is_last_word or lines_scored):
        return
    location = copy.made_at or last.site.location
    optimizer = timeline.optimizers.get(copy.optimizer)
    yield Finding(
        MixedModes.kind,
        "warning" if copy.is_average or last.is_last_word or is_followed else "note",
        f"This copy of the model is evaluated, and was never updated in {timeline.all_steps:,} optimizer steps.",
        location,
        _names(last.keys, timeline),
        "Call its update_parameters(model) after each optimizer step."
        if copy.is_average
        else "Update it in place from the model that is trained, or evaluate that model.",
        [f"It is in no optimizer, and the trained model had made {copy.steps:,} steps when it was evaluated."],
        related(
            ("evaluated here", last.site.frames[-1] if last.site.frames else None),
            ("the optimizer of the trained model", optimizer.site.location if optimizer else None),
            besides=location,
        ),
        confirmed=f"In {copy.count:,} of its parameters, "
        "the sampled elements still have the values that the trained model began with.",
    )
