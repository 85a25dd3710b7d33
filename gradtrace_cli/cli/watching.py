"""What `check` and `why` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.request import Request
from gradtrace_cli.findings.ignoring import apply_ignores, parse_ignore
from gradtrace_cli.findings.why import Why, explain_recorded
from gradtrace_cli.model.spelling import parse_name
from gradtrace_cli.model.trace import Finding, Trace
from gradtrace_cli.report.findings import FindingsReport, describe_watch
from gradtrace_cli.targets.options import Host

if TYPE_CHECKING:
    from gradtrace_cli.run.driver import Driver


def watch(shared: Shared, name: str | None, calls: int | None, ignore: Sequence[str]) -> int:
    ignores = [parse_ignore(text) for text in ignore]
    why = None if name is None else Why(parse_name(name).text)
    request = Request(shared)

    def show(trace: Trace, findings: list[Finding], watched: str) -> int:
        sound = why is not None and all(finding.severity == "note" for finding in findings)
        return request.show(
            FindingsReport(trace, apply_ignores(findings, ignores), watched, why.descent if why and sound else None)
        )

    if request.is_saved:
        subject = request.saved_subject()
        if calls is None:
            raise subject.needs_graph("--until-nonfinite")
        subject.trace.note("A trace holds one backward call. Faults that show only over several steps need a live run.")
        findings = subject.trace.findings if why is None else explain_recorded(why, subject)
        return show(subject.trace, findings, "the recorded backward call")

    def make(host: Host) -> Driver:
        from gradtrace_cli.run.watcher import Watched, Watcher

        def answer(watched: Watched) -> int:
            watched.last.remarks = watched.remarks
            return show(watched.last, watched.findings, describe_watch(watched.calls, watched.steps))

        return Watcher(request.target, request.options, host, calls, why, answer)

    return request.drive(make)
