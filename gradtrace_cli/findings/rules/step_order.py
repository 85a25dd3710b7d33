"""step_order: what lies between backward and the step is in the wrong order, or has no effect.

optimizer.step()
clip_grad_norm_(model.parameters(), 1.0)    # too late
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from gradtrace_cli.findings.common import related
from gradtrace_cli.findings.ledger import Clip, Deposit, LedgerStep
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline, no_step_seen
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.teaching import DroppedLoss
from gradtrace_cli.model.trace import Finding, Site
from gradtrace_cli.model.updates import GradEvent

_BETWEEN = "Clip after backward and before the step."
_IDLE_CLIPS = {
    "no parameters": (
        "This clips nothing: it is given no parameters.",
        "Call model.parameters() again each time. It gives a generator, which is empty after one use.",
    ),
    "empty": ("This clips nothing: there are no gradients at this point.", _BETWEEN),
    "used": ("This clips gradients that the step has already used, so it has no effect.", _BETWEEN),
    "fresh": ("This clips gradients that no step goes on to use.", "Clip the parameters of the optimizer that steps."),
}
_ONLY_MEASURES = 1e5  # a limit this high is a way to get the norm


class StepOrder(Rule):
    """The rule for clipping, scaling or clearing at the wrong moment."""

    kind = "step_order"
    needs = (GradEvent,)
    helped_by = (DroppedLoss,)
    follows_training = True

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        dropped = seen.first(DroppedLoss)
        if dropped is not None and timeline.steps_in_vain and seen.error is None:
            yield _never_backward(dropped, timeline)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        yield from _clipping(timeline)
        yield from _discarded_calls(timeline)
        for step in timeline.ledger.steps:
            yield from _scaling(timeline, step)

    def unchecked(self, timeline: Timeline) -> str | None:
        return no_step_seen(timeline)


def _never_backward(dropped: DroppedLoss, timeline: Timeline) -> Finding:
    return Finding(
        StepOrder.kind,
        "error",
        "Nothing calls backward on this loss, so the optimizer steps without a gradient.",
        dropped.site.location,
        [],
        "Call loss.backward() before the step. Where a library does that, return the loss to it.",
        [f"The optimizer made {timeline.steps:,} steps, and backward was never called."],
        related(("the step", timeline.ledger.steps[-1].site.location), besides=dropped.site.location),
    )


def _clipping(timeline: Timeline) -> Iterator[Finding]:
    if not timeline.ledger.steps:
        return
    by_line: dict[Site, list[Clip]] = defaultdict(list)
    for clip in timeline.ledger.clips:
        if clip.limit < _ONLY_MEASURES:
            by_line[clip.site].append(clip)
    for clips in by_line.values():
        # A limit that was itself multiplied by the scale is right.
        too_early = next((clip for clip in clips if clip.took_effect and clip.limit < clip.scale * 1e-3), None)
        if too_early is not None:
            message = (
                f"This clips gradients that GradScaler has multiplied by {too_early.scale:g}, so the step is tiny."
            )
            fix = "Call scaler.unscale_(optimizer) before clipping."
            yield _clip_finding(timeline, clips[-1], "error", message, fix)
        elif _has_no_effect(clips, timeline):
            severity = "error"
            message, fix = _IDLE_CLIPS[clips[-1].state]
            if any(clip.was_added_to for clip in clips):
                severity, message = (
                    "note",
                    "This clips only a part of the step's gradient, since a later backward call adds to it.",
                )
            yield _clip_finding(timeline, clips[-1], severity, message, fix)


def _clip_finding(timeline: Timeline, clip: Clip, severity: str, message: str, fix: str) -> Finding:
    step = timeline.ledger.steps[-1]
    norm = math.hypot(*(account.norm for account in step.accounts.values()))
    names = [timeline.name_of(key) for key, account in step.accounts.items() if account.norm]
    evidence = [f"The limit is {clip.limit:g}, and the step used a gradient of norm {norm:.3g}."]
    lines = related(("the step", step.site.location))
    return Finding(StepOrder.kind, severity, message, clip.site.location, names, fix, evidence, lines)


def _has_no_effect(clips: list[Clip], timeline: Timeline) -> bool:
    # A generator of parameters serves the first call, and only that.
    if len(clips) > 1 and all(clip.state == "no parameters" for clip in clips[1:]):
        return True
    return not any(clip.took_effect for clip in clips) and _had_its_chance(clips, timeline)


def _had_its_chance(clips: list[Clip], timeline: Timeline) -> bool:
    """Fresh gradients may still be waiting for a step, or for one that GradScaler does not skip."""
    if clips[-1].state != "fresh":
        return True
    return len(clips) > 2 and all(timeline.stepped[key] for key in timeline.optimizers) and not timeline.scaled


def _discarded_calls(timeline: Timeline) -> Iterator[Finding]:
    """Backward calls that are cleared before anything has used them, step after step."""
    optimized = {key for optimizer in timeline.optimizers.values() for key in optimizer.keys}
    has_starved = any(timeline.leaves[key].starved_by for key in optimized.intersection(timeline.leaves))
    for (optimizer, cleared_at), cases in _discards_by_line(timeline, optimized).items():
        step, deposits = cases[-1]
        kept = {deposit for account in step.accounts.values() for deposit in account.deposits}
        discarded = next(iter(deposits))
        is_accumulation = discarded.site in {deposit.site for deposit in kept}
        if not is_accumulation and has_starved:
            continue  # the call was meant for an optimizer that it does not reach, which is another rule's finding
        if not _is_habit(len(cases), timeline.stepped[optimizer], is_accumulation):
            continue
        yield Finding(
            StepOrder.kind,
            "note" if discarded.is_watched and not is_accumulation else "error",
            "This clears the gradients of backward calls that no step has used.",
            cleared_at.location,
            [timeline.name_of(key) for key, account in step.accounts.items() if account.discarded],
            "Call zero_grad() once for each optimizer step: right after it, or before the first micro-batch.",
            [f"Each step uses only {len(kept)} of {len(kept) + len(deposits)} backward calls."],
            related(("this gradient is thrown away", discarded.site.location), ("the step", step.site.location)),
        )


def _discards_by_line(
    timeline: Timeline, optimized: set[int]
) -> dict[tuple[int, Site], list[tuple[LedgerStep, set[Deposit]]]]:
    """By optimizer and the line that clears: each step before which it threw calls away, with those calls."""
    waiting = {deposit for key in optimized for deposit in timeline.ledger.accounts[key].deposits}
    by_line: dict[tuple[int, Site], list[tuple[LedgerStep, set[Deposit]]]] = defaultdict(list)
    for step in timeline.ledger.steps:
        for cleared_at, deposits in _discarded_before(step, waiting).items():
            by_line[step.optimizer.key, cleared_at].append((step, deposits))
    return by_line


def _discarded_before(step: LedgerStep, waiting: set[Deposit]) -> dict[Site, set[Deposit]]:
    """A call that is still `waiting` in another leaf's `.grad` may yet be used."""
    lost: dict[Site, set[Deposit]] = defaultdict(set)
    for account in step.accounts.values():
        if not account.deposits:
            continue
        for deposit, cleared_at in account.discarded:
            if not (deposit.used_by or deposit.was_read or deposit in waiting):
                lost[cleared_at].add(deposit)
    return lost


