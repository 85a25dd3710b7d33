"""Decides what happens at each backward call of a program, for every command and for the API.

A call passes unseen, is held for a question, or runs and is shown to the rules. The `Plan` says which.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.events import CheckedCall, Events
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.probes import probes_for
from gradtrace_cli.capture.probes.tracing.integer_sources import IntegerSources
from gradtrace_cli.capture.probes.tracing.requested_names import RequestedNames
from gradtrace_cli.capture.session import ProbeMaker, Session
from gradtrace_cli.experiments import experiments_for
from gradtrace_cli.model.errors import GradtraceError, TargetError, UnknownNameError
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.queries.common.edit_plan import plan_edits
from gradtrace_cli.replay.held_graph import HeldGraph
from gradtrace_cli.report.text import plural
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.plan import Plan
from gradtrace_cli.run.roots import hold_graph
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.source.spellings import may_yet_be_bound
from gradtrace_cli.targets.tracebacks import is_from_our_hook, last_words
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.errors import describe_error
from gradtrace_cli.torch_compat.wrappers import is_distributed

# A mistyped --to must not let the script train to its end.
_MOST_CALLS_PASSED = 200
# Faults such as a stale gradient show only over several calls, so those just before a judged one are judged too.
_CALLS_JUDGED_BEFORE = 9
Gate = Callable[[BackwardCall, Callable[[], Any]], Any]


class UsersError(Exception):
    """The program's own backward call raised its `__cause__`, which the program should see as it always would."""


class _GoOn(BaseException):
    """Leaves the shell's questions, and lets the backward call that was waiting run."""


