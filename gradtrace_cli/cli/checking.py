"""What `check` and `why` do: with a script, with a saved trace, or with the script that waits in the shell."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from gradtrace_cli.cli.options import Shared
from gradtrace_cli.cli.request import Request
from gradtrace_cli.findings.checker import Checker, recorded_unchecked
from gradtrace_cli.findings.ignoring import apply_ignores, parse_ignore
from gradtrace_cli.findings.timeline import USUAL_CALLS
from gradtrace_cli.findings.why import Why, explain_recorded
from gradtrace_cli.model.errors import NeedsOwnRunError, Outcome
from gradtrace_cli.model.trace import Names
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.report.findings import FindingsReport
from gradtrace_cli.report.verdict import Verdict

if TYPE_CHECKING:
    from gradtrace_cli.run.policies.base import CommandPolicy
    from gradtrace_cli.run.policies.waiting_script import WaitingScript
    from gradtrace_cli.run.state import RunState

_ONE_CALL = (
    "The shell judges only the calls at which it is asked. Faults that show over several steps, or between backward "
    f"and the step, need a run of their own: add --steps {USUAL_CALLS}."
)


class Check:
    """One `check`, or with a `name`, one `why`."""

    def __init__(self, shared: Shared, name: str | None, ignore: Sequence[str]) -> None:
        self._ignores = [parse_ignore(text) for text in ignore]
        self._why = None if name is None else Why(parse_name(name).text)
        self._request = Request(shared)

    def run(self, calls: int | None, until_nonfinite: bool = False) -> Outcome:
        script = self._request.process.waiting_script
        if self._request.is_saved:
            return self._of_saved_trace(until_nonfinite)
        if script is None:
            return self._of_training(calls, until_nonfinite)
        if calls or until_nonfinite:
            raise NeedsOwnRunError("This watches the script train")
        return self._of_waiting_script(script)

    def _of_training(self, calls: int | None, until_nonfinite: bool) -> Outcome:
        request, checker = self._request, Checker()

        def make_policy(state: RunState, finish: Callable[[], None]) -> CommandPolicy:
            from gradtrace_cli.run.policies.judging import Judging

            return Judging(state, finish, math.inf if until_nonfinite else calls)

        def respond(state: RunState) -> int:
            from gradtrace_cli.run.answers import account_for_failure, verdict_of

            verdict = self._concluded(verdict_of(state), checker.names)
            account_for_failure(state, verdict, bool(calls or until_nonfinite), request.process.show_error)
            if until_nonfinite and not checker.saw_nonfinite:
                verdict.remarks.append("The script stopped before anything became NaN or inf.")
            return request.show(FindingsReport(verdict))

        return request.run(make_policy, respond, calls, checker, self._why)

    def _of_saved_trace(self, until_nonfinite: bool) -> int:
        inquiry = self._request.saved_inquiry()
        if until_nonfinite:
            raise inquiry.needs_graph("--until-nonfinite")
        inquiry.remarks.add(
            "A trace holds one backward call. Faults that show only over several steps need a live run."
        )
        trace = inquiry.trace
        findings = trace.findings if self._why is None else explain_recorded(self._why, inquiry, trace.findings)
        verdict = Verdict(
            trace, inquiry.remarks, findings, "the recorded backward call", unchecked=recorded_unchecked(trace)
        )
        return self._request.show(FindingsReport(self._concluded(verdict, trace.names)))

    def _of_waiting_script(self, script: WaitingScript) -> int:
        from gradtrace_cli.run.answers import inquiry_of, verdict_of

        request, why = self._request, self._why
        script.check_is_unaltered()
        options = replace(request.options, step=script.options.step)
        with (
            closing(request.output.progress) as progress,
            script.judged(options, followed=why.name if why else None) as state,
        ):
            inquiry, verdict = inquiry_of(state, progress), verdict_of(state)
            assert state.checker is not None
            if why is not None:
                verdict.judged = explain_recorded(why, inquiry, verdict.judged, state.checker.timeline)
            elif verdict.was_stopped and state.checker.has_doubts():
                raise NeedsOwnRunError("This call shows what may be a fault, and only more training can tell")
            verdict.remarks = [*inquiry.remarks, *([_ONE_CALL] if verdict.was_stopped else [])]
            return request.show(FindingsReport(self._concluded(verdict, state.checker.names)))

    def _concluded(self, verdict: Verdict, names: Names) -> Verdict:
        if self._why is not None and all(finding.severity == "note" for finding in verdict.judged):
            verdict.fine, verdict.comparisons = self._why.descent, self._why.comparisons
        verdict.judged = apply_ignores(verdict.judged, self._ignores, names)
        return verdict
