"""step_order: what lies between backward and the step is in the wrong order, or has no effect.

optimizer.step()
clip_grad_norm_(model.parameters(), 1.0)    # too late
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from gradtrace_cli.findings.common import related
from gradtrace_cli.findings.ledger import Clip, Deposit, Step
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline, no_step_seen
from gradtrace_cli.model.trace import Finding, Site
from gradtrace_cli.model.updates import GradEvent

_BETWEEN = "Clip after backward and before the step."
_IDLE_CLIPS = {
    "no parameters": (
        "This clips nothing: it is given no parameters.",
        "Pass model.parameters() anew at each call. A generator is empty once it has been used.",
    ),
    "empty": ("This clips nothing: there are no gradients at this point.", _BETWEEN),
    "used": ("This clips gradients that the step has already used, so it has no effect.", _BETWEEN),
    "fresh": ("This clips gradients that no step goes on to use.", "Clip the parameters of the optimizer that steps."),
}
_ONLY_MEASURES = 1e5  # a limit this high is a way to get the norm


class StepOrder(Rule):
    kind = "step_order"
    needs = (GradEvent,)
    follows_training = True

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        yield from _clipping(timeline)
        yield from _discarded_calls(timeline)
        for step in timeline.ledger.steps:
            yield from _scaling(timeline, step)

    def unchecked(self, timeline: Timeline) -> str | None:
        return no_step_seen(timeline)


def _clipping(timeline: Timeline) -> Iterator[Finding]:
    steps = timeline.ledger.steps
    by_line: dict[Site, list[Clip]] = defaultdict(list)
    for clip in timeline.ledger.clips:
        if clip.limit < _ONLY_MEASURES:
            by_line[clip.site].append(clip)
    for site, clips in by_line.items() if steps else ():
        last_step, limit = steps[-1], clips[-1].limit
        norm = math.hypot(*(account.norm for account in last_step.accounts.values()))
        names = [timeline.name_of(key) for key, account in last_step.accounts.items() if account.norm]
        evidence = [f"The limit is {limit:g}, and the step used a gradient of norm {norm:.3g}."]
        found = Finding(StepOrder.kind, "error", "", site.location, names, "", evidence)
        found.related = related(("the step", last_step.site.location))
        # A limit that was itself multiplied by the scale is right.
        too_early = [clip for clip in clips if clip.took_effect and clip.limit < clip.scale * 1e-3]
        # A generator of parameters serves the first call, and only that.
        exhausted = len(clips) > 1 and all(clip.state == "no parameters" for clip in clips[1:])
        if too_early:
            message = (
                f"This clips gradients that GradScaler has multiplied by {too_early[0].scale:g}, so the step is tiny."
            )
            yield replace(found, message=message, fix="Call scaler.unscale_(optimizer) before clipping.")
        elif exhausted or (not any(clip.took_effect for clip in clips) and _had_its_chance(clips, timeline)):
            message, fix = _IDLE_CLIPS[clips[-1].state]
            if any(clip.was_added_to for clip in clips):
                found.severity, message = "note", "This clips only a part: another backward call adds to the gradients."
            yield replace(found, message=message, fix=fix)


def _had_its_chance(clips: list[Clip], timeline: Timeline) -> bool:
    """Fresh gradients may still be waiting for a step, or for one that GradScaler does not skip."""
    if clips[-1].state != "fresh":
        return True
    return len(clips) > 2 and all(timeline.stepped[key] for key in timeline.optimizers) and not timeline.scaled


def _discarded_calls(timeline: Timeline) -> Iterator[Finding]:
    """Backward calls that are cleared before anything has used them, step after step."""
    ledger = timeline.ledger
    optimized = {key for optimizer in timeline.optimizers.values() for key in optimizer.keys}
    waiting = {deposit for key in optimized for deposit in ledger.accounts[key].deposits}
    has_starved = any(timeline.leaves[key].starved_by for key in optimized.intersection(timeline.leaves))
    by_line: dict[tuple[int, Site], list[tuple[Step, set[Deposit]]]] = defaultdict(list)
    for step in ledger.steps:
        lost: dict[Site, set[Deposit]] = defaultdict(set)
        for account in step.accounts.values():
            for deposit, cleared_at in account.discarded if account.deposits else ():
                if not (deposit.used_by or deposit.was_read or deposit in waiting):
                    lost[cleared_at].add(deposit)
        for cleared_at, deposits in lost.items():
            by_line[step.optimizer.key, cleared_at].append((step, deposits))
    for (optimizer, cleared_at), cases in by_line.items():
        step, deposits = cases[-1]
        kept = {deposit for account in step.accounts.values() for deposit in account.deposits}
        discarded = next(iter(deposits))
        is_accumulation = discarded.site in {deposit.site for deposit in kept}
        if not is_accumulation and has_starved:
            continue  # the call was meant for an optimizer that it does not reach, which is another rule's finding
        # A warm-up pass is thrown away once, and a bad batch now and then. A slip does it at every step.
        if len(cases) < max(timeline.stepped[optimizer] - 1, 1 if is_accumulation else 2):
            continue
        if len(cases) == 1 and timeline.stepped[optimizer] > 1:
            continue
        yield Finding(
            StepOrder.kind,
            "note" if discarded.is_watched and not is_accumulation else "error",
            "This clears the gradients of backward calls that no step has used.",
            cleared_at.location,
            [timeline.name_of(key) for key, account in step.accounts.items() if account.discarded],
            "Clear once for each step: right after it, or before the first backward call that it gathers.",
            [f"{len(kept)} of {len(kept) + len(deposits)} backward calls reach each step."],
            related(("thrown away", discarded.site.location), ("the step", step.site.location)),
        )


def _scaling(timeline: Timeline, step: Step) -> Iterator[Finding]:
    scaled = {key: account for key, account in step.accounts.items() if account.scale != 1 and account.norm}
    if scaled:
        scale = max(account.scale for account in scaled.values())
        norm = math.hypot(*(account.norm for account in scaled.values()))
        message = f"This steps on gradients that GradScaler has multiplied by {scale:g}."
        fix = "Call scaler.step(optimizer) and then scaler.update()."
        evidence = [f"The step used a gradient of norm {norm:.3g}. Unscaled, it is {norm / scale:.3g}."]
        yield Finding(
            StepOrder.kind, "error", message, step.site.location, [*map(timeline.name_of, scaled)], fix, evidence
        )
    for key, account in step.accounts.items():
        if account.needless_unscale is not None:
            message = "This backward call is not scaled, and yet GradScaler divides its gradients."
            fix = "Call scaler.scale(loss).backward()."
            evidence = [f"The step used a gradient of norm {account.norm:.3g} for {timeline.name_of(key)}."]
            lines = related(("divided here", account.needless_unscale.location))
            location = account.deposits[-1].site.location
            yield Finding(StepOrder.kind, "error", message, location, [timeline.name_of(key)], fix, evidence, lines)
