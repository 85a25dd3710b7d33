"""lost_update: a gradient arrives, and the weight does not move.

model = model.to(torch.bfloat16)    # 1.0 + 0.0005 is 1.0
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from gradtrace_cli.findings.common import about, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.standstills import Motion, Standstills
from gradtrace_cli.findings.timeline import Timeline, no_step_seen
from gradtrace_cli.model.course import MeasuredStep
from gradtrace_cli.model.evidence import LeafState, OptimizerFacts
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.model.updates import UpdateOutcome, WeightUpdate

_PRECISIONS = {"bfloat16": 2.0**-8, "float16": 2.0**-11}  # the least relative change that is not rounded away
_FEW_MOVE = 0.1
_STEPS_TO_BE_SURE = 2
_RATE_GONE = 1e-3  # of the highest rate; a schedule's own floor is seldom lower
_NOISE = 1e-4  # of the largest gradient; less may be only rounding, as for a bias before a normalisation


class LostUpdate(Rule):
    """The rule for a weight that gets a gradient and does not move."""

    kind = "lost_update"
    late_fault = "weights that stop changing"
    needs = (WeightUpdate, UpdateOutcome, LeafState)
    helped_by = (MeasuredStep,)

    def __init__(self) -> None:
        self._standstills = Standstills()

    def at_event(self, event: object, timeline: Timeline) -> None:
        if isinstance(event, MeasuredStep):
            self._standstills.add(event)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        from_the_start = list(self._never_moving(timeline))
        yield from from_the_start
        if all(finding.severity == "note" for finding in from_the_start):
            for optimizer in timeline.optimizers.values():
                yield from self._stopping(timeline, optimizer)

    def _stopping(self, timeline: Timeline, optimizer: OptimizerFacts) -> Iterator[Finding]:
        if optimizer.key not in self._standstills.motions:
            return
        stopped = self._standstills.stopped(optimizer.key)
        is_whole = bool(stopped) and len(stopped) == len(self._standstills.motions[optimizer.key])
        unexplained = {key: motion for key, motion in stopped.items() if not motion.is_rounding}
        # A gain or a bias alone may rest at a bound that the optimizer keeps it to.
        if unexplained and (is_whole or any(m.moved.step.is_matrix[m.moved.at] for m in unexplained.values())):
            yield _stopped_for_no_reason(timeline, unexplained)
        elif is_whole:
            others = [found for key, found in self._standstills.motions.items() if key != optimizer.key]
            others_move = any(not motion.still_steps for found in others for motion in found.values())
            highest = self._standstills.highest_rates[optimizer.key]
            yield from _rate_ran_out(timeline, optimizer, stopped, highest, others_move)

    def _never_moving(self, timeline: Timeline) -> Iterator[Finding]:
        for optimizer in timeline.optimizers.values():
            ever_moved = self._standstills.motions.get(optimizer.key, {})
            keys = [key for key in optimizer.keys if len(timeline.updates.get(key, ())) >= _STEPS_TO_BE_SURE]
            largest = max((timeline.updates[key][-1].grad_rms for key in keys), default=0.0)
            keys = [key for key in keys if timeline.updates[key][-1].grad_rms > _NOISE * largest]
            moving = {key for key in keys if any(update.moved for update in timeline.updates[key])}
            waited = {key for key in keys if key not in moving and key in ever_moved}  # as through a warm-up
            in_still_group = {key for group in optimizer.groups if moving.isdisjoint(group.keys) for key in group.keys}
            for key in (key for key in keys if key not in waited or timeline.updates[key][-1].dtype in _PRECISIONS):
                found = (
                    _overwritten(timeline.outcomes.get(key, ()))
                    or _zero_rate(timeline.updates[key], optimizer, others_move=bool(moving))
                    or _rounded_away(timeline, key)
                    or (_too_small(timeline.updates[key], optimizer) if key in in_still_group else None)
                )
                if found is not None:
                    yield about(found, timeline.name_of(key))

    def unchecked(self, timeline: Timeline) -> str | None:
        if max(timeline.stepped.values(), default=0) < _STEPS_TO_BE_SURE:
            return no_step_seen(timeline) or "only one optimizer step was seen"
        return None if timeline.updates else "the parameters are sharded, or their gradients are sparse or zero"


def _overwritten(outcomes: Collection[UpdateOutcome]) -> Finding | None:
    sites = [outcome.overwritten_at for outcome in outcomes if outcome.overwritten_at]
    if len(sites) < _STEPS_TO_BE_SURE or len(sites) < len(outcomes):
        return None
    message = "This overwrites the weights after each step, so every update is lost."
    fix = "Do this once before training, or check the direction of the copy."
    evidence = [f"{len(sites)} of {len(outcomes)} steps were undone before the next backward call."]
    return Finding(LostUpdate.kind, "error", message, sites[-1].location, [], fix, evidence)


def _zero_rate(updates: Sequence[WeightUpdate], optimizer: OptimizerFacts, others_move: bool) -> Finding | None:
    if any(update.rate != 0 or update.moved for update in updates):
        return None
    scheduled_at = updates[-1].scheduled_at
    fix = "Give the optimizer a learning rate above 0, and check whatever sets group['lr'] afterwards."
    if scheduled_at is not None:
        fix = "Call the scheduler's step() after each optimizer step, and check that its factor rises above 0."
    location = (scheduled_at or optimizer.site).location
    return Finding(
        LostUpdate.kind,
        "note" if others_move else "error",  # a rate of 0 is one way to freeze a part
        "The learning rate stays 0, so the weights do not move.",
        location,
        [],
        fix,
        [f"It was 0 in all {len(updates)} steps, while the gradient's RMS was {updates[-1].grad_rms:.3g}."],
        related(("the optimizer", optimizer.site.location), besides=location),
    )


def _is_warming_up(updates: Sequence[WeightUpdate]) -> bool:
    return (updates[-1].rate or 0) > (updates[-2].rate or 0)


def _rounded_away(timeline: Timeline, key: int) -> Finding | None:
    updates, last = timeline.updates[key], timeline.updates[key][-1]
    moved = max(update.moved for update in updates)
    if last.dtype not in _PRECISIONS or moved >= _FEW_MOVE or key not in timeline.leaves:
        return None
    # Another optimizer may round at random, or carry the remainder over.
    may_cure_itself = _is_warming_up(updates) or not last.is_stock
    how_many = f"At most {moved:.1%} of the elements" if moved else "No element"
    least = _PRECISIONS[last.dtype] * last.weight_rms
    return Finding(
        LostUpdate.kind,
        "note" if may_cure_itself else "error",
        f"These weights are {last.dtype}, and their updates are too small for it, so they are rounded away.",
        (last.typed_at or timeline.leaves[key].facts.site).location,
        [],
        "Keep the weights in float32, and use torch.autocast for the arithmetic.",
        [
            f"{how_many} of {timeline.name_of(key)} changed in any of {len(updates)} steps. Weights of size "
            f"{last.weight_rms:.2g} need an update of about {least:.1g}, and the learning rate is {last.rate or 0:.2g}."
        ],
    )


def _too_small(updates: Sequence[WeightUpdate], optimizer: OptimizerFacts) -> Finding:
    last = updates[-1]
    return Finding(
        LostUpdate.kind,
        "note" if _is_warming_up(updates) else "error",
        "This optimizer's steps leave the weights as they were.",
        optimizer.site.location,
        [],
        "Raise the learning rate." if last.is_stock else "Update each parameter in place, or raise the learning rate.",
        [
            f"No weight changed in {len(updates)} steps. The learning rate is {last.rate or 0:.2g}, "
            f"and the gradient's RMS is {last.grad_rms:.2g}."
        ],
    )


def _stopped_for_no_reason(timeline: Timeline, stopped: dict[int, Motion]) -> Finding:
    key, motion = max(stopped.items(), key=lambda item: item[1].expected_change)
    then, now = motion.moved, motion.latest
    assert now is not None
    return Finding(
        LostUpdate.kind,
        "error",
        f"After step {then.step.number:,} this optimizer stops changing these weights, which still get a gradient.",
        now.step.site.location,
        [timeline.name_of(key) for key in stopped],
        "Check the state that the optimizer's step() keeps between calls, such as a list of parameters or a counter.",
        [
            f"At step {then.step.number:,}, a gradient of norm {then.grad:.3g} moved {timeline.name_of(key)} by "
            f"{then.change:.3g}. At step {now.step.number:,}, one of norm {now.grad:.3g} did not move it."
        ],
        related(("the optimizer", timeline.optimizers[now.step.optimizer].site.location)),
        confirmed=f"The weights were compared before and after {motion.still_steps} later steps, and were the same.",
    )


def _rate_ran_out(
    timeline: Timeline, optimizer: OptimizerFacts, stopped: dict[int, Motion], highest: float, others_move: bool
) -> Iterator[Finding]:
    """A schedule may end at 0, but not in the first half of the run."""
    key, motion = max(stopped.items(), key=lambda item: item[1].moved.step.number)
    last_moved, now = motion.moved.step.number, motion.latest
    assert now is not None
    scheduled_at = timeline.updates[key][-1].scheduled_at if timeline.updates.get(key) else None
    if now.rate is None or now.rate > _RATE_GONE * highest or 2 * last_moved > now.step.number:
        return
    if now.rate and scheduled_at is None:  # lowered because the loss stopped falling, or by hand
        return
    yield Finding(
        LostUpdate.kind,
        "note" if others_move else "warning",
        f"The learning rate falls to {now.rate:.2g}, and after step {last_moved:,} the weights no longer move.",
        (scheduled_at or optimizer.site).location,
        [timeline.name_of(key) for key in stopped],
        "Check the scheduler's total number of steps, and whether its step() belongs after each batch or each epoch.",
        [
            f"The highest learning rate was {highest:.2g}. "
            f"At step {now.step.number:,} the gradient of {timeline.name_of(key)} still "
            f"has a norm of {now.grad:.3g}."
        ],
        related(("the step", now.step.site.location)),
        confirmed=f"The weights were compared before and after {motion.still_steps} later steps, and were the same.",
    )
