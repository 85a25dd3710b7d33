"""What a command does with a target that has been stopped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from gradtrace_cli.findings.checker import Checker, describe_coverage
from gradtrace_cli.findings.common import merged
from gradtrace_cli.model.copies import JobReport, RankReport
from gradtrace_cli.model.course import LateNonFinite
from gradtrace_cli.model.errors import GradtraceError, RefusedWriteError, TargetError, UnknownNameError
from gradtrace_cli.model.reporting import Progress
from gradtrace_cli.model.trace import Finding, Trace
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.report.findings import describe_watch
from gradtrace_cli.report.verdict import Seen, Verdict
from gradtrace_cli.run.state import RunState
from gradtrace_cli.targets.remembered import command_line


def inquiry_of(state: RunState, progress: Progress, needs_graph: bool = False, one_pass: bool = False) -> Inquiry:
    """The last two are as in a `Question`."""
    held, options, checker = state.held, state.options, state.checker
    assert held is not None
    trace = held.trace
    if needs_graph and not held.has_graph:
        reason = describe_absence(trace, trace.roots[0], names_of_roots(trace))
        is_scripts_own = state.calls and not (state.is_model or options.to)
        kind = TargetError if is_scripts_own else GradtraceError
        raise kind(f"There is no graph to inspect. {reason} `gradtrace check` says more.")
    command = command_line(options.invocation, options.flags)
    trace.about.update(target=str(options.invocation), command=command, step=str(options.step))
    trace.remarks += [remark for remark in state.remarks if remark not in trace.remarks]
    if checker is not None:
        trace.findings = checker.findings_so_far()
        if checker.timeline.optimizers:
            trace.about["training"] = "stopped"
        trace.about.update(describe_coverage(checker.unchecked()))
    held.progress = progress
    return held.inquiry(one_pass)


def verdict_of(state: RunState) -> Verdict:
    checker, why = state.checker, state.why
    assert checker is not None
    findings = _with_other_ranks(state, checker)
    if state.unmatched is not None and state.edited is None:
        raise state.failure or state.unmatched
    if why is not None:
        if not why.was_found and not checker.crash_explained:
            raise state.failure or why.unresolved or UnknownNameError(f"Nothing is called '{why.name}'.")
        findings = why.conclude(findings, checker.timeline)
    timeline = checker.timeline
    watched = describe_watch(timeline.all_calls, timeline.all_steps)
    verdict = Verdict(state.edited or Trace(), state.remarks, findings, watched, unchecked=checker.unchecked())
    verdict.was_stopped = not (state.ended or state.is_model)
    # `--steps N` stops a script at call N, so it takes one more to see it to its end.
    again = timeline.all_calls + (state.ended or state.failure is not None)
    verdict.seen = Seen(timeline.all_calls, timeline.all_steps, timeline.calls, f"--steps {max(again, 1)}")
    return verdict


def why_not_rerun(state: RunState) -> str | None:
    """Why the script cannot be run a second time, if so."""
    if state.options.write or state.options.write_to:
        return "--write or --write-to lets it change your files"
    if state.standard_input is not None and state.standard_input.was_read:
        return "it has read its standard input"
    if state.ranks.count > 1:
        return "it is one of several ranks"
    return None


def account_for_failure(
    state: RunState, verdict: Verdict, needs_all_calls: bool, show_error: Callable[[BaseException], object]
) -> None:
    """Raises what the script died of, unless the verdict is worth giving all the same. A crash is never a pass."""
    failure, checker = state.failure, state.checker
    assert checker is not None
    has_findings = any(finding.severity != "note" for finding in verdict.judged)
    if isinstance(failure, RefusedWriteError):
        has_seen_a_step = checker.timeline.steps > 0 or (checker.timeline.calls > 1 and not checker.timeline.optimizers)
        if not has_findings and not (has_seen_a_step and failure.is_certain and not needs_all_calls):
            raise failure
        verdict.remarks.append("The script could not go on after a refused write. This is from what it did until then.")
    elif failure is not None:
        if not has_findings:
            raise failure
        if not checker.crash_explained:
            show_error(failure)
            verdict.remarks.append("The script died of the error above. The findings are from what it did until then.")


class _Letter(NamedTuple):
    """What a rank tells the others."""

    findings: list[Finding]
    report: RankReport | None
    late_nonfinite: LateNonFinite | None


def _with_other_ranks(state: RunState, checker: Checker) -> list[Finding]:
    ranks, timeline = state.ranks, checker.timeline
    if ranks.count == 1:
        return checker.findings(state.ended)
    report, late, timeline.late_nonfinite = timeline.rank_report, timeline.late_nonfinite, None
    findings = checker.findings(state.ended)
    for held in report.parameters if report else ():
        held.name = timeline.name_of(held.key)
    messages = ranks.gather(msgspec.msgpack.encode(_Letter(findings, report, late)), patient=ranks.rank == 0)
    if silent := sorted(set(range(ranks.count)).difference(messages)):
        state.remarks.add(f"Rank {', '.join(map(str, silent))} did not report in time.")
    letters = {rank: msgspec.msgpack.decode(message, type=_Letter) for rank, message in messages.items()}
    checker.add_job(JobReport([letter.report for letter in letters.values() if letter.report]))
    timeline.late_nonfinite = _first_nonfinite(letters)
    of_job = [finding for finding in checker.findings(state.ended) if finding not in findings]
    return merged([*_together({rank: letter.findings for rank, letter in letters.items()}, ranks.count), *of_job])


def _first_nonfinite(letters: dict[int, _Letter]) -> LateNonFinite | None:
    """A NaN of one rank reaches the others with the gradients, and is only an echo there."""
    faults = [finding for letter in letters.values() for finding in letter.findings if finding.severity != "note"]
    seen = {rank: letter.late_nonfinite for rank, letter in letters.items() if letter.late_nonfinite}
    if not seen or any(finding.kind == "nonfinite" for finding in faults):
        return None
    rank, first = min(seen.items(), key=lambda item: (item[1].call, item[1].is_in_gradient))
    return first if first.is_in_gradient else replace(first, symptom=f"{first.symptom} on rank {rank}")


def _together(by_rank: dict[int, list[Finding]], count: int) -> list[Finding]:
    together = merged(finding for found in by_rank.values() for finding in found)
    causes = {rank: {(finding.kind, finding.location) for finding in found} for rank, found in by_rank.items()}
    for finding in together:
        having = [str(rank) for rank in by_rank if (finding.kind, finding.location) in causes[rank]]
        if len(having) < count:
            finding.evidence = [*finding.evidence, f"This happens only on rank {', '.join(having)}."]
    return together
