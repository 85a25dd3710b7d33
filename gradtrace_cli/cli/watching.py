"""What `check` and `why` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.request import Request
from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.findings.ignoring import apply_ignores, parse_ignore
from gradtrace_cli.findings.why import Why, explain_recorded
from gradtrace_cli.model.spelling import parse_name
from gradtrace_cli.report.findings import FindingsReport, Verdict
from gradtrace_cli.run.plan import Plan

if TYPE_CHECKING:
    from gradtrace_cli.run.target_run import TargetRun


def watch(shared: Shared, name: str | None, calls: int | None, ignore: Sequence[str]) -> int:
    """With no limit of `calls`, it goes on until something is not finite."""
    ignores = [parse_ignore(text) for text in ignore]
    why = None if name is None else Why(parse_name(name).text)
    request, checker = Request(shared), Checker()

    def show(verdict: Verdict) -> int:
        if why is not None and all(finding.severity == "note" for finding in verdict.judged):
            verdict.fine = why.descent
        verdict.judged = apply_ignores(verdict.judged, ignores)
        return request.show(FindingsReport(verdict))

    if request.is_saved:
        inquiry = request.saved_inquiry()
        if calls is None:
            raise inquiry.needs_graph("--until-nonfinite")
        inquiry.remarks.add(
            "A trace holds one backward call. Faults that show only over several steps need a live run."
        )
        findings = inquiry.trace.findings if why is None else explain_recorded(why, inquiry, inquiry.trace.findings)
        return show(Verdict(inquiry.trace, inquiry.remarks, findings, "the recorded backward call"))

    def has_seen_enough(checker: Checker) -> bool:
        return checker.saw_nonfinite or checker.timeline.calls == calls

    def respond(run: TargetRun) -> int:
        from gradtrace_cli.run.answers import verdict_of

        verdict = verdict_of(run)
        if calls is None and not checker.saw_nonfinite:
            verdict.remarks.append("The script stopped before anything became NaN or inf.")
        return show(verdict)

    return request.run(Plan(request.options, (), checker, why, has_seen_enough=has_seen_enough), respond)
