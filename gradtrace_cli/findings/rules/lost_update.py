"""lost_update: a gradient arrives, and the weight does not move.

model = model.to(torch.bfloat16)    # 1.0 + 0.0005 is 1.0
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from gradtrace_cli.findings.common import about, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline, no_step_seen
from gradtrace_cli.model.evidence import LeafState, OptimizerFacts
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.model.updates import UpdateOutcome, WeightUpdate

_PRECISIONS = {"bfloat16": 2.0**-8, "float16": 2.0**-11}  # the least relative change that is not rounded away
_FEW_MOVE = 0.1
_STEPS_TO_BE_SURE = 2
_NOISE = 1e-4  # of the largest gradient; less may be only rounding, as for a bias before a normalisation


class LostUpdate(Rule):
    """The rule for a weight that gets a gradient and does not move."""

    kind = "lost_update"
    needs = (WeightUpdate, UpdateOutcome, LeafState)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        for optimizer in timeline.optimizers.values():
            keys = [key for key in optimizer.keys if len(timeline.updates.get(key, ())) >= _STEPS_TO_BE_SURE]
            largest = max((timeline.updates[key][-1].grad_rms for key in keys), default=0.0)
            keys = [key for key in keys if timeline.updates[key][-1].grad_rms > _NOISE * largest]
            moving = {key for key in keys if any(update.moved for update in timeline.updates[key])}
            for key in keys:
                group = next(group for group in optimizer.groups if key in group.keys)
                found = (
                    _overwritten(timeline.outcomes.get(key, ()))
                    or _zero_rate(timeline.updates[key], optimizer, others_move=bool(moving))
                    or _rounded_away(timeline, key)
                    or (_too_small(timeline.updates[key], optimizer) if moving.isdisjoint(group.keys) else None)
                )
                if found is not None:
                    yield about(found, timeline.name_of(key))

    def unchecked(self, timeline: Timeline) -> str | None:
        if max(timeline.stepped.values(), default=0) < _STEPS_TO_BE_SURE:
            return no_step_seen(timeline) or "only one optimizer step was seen"
        return None if timeline.updates else "the parameters are sharded, or their gradients sparse or zero"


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
        [f"It was 0 in all {len(updates)} steps, with a gradient of RMS {updates[-1].grad_rms:.3g}."],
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
    least = _PRECISIONS[last.dtype] * last.weight_rms
    return Finding(
        LostUpdate.kind,
        "note" if may_cure_itself else "error",
        f"These weights are {last.dtype}, which rounds their updates away.",
        (last.typed_at or timeline.leaves[key].facts.site).location,
        [],
        "Keep the weights in float32, and use torch.autocast for the arithmetic.",
        [
            f"At most {moved:.0%} of {timeline.name_of(key)} moved in any of {len(updates)} steps. Weights of size "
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
        [f"Nothing moved in {len(updates)} steps. The rate is {last.rate or 0:.2g}, and RMS grad {last.grad_rms:.2g}."],
    )