class Controller:
    def __init__(
        self, plan: Plan, gate: Gate, finish: Callable[[], None] = lambda: None, probes: Sequence[ProbeMaker] = ()
    ) -> None:
        """Each backward call goes through `gate`. `finish` is called once the plan is done, and stops the program."""
        self.plan, self._gate, self._finish = plan, gate, finish
        checker, names = plan.checker, plan.requested_names()
        if checker is not None and plan.stays:
            checker.see_no_training()
        needs = checker.needs if checker else ()
        probes = [*probes_for(needs, plan.thorough, plan.detailed), *experiments_for(needs, plan.thorough), *probes]
        if checker is not None:
            checker.missing = checker.needs.difference(*(getattr(probe, "provides", ()) for probe in probes))
        if names:
            probes.insert(0, partial(RequestedNames, names=names))
        if plan.stays:
            probes.append(IntegerSources)
        self.session = Session(probes, self._on_backward, checker.add_event if checker else lambda _: None)
        self.held: HeldGraph | None = None  # of the latest call, if questions are to be asked of it
        self.paused: PausedProgram | None = None  # while the shell stays at a call
        self.calls = 0  # those that count
        self.unbound: GradtraceError | None = None  # why the latest call did not count
        self.unmatched: GradtraceError | None = None  # why --edit has matched no call so far
        self.crash: TargetError | None = None  # of a backward call, if the rules have explained it
        self.remarks = Remarks()  # of all the calls
        self.edited: Trace | None = None  # the latest trace with edits
        self.skipped = 0  # calls passed over because GradScaler skips their step
        self._passed = 0

    def _on_backward(self, call: BackwardCall, where: CodePosition, frames: list[FrameType]) -> Any:
        def proceed() -> Any:
            return self.at_backward(PausedProgram(self.session, call, where, Scope.of_frames(frames), frames))

        try:
            return self._gate(call, proceed)
        except UsersError as wrapped:
            error = wrapped.__cause__ or wrapped
        raise error

    def at_backward(self, paused: PausedProgram) -> Any:
        plan, options = self.plan, self.plan.options
        if plan.watched is not None and (doubt := plan.watched.doubt(self.calls + self.skipped + 1, paused.loss)):
            self.remarks.add(doubt)
        is_due = self.calls + 1 >= options.step
        names = [*options.to, *(() if paused.call.accumulate_grad or plan.in_users_program else plan.sources)]
        graph = self._graph_if_it_counts(paused, names) if is_due or names else None
        if graph is not None and self._is_skipped_by_scaler(paused, graph[1]):
            self.skipped += 1
            return self._run_plain(paused)
        if graph is not None and self.skipped:
            self.remarks.add(
                f"GradScaler skips the step of the first {plural(self.skipped, 'backward call')}, where the scaled "
                f"gradients overflow. This is call {self.skipped + 1}, the first that it uses."
            )
        if graph is not None or not (is_due or names):
            self.calls += 1
        if not is_due and (graph is not None or not names) and self._leads_up_to_verdict():
            return self._examine(paused, *(graph or hold_graph(paused, (), options)), users_call=True)
        if graph is None or not is_due:
            return self._run_plain(paused)
        if plan.stops_before_backward or paused.is_model:
            with suppress(_GoOn):
                return self._conclude_with(paused, *graph)
            return self._run_plain(paused)
        if options.to:
            self._examine(paused, *graph, users_call=False)
            result = self._run_plain(paused)
        else:
            result = self._examine(paused, *graph, users_call=True)
        if plan.checker is not None and plan.has_seen_enough(plan.checker):
            self._finish()
        return result

    def without_backward(self, paused: PausedProgram, to: Sequence[str], remark: str) -> None:
        """For a program that has ended with no backward call. Raises UnknownNameError if `to` names nothing."""
        built, held = hold_graph(paused, to, self.plan.options)
        held.trace.remarks.append(remark)
        self._conclude_with(paused, built, held)

    def at_end(self, paused: PausedProgram) -> None:
        self._conclude_with(paused, *self.graph_without_backward(paused, self.plan.options.to))

    def graph_without_backward(self, paused: PausedProgram, to: Sequence[str]) -> tuple[TraceBuilder, HeldGraph]:
        """For a script that has ended with no backward call. Raises UnknownNameError if the root names nothing."""
        to = to or ["loss"]
        built, held = hold_graph(paused, to, self.plan.options)
        held.trace.remarks.append(f"The script ended without a backward call, so the root is {', '.join(to)}.")
        return built, held

    def go_on(self, calls: int) -> NoReturn:
        """From the call at which the shell stays, to the one that `--step` would now have to name."""
        self.calls += self.skipped
        self.plan.options.step = self.calls + calls
        self.skipped = self._passed = 0
        self.held = self.paused = None
        self.remarks.clear()
        raise _GoOn

    def stop_at_next_call(self) -> None:
        self.plan.options.step = self.calls + 1

    def last_look(self, paused: PausedProgram, error: BaseException | None = None) -> None:
        """The program has ended or died, and its variables may still explain something."""
        if self.plan.checker is not None:
            checked = self._begin(paused, paused.build((), LiveGraph()))
            self._judge(checked, error)

    def _graph_if_it_counts(self, paused: PausedProgram, names: list[str]) -> tuple[TraceBuilder, HeldGraph] | None:
        """A call does not count if --to is not bound yet, or if it is an autograd.grad that misses the sources."""
        try:
            built, held = hold_graph(paused, self.plan.options.to, self.plan.options)
            for name in names[len(self.plan.options.to) :]:
                if held.trace.tensors[held.inquiry().source(name.replace("#*", "#-1"))].node is None:
                    raise UnknownNameError(f"No call of autograd.grad or backward in the script reaches '{name}'.")
        except UnknownNameError as error:
            self.unbound, self._passed = error, self._passed + 1
            may_come = all(may_yet_be_bound(name, self.session.forward.positions) for name in names)
            if paused.is_model or self._passed > _MOST_CALLS_PASSED or not may_come:
                raise
            return None
        self.unbound = None
        return built, held

    def _leads_up_to_verdict(self) -> bool:
        plan, options = self.plan, self.plan.options
        is_judged = plan.checker is not None and plan.stops_before_backward and not plan.stays
        return is_judged and not options.to and options.step - self.calls <= _CALLS_JUDGED_BEFORE

    def _is_skipped_by_scaler(self, paused: PausedProgram, held: HeldGraph) -> bool:
        """Its scale starts too high on purpose. A NaN that is there without the scale too is the user's to see."""
        is_first = self.plan.stops_before_backward and self.plan.options.step == 1
        if not is_first or paused.scale <= 1 or not held.has_graph or is_distributed():
            return False
        return held.overflows(1.0) and not held.overflows(1 / paused.scale)

    def _conclude_with(self, paused: PausedProgram, built: TraceBuilder, held: HeldGraph) -> None:
        if self.plan.stays:  # each question takes a graph of its own
            self.paused, self.held = paused, held
            return self._finish()
        held.disposable = not self.plan.in_users_program
        self.prepare_answer(paused, built, held)
        if self.plan.checker is None:
            built.origins.clear()  # nothing more will be named, which makes room for the gradients
            built.calls.clear()
            self.session.forward.forget_names()
        return self._finish()

    def prepare_answer(self, paused: PausedProgram, built: TraceBuilder, held: HeldGraph) -> None:
        """Makes this the graph that is `held`, with its edits, and judges it if the plan has rules."""
        if self.plan.checker is None:
            self._hold(held)
        else:
            self._examine(paused, built, held, users_call=False)
        if self.plan.stops_before_backward and not paused.call.accumulate_grad and not self.plan.options.to:
            held.trace.remarks.append(
                f"The backward call is autograd.grad at {paused.where.site.location}. --step picks a later one."
            )

    def _hold(self, held: HeldGraph) -> None:
        """While several calls are watched, an edit that does not match may belong to another of them."""
        plan = self.plan
        is_for_questions = plan.stops_before_backward or plan.in_users_program
        if is_for_questions:
            self.held = held
        try:
            if plan.options.edits:
                held.edits = plan_edits(Resolver(held.trace, self.remarks, held.snapshot.look_up), plan.options.edits)
                self.edited = held.trace
        except GradtraceError as error:
            if is_for_questions:
                raise
            self.unmatched = error

    def _run_plain(self, paused: PausedProgram) -> Any:
        # A tensor that gradtrace made require grad can be behind the losses of several steps.
        keep_graph = paused.call.keep_graph or bool(self.session.forward.promoted)
        try:
            return self.session.run_backward(replace(paused.user_call, keep_graph=keep_graph), paused.where)
        except Exception as error:
            raise UsersError from error

    def _examine(self, paused: PausedProgram, built: TraceBuilder, held: HeldGraph, users_call: bool) -> Any:
        """Measure the program's own call, or else a pass of gradtrace's, and show it to the rules."""
        is_on_the_way = users_call and self.plan.stops_before_backward  # to the call that is asked about
        if not is_on_the_way:
            self._hold(held)
        checked, recorder = self._begin(paused, built), held.recorder()
        checked.nodes_run, checked.is_users = recorder.ran, users_call
        recorder.meter.sketching = self.plan.stops_before_backward
        recorder.after_node = [partial(see, checked) for see in self.session.subscribers.of(Events.after_node)]
        keep_graph = self.plan.keep_graph or (is_on_the_way and bool(self.session.forward.promoted))
        call, result = replace(paused.user_call, keep_graph=paused.user_call.keep_graph or keep_graph), None
        try:
            if users_call:
                checked.seen.asked = [built.index_of(tensor) for tensor in call.inputs] or None
                run = partial(self.session.run_backward, call, paused.where)
                result = held.measure(recorder, run, replace(call, seeds=paused.call.seeds))
            elif held.has_graph:
                held.measure_alone(recorder)
        except Exception as error:
            self._backward_failed(checked, held, error)
        else:
            checked.seen.ran = held.has_graph
            self._judge(checked)
        return result

    def _backward_failed(self, checked: CheckedCall, held: HeldGraph, error: Exception) -> None:
        if is_from_our_hook(error, self.session.forward.positions):
            raise error
        if checked.is_users and self.plan.stops_before_backward:  # before the call that is asked about
            raise UsersError from error
        is_explained = self._judge(checked, error if checked.is_users else error.__cause__ or error)
        if self.plan.stops_before_backward and isinstance(error, TargetError):
            held.trace.remarks.append(f"{str(error).splitlines()[0]} The gradients past that point are missing.")
            return
        if is_explained and not self.plan.stays:
            at = checked.where.site.location
            self.crash = TargetError(last_words(error), at.file if at else None, at.line if at else None)
            self._finish()
        if checked.is_users:
            raise UsersError from error
        if not is_explained:
            raise error

    def _begin(self, paused: PausedProgram, built: TraceBuilder) -> CheckedCall:
        checked = CheckedCall(Backward(built.trace, scale=paused.scale), built, paused.user_call, paused.where)
        for evidence in self.session.subscribers.tell(Events.before_backward, checked):
            checked.seen.evidence += evidence
        return checked

    def _judge(self, checked: CheckedCall, error: BaseException | None = None) -> bool:
        """Gives whether the rules have explained a crash."""
        seen, checker, why = checked.seen, self.plan.checker, self.plan.why
        assert checker is not None
        seen.error = None if error is None else describe_error(error)
        for evidence in self.session.subscribers.tell(Events.after_backward, checked):
            seen.evidence += evidence
        checker.add_backward(seen)
        if why is not None:
            why.observe(seen, Resolver(seen.trace, self.remarks, checked.built.snapshot.look_up))
        for remark in seen.trace.remarks:
            self.remarks.add(remark)
        return checker.crash_explained