def _is_habit(discards: int, steps: int, is_accumulation: bool) -> bool:
    """A warm-up pass is thrown away once, and a bad batch now and then. A slip does it at every step."""
    if discards == 1:
        return is_accumulation and steps <= 1
    return discards >= steps - 1


def _scaling(timeline: Timeline, step: LedgerStep) -> Iterator[Finding]:
    scaled = {key: account for key, account in step.accounts.items() if account.scale != 1 and account.norm}
    if scaled:
        scale = max(account.scale for account in scaled.values())
        norm = math.hypot(*(account.norm for account in scaled.values()))
        message = f"This step uses gradients that GradScaler has multiplied by {scale:g}."
        fix = "Call scaler.step(optimizer) and then scaler.update()."
        evidence = [f"The step used a gradient of norm {norm:.3g}. Unscaled, it is {norm / scale:.3g}."]
        yield Finding(
            StepOrder.kind, "error", message, step.site.location, [*map(timeline.name_of, scaled)], fix, evidence
        )
    for key, account in step.accounts.items():
        if account.needless_unscale is not None:
            message = (
                "This loss is not scaled before backward, but GradScaler still divides its gradients by the scale."
            )
            fix = "Call scaler.scale(loss).backward()."
            evidence = [f"The step used a gradient of norm {account.norm:.3g} for {timeline.name_of(key)}."]
            lines = related(("divided here", account.needless_unscale.location))
            location = account.deposits[-1].site.location
            yield Finding(StepOrder.kind, "error", message, location, [timeline.name_of(key)], fix, evidence, lines)
