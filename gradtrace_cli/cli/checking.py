"""What `check` and `why` do: with a script, with a saved trace, or with the script that waits in the shell."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from gradtrace_cli.cli.live_line import show_on_last_line
from gradtrace_cli.cli.long_look import LongLookProgress
from gradtrace_cli.cli.options import Shared, Style
from gradtrace_cli.cli.request import Request
from gradtrace_cli.findings.checker import Checker, recorded_unchecked
from gradtrace_cli.findings.kinds import parse_ignore
from gradtrace_cli.findings.timeline import USUAL_CALLS
from gradtrace_cli.findings.why import Why, explain_recorded
from gradtrace_cli.model.course import LateNonFinite
from gradtrace_cli.model.errors import Ending, GradtraceError, NeedsOwnRunError, Outcome
from gradtrace_cli.model.trace import Names
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.report.finding_lines import finding_lines
from gradtrace_cli.report.findings import FindingsReport
from gradtrace_cli.report.verdict import Verdict

if TYPE_CHECKING:
    from gradtrace_cli.run.policies.base import CommandPolicy
    from gradtrace_cli.run.policies.waiting_script import WaitingScript
    from gradtrace_cli.run.state import RunState

_ONE_CALL = (
    "The shell checks only the backward call at which the script is waiting. "
    "Faults that show over several steps, or between backward "
    f"and the step, need a run of their own: add --steps {USUAL_CALLS}."
)
_DID_NOT_RECUR = (
    "It did not recur when the script was run again. The script may use random numbers that no seed controls, "
    "or use kernels "
    "whose results vary."
)
_DID_NOT_GET_THERE = "The script was run again to name the operation, and died or ran out of time before that step."
_NOT_FOUND = "It came again when the script was run again, but not from an operation of the last two steps."


def _read_rerun(text: str) -> LateNonFinite:
    try:
        return msgspec.json.decode(text, type=LateNonFinite)
    except msgspec.MsgspecError as error:
        raise GradtraceError("--rerun is for gradtrace's own use. `--steps N` looks at N backward calls.") from error


class Check:
    """One `check`, or with a `name`, one `why`."""

    def __init__(
        self, shared: Shared, name: str | None, ignore: Sequence[str], style: Style, rerun: str | None = None
    ) -> None:
        """`rerun` is for a child that is no fork of its parent: the NaN that the first run came to, as JSON."""
        self._rerun = None if rerun is None else _read_rerun(rerun)
        self._ignores = [parse_ignore(text) for text in ignore]
        self._why = None if name is None else Why(parse_name(name).text)
        if style is not Style.full and (shared.formats.json or shared.formats.csv):
            raise GradtraceError(f"--format {style.value} cannot be combined with --json or --csv. Choose one.")
        self._style, self._request = style, Request(shared)
        self._ignores += self._request.project_ignores()

    def run(self, calls: int | None, until_nonfinite: bool = False) -> Outcome:
        script = self._request.process.waiting_script
        if self._request.is_saved:
            return self._of_saved_trace(until_nonfinite)
        if script is None:
            return self._of_runs(calls, until_nonfinite)
        if calls or until_nonfinite:
            raise NeedsOwnRunError("This question needs the script to train")
        return self._of_waiting_script(script)

    def _of_runs(self, calls: int | None, until_nonfinite: bool) -> Outcome:
        """A NaN that comes after the close look takes a second run, in a new child with a new scratch folder."""
        process, outcome = self._request.process, self._of_training(calls, until_nonfinite)
        if not isinstance(outcome, Ending) or not isinstance(outcome.rerun, LateNonFinite):
            return outcome
        late = self._rerun = outcome.rerun
        process.note(
            f"{late.symptom} at step {late.step:,}. The script is run again up to that step, "
            "to find the operation that caused it."
        )
        command, *rest = process.words
        process.words = [command, "--rerun", msgspec.json.encode(late).decode(), *rest]
        return self._of_training(calls, until_nonfinite)

    def _of_training(self, calls: int | None, until_nonfinite: bool) -> Outcome:
        request, checker = self._request, Checker()
        progress = LongLookProgress(request.process)
        # An edit is made in the graph of each call, and only a close look has that.
        goes_on = not (calls or until_nonfinite or self._why or request.options.edits)

        def make_policy(state: RunState, finish: Callable[[], None]) -> CommandPolicy:
            from gradtrace_cli.run.long_look import LongLookPlan
            from gradtrace_cli.run.policies.judging import Judging

            plan = LongLookPlan(progress.show, self._rerun) if goes_on else None
            return Judging(state, finish, math.inf if until_nonfinite else calls, plan)

        def respond(state: RunState) -> int:
            from gradtrace_cli.run.answers import account_for_failure, verdict_of

            progress.close()
            if self._asks_for_rerun(state, checker):
                return 0
            verdict = self._concluded(verdict_of(state), checker.names)
            account_for_failure(state, verdict, bool(calls or until_nonfinite), request.process.show_error)
            if until_nonfinite and not checker.saw_nonfinite:
                verdict.remarks.append("The script stopped before anything became NaN or inf.")
            return self._show(verdict)

        try:
            return request.run(make_policy, respond, calls, checker, self._why)
        finally:
            show_on_last_line(None)  # the child may have died

    def _asks_for_rerun(self, state: RunState, checker: Checker) -> bool:
        """If a late NaN has no operation and will not get one, this notes why."""
        from gradtrace_cli.run.answers import why_not_rerun

        timeline = checker.timeline
        if checker.saw_nonfinite:
            return False
        if self._rerun is not None:
            is_cut_short = not state.ended and timeline.all_calls < self._rerun.call
            missing = _DID_NOT_GET_THERE if is_cut_short else _DID_NOT_RECUR
            timeline.why_unnamed = _NOT_FOUND if timeline.late_nonfinite else missing
            # An error that has come again is shown as it is. One that has not must not be lost.
            timeline.late_nonfinite = replace(self._rerun, is_certain=self._rerun.is_certain or not state.failure)
        elif (reason := why_not_rerun(state)) is not None:
            timeline.why_unnamed = f"The script was not run again to name the operation, since {reason}."
        else:
            state.rerun = timeline.late_nonfinite
        return state.rerun is not None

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
        return self._show(self._concluded(verdict, trace.names))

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
            return self._show(self._concluded(verdict, state.checker.names))

    def _concluded(self, verdict: Verdict, names: Names) -> Verdict:
        if self._why is not None and all(finding.severity == "note" for finding in verdict.judged):
            verdict.fine, verdict.comparisons = self._why.descent, self._why.comparisons
        verdict.silence(self._ignores, names)
        return verdict

    def _show(self, verdict: Verdict) -> int:
        request, report = self._request, FindingsReport(verdict)
        if self._style is Style.full:
            return request.show(report)
        return request.output.show(report, finding_lines(report, self._style.value, request.target.where))
