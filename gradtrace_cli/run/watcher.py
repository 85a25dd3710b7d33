"""Lets a script train for a few backward calls, for `check` and `why`."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn

from gradtrace_cli.capture.requested_names import Purpose
from gradtrace_cli.findings.common import merged
from gradtrace_cli.findings.why import Why
from gradtrace_cli.model.errors import GradtraceError, TargetError, UnknownNameError
from gradtrace_cli.model.evidence import Observation
from gradtrace_cli.model.trace import Finding, Location, Trace
from gradtrace_cli.queries.common.edits import plan_edits
from gradtrace_cli.replay.paused import PausedProgram
from gradtrace_cli.replay.subject import LiveSubject
from gradtrace_cli.replay.watch import Watch
from gradtrace_cli.run.driver import Driver, UsersError
from gradtrace_cli.run.roots import final_subject, subject_for
from gradtrace_cli.targets.kinds import Target
from gradtrace_cli.targets.options import Host, RunOptions
from gradtrace_cli.targets.tracebacks import failure_of


@dataclass
class Watched:
    findings: list[Finding]
    calls: int
    steps: int
    remarks: list[str]
    last: Trace


class Watcher(Driver):
    def __init__(
        self,
        target: Target,
        options: RunOptions,
        host: Host,
        calls: int | None,
        why: Why | None,
        answer: Callable[[Watched], int],
    ) -> None:
        """With no limit of `calls`, it goes on until something is not finite."""
        super().__init__(target, options, host, "all")
        self._most_calls, self._why, self._answer = calls, why, answer
        self._watch = Watch(self.session)
        self._watch.on_observation = self._observed
        self._remarks: dict[str, None] = {}
        self._last = Trace()
        self._calls = 0
        self._unmatched: GradtraceError | None = None
        self._edited = False
        for name in options.to or ["loss"]:
            self.session.want(name, Purpose.HOLD)
        if why is not None:
            self.session.want(why.name, Purpose.FOLLOW)

    def _observed(self, seen: Observation, subject: LiveSubject) -> None:
        if self._why is not None:
            self._why.observe(seen, subject.resolver)
        self._remarks.update(dict.fromkeys(note for note in seen.trace.remarks if "GradScaler" not in note))
        if seen.trace.edits:
            self._last = seen.trace

    def at_backward(self, paused: PausedProgram) -> Any:
        self._calls += 1
        watch, own_root = self._watch, bool(self.options.to) or self.is_model
        subject = self._subject(paused)
        try:
            if subject is not None and own_root:
                watch.own_backward(paused, subject)
            if self.is_model:
                self._finish()
            plain = subject is None or own_root
            result = (
                self.session.run(paused.user_call, paused.where)
                if plain or subject is None
                else watch.backward(paused, subject)
            )
        except (RuntimeError, TargetError) as error:
            if watch.judge.crash_explained:
                self._finish()
            if isinstance(error, TargetError):
                raise
            raise UsersError(error) from None
        if watch.judge.poisoned or self._calls == self._most_calls:
            self._finish()
        return result

    def _subject(self, paused: PausedProgram) -> LiveSubject | None:
        """A name that is not bound yet, or an edit that does not match, may belong to a later call."""
        try:
            subject = subject_for(paused, self.options.to, self.options, self.is_model, disposable=self.is_model)
        except UnknownNameError as error:
            self._unmatched = error
            return None
        try:
            subject.passes.edits = plan_edits(subject.resolver, self.options.edits)
            self._edited = True
        except GradtraceError as error:
            self._unmatched = error
        return subject

    def at_end(self, paused: PausedProgram) -> None:
        if self._calls:
            self._watch.last_look(paused, paused.subject(paused.snapshot()))
            self._finish(ended=True)
        if self.options.invocation.inputs or self.options.invocation.weights:
            return
        try:
            subject = final_subject(paused, self.options)
        except UnknownNameError as error:
            self.unknown_root = error if self.options.to else None
            return
        subject.passes.edits, self._edited = plan_edits(subject.resolver, self.options.edits), True
        try:
            self._watch.own_backward(paused, subject)
        except TargetError:
            if not self._watch.judge.crash_explained:
                raise
        self._finish()

    def at_error(self, paused: PausedProgram, error: BaseException) -> NoReturn:
        self._watch.last_look(paused, paused.subject(paused.snapshot()), error)
        self._finish(failure=None if self._watch.judge.crash_explained else failure_of(error, self.options))

    def _finish(self, ended: bool = False, failure: TargetError | None = None) -> NoReturn:
        judge, why = self._watch.judge, self._why
        findings = self._with_other_ranks(judge.findings(ended))
        if failure is not None:
            if not any(finding.severity != "note" for finding in findings):
                raise failure
            self.host.say(str(failure))
            self._remarks["The script died of the error above. The findings are from what it did until then."] = None
        if self._unmatched is not None and not self._edited:
            raise self._unmatched
        if why is not None:
            if not why.was_found and not judge.crash_explained:
                raise why.unresolved or UnknownNameError(f"Nothing is called '{why.name}'.")
            findings = why.conclude(findings)
        if self._most_calls is None and not judge.poisoned:
            self._remarks["The script stopped before anything became NaN or inf."] = None
        self.conclude(self._answer(Watched(findings, judge.calls, judge.steps, list(self._remarks), self._last)))

    def _with_other_ranks(self, findings: list[Finding]) -> list[Finding]:
        ranks = self.ranks
        if ranks.count == 1:
            return findings
        messages = ranks.gather(json.dumps([asdict(finding) for finding in findings]), patient=ranks.rank == 0)
        if silent := sorted(set(range(ranks.count)).difference(messages)):
            self._remarks[f"Rank {', '.join(map(str, silent))} did not report in time."] = None
        by_rank = {rank: [_finding_from(fields) for fields in json.loads(text)] for rank, text in messages.items()}
        together = merged(finding for found in by_rank.values() for finding in found)
        for finding in together:
            having = [
                str(rank)
                for rank, found in by_rank.items()
                if any((f.kind, f.location) == (finding.kind, finding.location) for f in found)
            ]
            if len(having) < ranks.count:
                finding.evidence = [*finding.evidence, f"Only on rank {', '.join(having)}."]
        return together


def _finding_from(fields: dict[str, Any]) -> Finding:
    location = fields["location"] and Location(**fields["location"])
    return replace(
        Finding(**fields), location=location, related=[(role, Location(**at)) for role, at in fields["related"]]
    )
