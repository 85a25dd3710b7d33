"""unsynced: the copies of a parameter on several ranks drift apart.

loss = criterion(ddp.module(x), y)    # goes round the wrapper, so nothing is averaged
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradtrace_cli.findings.common import related
from gradtrace_cli.findings.partings import Namesakes, copies_among, drifting, namesakes_in
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.copies import JobReport, RankReport
from gradtrace_cli.model.trace import Finding, Location

_CALLS_TO_BE_SURE = 3  # at which they differ
_EVASIONS = {
    "bypass": (
        "This calls the model inside the DDP wrapper, so the gradients are not averaged",
        "Call the wrapper itself in training.",
    ),
    "no_sync": (
        "The last forward pass before the step is inside no_sync, so the gradients are not averaged",
        "Run the forward and backward pass of the last micro-batch outside no_sync.",
    ),
}


class _Cause(NamedTuple):
    what: str
    fix: str
    location: Location | None
    evidence: str
    severity: str = "error"


class Unsynced(Rule):
    """The rule for ranks whose copies of a parameter differ."""

    kind = "unsynced"
    late_fault = "ranks that drift apart"
    helped_by = (RankReport,)

    def __init__(self) -> None:
        self._job: JobReport | None = None
        self._copies: list[Namesakes] = []

    def at_event(self, event: object, timeline: Timeline) -> None:
        if isinstance(event, RankReport):
            timeline.rank_report = event
        elif isinstance(event, JobReport):
            self._job, self._copies = event, copies_among(namesakes_in(event), event)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        apart = drifting(self._copies)
        if not apart or sum(call >= apart[0].parted_at for call in apart[0].calls) < _CALLS_TO_BE_SURE:
            return
        first = apart[0]
        cause = _cause_of(first, is_any_averaged=any(one.was_averaged for one in self._copies))
        moment, last = first.moments(first.parted_at)[0], first.calls[-1]
        steps = max(found.steps for found in first.moments(first.parted_at))
        when = f"at step {steps:,}" if steps else f"before backward call {first.parted_at:,}"
        widest = max(apart, key=lambda one: one.gap(one.calls[-1]))
        yield Finding(
            self.kind,
            cause.severity,
            f"{cause.what}. The ranks' copies of {first.parameter.name} "
            f"{f'begin to differ {when}' if first.began_alike else 'differ from the start'}.",
            cause.location or moment.step_at or first.parameter.optimizer_at,
            [one.parameter.name for one in apart],
            cause.fix,
            [cause.evidence],
            related(("the step", moment.step_at), besides=cause.location or moment.step_at),
            confirmed=f"The ranks' weights were compared up to backward call {last:,}. There, the norm of "
            f"{widest.parameter.name} is {_by_rank(widest, widest.values('weights', widest.calls[-1]), '.7g')}.",
        )

    def unchecked(self, timeline: Timeline) -> str | None:
        if self._job is None:
            return "it needs `check` on several ranks"
        if len(self._job.ranks) < 2:
            return "no other rank reported"
        if not self._copies:
            return "the ranks hold shards or separate models, and no copies of one parameter"
        return None if any(len(one.calls) > _CALLS_TO_BE_SURE for one in self._copies) else "too few calls were seen"


def _by_rank(copies: Namesakes, values: list[float], form: str = ".4g") -> str:
    """The two ranks that differ most."""
    pairs = sorted(zip(values, (report.rank for report, _ in copies.holders), strict=True))
    ends = sorted((pairs[0], pairs[-1]), key=lambda pair: pair[1])
    return " and ".join(f"{format(value, form) if value >= 0 else 'missing'} on rank {rank}" for value, rank in ends)


def _cause_of(copies: Namesakes, is_any_averaged: bool) -> _Cause:
    """From what the ranks had at the step that parted them."""
    held, call = copies.parameter, copies.parted_at
    moments, grads, rates = copies.moments(call), copies.values("grads", call), copies.values("rates", call)
    if not copies.began_alike:
        return _different_starts(copies)
    if len({moment.steps for moment in moments}) > 1:
        counts = _by_rank(copies, [moment.steps for moment in moments], ".0f")
        return _Cause(
            "Not every rank makes this step",
            "Step on all ranks or on none. If a step can be skipped, decide that from a value that is all-reduced.",
            max(moments, key=lambda moment: moment.steps).step_at,
            f"Before backward call {call:,}, the count of steps is {counts}.",
        )
    if len(set(grads)) > 1 and not copies.shares_gradient(call):
        return _different_gradients(copies, is_any_averaged)
    if len(set(rates)) > 1:
        fix = "Give every rank the same rate: step the scheduler on all of them, and with the same value."
        return _Cause(
            "The learning rate depends on the rank", fix, held.optimizer_at, f"It is {_by_rank(copies, rates)}."
        )
    return _Cause(
        "Something other than the gradient changes the weights differently on each rank",
        "Look for a write to the weights that only some ranks make, random numbers in the update, or optimizer state "
        "that only one rank loads.",
        None,
        "The gradient's norm and the learning rate were the same on all ranks.",
    )


def _different_starts(copies: Namesakes) -> _Cause:
    held = copies.parameter
    evidence = f"At the first backward call its norm is {_by_rank(copies, copies.values('weights', copies.calls[0]))}."
    if held.wrapper is not None:
        return _Cause(
            "The weights are changed on some ranks after this wrapper has made them the same",
            "Load or initialise the weights before wrapping the model, or in the same way on every rank.",
            copies.holders[0][0].wrappers[held.wrapper],
            evidence,
        )
    fix = "Broadcast the parameters from one rank before training."
    return _Cause("The ranks share their gradients, and not their initial weights", fix, held.made_at, evidence)


def _different_gradients(copies: Namesakes, is_any_averaged: bool) -> _Cause:
    held, call, wrappers = copies.parameter, copies.parted_at, copies.holders[0][0].wrappers
    evidence = f"At that step, the norm of its gradient is {_by_rank(copies, copies.values('grads', call))}."
    if held.wrapper is not None:
        evasions = (found for moment in copies.moments(call) for found in moment.evasions[held.wrapper :][:1] if found)
        if (evasion := next(evasions, None)) is not None:
            return _Cause(*_EVASIONS[evasion[0]], evasion[1], evidence)
    elif wrappers:
        return _Cause(
            "This wrapper does not average the gradients of a parameter that was outside the model or frozen",
            "Put it in the model and let it require grad before wrapping, or all-reduce its gradient before the step.",
            wrappers[-1],
            evidence,
            "warning",
        )
    if held.group or copies.was_averaged:
        fix = "Make every change to `.grad` after it is averaged, such as clipping, the same on all ranks."
        return _Cause("The ranks come to this step with different gradients", fix, None, evidence)
    is_sweep = not is_any_averaged and len(set(copies.values("rates", call))) > 1
    fix = "Wrap the model in DistributedDataParallel, or all-reduce every `.grad` in place before the step."
    return _Cause(
        "The gradients are not averaged before this step", fix, None, evidence, "note" if is_sweep else "warning"
    )
