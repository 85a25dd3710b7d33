"""What `check` and `why` share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.request import Request
from gradtrace_cli.findings.checker import Checker, recorded_unchecked
from gradtrace_cli.findings.ignoring import apply_ignores, parse_ignore
from gradtrace_cli.findings.timeline import USUAL_CALLS, Timeline
from gradtrace_cli.findings.why import Why, explain_recorded
from gradtrace_cli.model.errors import NeedsOwnRunError, Outcome
from gradtrace_cli.model.trace import Names
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.report.findings import FindingsReport, Verdict
from gradtrace_cli.run.plan import Plan

if TYPE_CHECKING:
    from gradtrace_cli.run.target_run import TargetRun


_FEWEST_STEPS = 3
_MOST_CALLS = 400  # three steps of 128 micro-batches
_ONE_CALL = (
    "The shell judges only the calls at which it is asked. Faults that show over several steps, or between backward "
    f"and the step, need a run of their own: add --steps {USUAL_CALLS}."
)


def _has_seen_some_steps(timeline: Timeline) -> bool:
    waits = (
        any(map(timeline.is_fed, timeline.optimizers.values()))
        and max(timeline.stepped.values(), default=0) < _FEWEST_STEPS
    )
    return timeline.calls >= (_MOST_CALLS if waits else USUAL_CALLS)


def check_or_why(
    shared: Shared, name: str | None, calls: int | None, ignore: Sequence[str], until_nonfinite: bool = False
) -> Outcome:
    ignores = [parse_ignore(text) for text in ignore]
    why = None if name is None else Why(parse_name(name).text)
    request, checker = Request(shared), Checker()

    def concluded(verdict: Verdict, names: Names) -> Verdict:
        if why is not None and all(finding.severity == "note" for finding in verdict.judged):
            verdict.fine, verdict.comparisons = why.descent, why.comparisons
        verdict.judged = apply_ignores(verdict.judged, ignores, names)
        return verdict

    def show(verdict: Verdict, names: Names) -> int:
        return request.show(FindingsReport(concluded(verdict, names)))

    if request.is_saved:
        inquiry = request.saved_inquiry()
        if until_nonfinite:
            raise inquiry.needs_graph("--until-nonfinite")
        inquiry.remarks.add(
            "A trace holds one backward call. Faults that show only over several steps need a live run."
        )
        findings = inquiry.trace.findings if why is None else explain_recorded(why, inquiry, inquiry.trace.findings)
        return show(
            Verdict(
                inquiry.trace,
                inquiry.remarks,
                findings,
                "the recorded backward call",
                unchecked=recorded_unchecked(inquiry.trace),
            ),
            inquiry.trace.names,
        )

    def respond_in_shell(run: TargetRun) -> int:
        from gradtrace_cli.run.answers import inquiry_of, verdict_of

        inquiry, verdict, judge = inquiry_of(run, False, False), verdict_of(run), run.controller.plan.checker
        assert judge is not None
        if why is not None:
            verdict.judged = explain_recorded(why, inquiry, verdict.judged, judge.timeline)
        elif verdict.was_stopped and judge.has_doubts():
            raise NeedsOwnRunError("This call shows what may be a fault, and only more training can tell")
        verdict.remarks = [*inquiry.remarks, *([_ONE_CALL] if verdict.was_stopped else [])]
        return show(verdict, judge.names)

    if (standstill := request.process.standstill) is not None and not (calls or until_nonfinite):
        standstill.check_is_unaltered()
        options = replace(request.options, step=standstill.options.step)
        return request.run(Plan(options, (), checker, why, stops_before_backward=True), respond_in_shell)

    def has_seen_enough(checker: Checker) -> bool:
        if checker.saw_nonfinite or until_nonfinite:
            return checker.saw_nonfinite
        return checker.timeline.calls == calls if calls else _has_seen_some_steps(checker.timeline)

    def respond(run: TargetRun) -> int:
        from gradtrace_cli.run.answers import account_for_failure, verdict_of

        verdict = concluded(verdict_of(run), checker.names)
        account_for_failure(run, verdict, needs_all_calls=bool(calls or until_nonfinite))
        if until_nonfinite and not checker.saw_nonfinite:
            verdict.remarks.append("The script stopped before anything became NaN or inf.")
        return request.show(FindingsReport(verdict))

    return request.run(Plan(request.options, (), checker, why, has_seen_enough=has_seen_enough), respond, calls)
