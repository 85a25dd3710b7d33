"""Runs a target up to one backward call, answers a question there, and stops it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from gradtrace_cli.capture.requested_names import Purpose
from gradtrace_cli.model.errors import GradtraceError, TargetError, UnknownNameError
from gradtrace_cli.model.spelling import parse_name
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.common.edits import plan_edits
from gradtrace_cli.replay.paused import PausedProgram
from gradtrace_cli.replay.subject import LiveSubject
from gradtrace_cli.run.driver import Driver, UsersError
from gradtrace_cli.run.roots import final_subject, subject_for
from gradtrace_cli.source.positions import USER
from gradtrace_cli.targets.kinds import Target
from gradtrace_cli.targets.options import Host, RunOptions
from gradtrace_cli.targets.remembered import command_line
from gradtrace_cli.targets.script import working_in
from gradtrace_cli.targets.tracebacks import failure_of

# A mistyped --to must not let the script train to its end.
_MOST_CALLS_PASSED = 200


@dataclass
class Question:
    answer: Callable[[LiveSubject], int]  # gives the exit code
    sources: Sequence[str] = ()  # the names whose gradient is asked for
    needs_graph: bool = True  # there is no answer if the root has no history
    judged: bool = False  # the trace must have its gradients and findings


class Inspector(Driver):
    def __init__(self, target: Target, options: RunOptions, host: Host, question: Question) -> None:
        super().__init__(target, options, host, "all" if question.judged else "none")
        self._question = question
        self._sources = sources = question.sources
        self._calls = self._passed = 0
        self._unbound: UnknownNameError | None = None
        for name in (*sources, *(edit.tensor for edit in options.edits)):
            self.session.want(name, Purpose.DIFFERENTIATE)
        for name in options.to or ["loss"]:
            self.session.want(name, Purpose.HOLD)

    def at_backward(self, paused: PausedProgram) -> Any:
        if self.is_model and self.options.step > 1:
            raise GradtraceError(f"--step is for a training script, and {self.options.invocation} is a bare model.")
        is_last = self.is_model or self._calls + 1 == self.options.step
        may_not_count = self.options.to or (self._sources and not paused.call.accumulate_grad)
        subject = self._subject_if_it_counts(paused) if is_last or may_not_count else None
        if subject is not None or not (is_last or may_not_count):
            self._calls += 1
        if subject is not None and is_last:
            self._respond(subject, paused)
        # A tensor that gradtrace made require grad can be behind the losses of several steps.
        promoted = bool(self.session.observer.wanted.promoted)
        try:
            return self.session.run(
                replace(paused.user_call, keep_graph=paused.call.keep_graph or promoted), paused.where
            )
        except Exception as error:
            raise UsersError(error) from None

    def _subject_if_it_counts(self, paused: PausedProgram) -> LiveSubject | None:
        try:
            subject = subject_for(paused, self.options.to, self.options, self.is_model, disposable=True)
            if not paused.call.accumulate_grad:
                for name in self._sources:
                    if subject.trace.tensors[subject.source(name.replace("#*", "#-1"))].node is None:
                        raise UnknownNameError(f"No call of autograd.grad or backward in the script reaches '{name}'.")
        except UnknownNameError as error:
            self._unbound, self._passed = error, self._passed + 1
            names = [*self.options.to, *(() if paused.call.accumulate_grad else self._sources)]
            if self.is_model or self._passed > _MOST_CALLS_PASSED or not all(map(self._may_yet_be_bound, names)):
                raise
            return None
        return subject

    def _may_yet_be_bound(self, name: str) -> bool:
        spelling = parse_name(name)
        files = {code.code.co_filename for code in self.session.positions.codes.values() if code.kind == USER}
        source = "".join(line for file in files for line in linecache.getlines(file))
        if spelling.line is not None:
            return True
        words = re.findall(r"[^\W\d]\w*", spelling.stem)
        return all(re.search(rf"\b{word}\b", source) for word in words if word not in ("weight", "bias"))

    def _respond(self, subject: LiveSubject, paused: PausedProgram) -> NoReturn:
        options, trace = self.options, subject.trace
        command = command_line(options.invocation, f"--step {options.step}" if options.step > 1 else "")
        trace.about.update(target=str(options.invocation), command=command, step=str(options.step))
        if self._question.needs_graph and not subject.has_graph:
            reason = describe_absence(trace, trace.roots[0], names_of_roots(trace))
            kind = TargetError if paused.call.roots and not (self.is_model or options.to) else GradtraceError
            raise kind(f"There is no graph to inspect. {reason} `gradtrace check` says more.")
        if not paused.call.accumulate_grad and not self.options.to:
            subject.trace.note(
                f"The backward call is autograd.grad at {paused.where.site.location}. --step picks a later one."
            )
        subject.passes.progress = self.host.progress
        subject.passes.edits = plan_edits(subject.resolver, self.options.edits)
        if self._question.judged:
            from gradtrace_cli.replay.watch import judge_once

            judge_once(subject, paused)
        with working_in(self.first_folder):
            code = self._question.answer(subject)
        self.ranks.gather(patient=True)
        self.conclude(code)

    def at_end(self, paused: PausedProgram) -> None:
        if self._calls:
            count = f"{self._calls} backward call{'s' * (self._calls != 1)}"
            raise GradtraceError(f"--step {self.options.step} was never reached: the script ended after {count}.")
        if self._unbound is not None and not self.options.to:
            raise self._unbound
        if self.options.invocation.inputs or self.options.invocation.weights:
            return
        try:
            subject = final_subject(paused, self.options)
        except UnknownNameError as error:
            if self._unbound is not None:
                raise self._unbound from None
            self.unknown_root = error if self.options.to else None
            return
        self._respond(subject, paused)

    def at_error(self, paused: PausedProgram, error: BaseException) -> NoReturn:
        raise failure_of(error, self.options)
