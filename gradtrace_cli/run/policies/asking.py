"""How `leaves`, `paths`, `render` and the other questions run: up to one backward call, which is then held."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradtrace_cli.capture.session import ProbeMaker
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.names.spelling import Purpose
from gradtrace_cli.report.text import plural
from gradtrace_cli.run.examiner import Examiner
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.policies.base import (
    CommandPolicy,
    UsersError,
    apply_edits,
    must_keep_graph,
    probes_of,
    run_unseen,
)
from gradtrace_cli.run.roots import Graph, hold_graph
from gradtrace_cli.run.state import RunState
from gradtrace_cli.torch_compat.wrappers import is_distributed

# Faults such as a stale gradient show only over several calls, so those just before a judged one are judged too.
_CALLS_JUDGED_BEFORE = 9


class Asking(CommandPolicy):
    """Lets the calls before `--step` run, and stops before that one to answer a question."""

    _step_is_called = "--step"  # in a message

    def __init__(
        self, state: RunState, finish: Callable[[], None], sources: Sequence[str] = (), detailed: bool = False
    ) -> None:
        """`sources` are the names whose gradient is asked for. `detailed` is as in a `Question`."""
        super().__init__(state, finish)
        self._sources, self._detailed = sources, detailed
        self._skipped = 0  # calls passed over because GradScaler skips their step

    def probes(self) -> list[ProbeMaker]:
        differentiated = [*self._sources, *(edit.tensor for edit in self.state.options.edits)]
        names = [(name, Purpose.DIFFERENTIATE) for name in differentiated]
        return probes_of(self.state, [*names, *self._roots_to_hold()], detailed=self._detailed)

    def at_backward(self, paused: PausedProgram) -> Any:
        state = self.state
        is_due = state.calls + 1 >= state.options.step
        sources = () if paused.call.accumulate_grad else self._sources  # autograd.grad may be about something else
        if not (is_due or sources or state.options.to):  # it counts whatever its graph is, so that is not built
            state.calls += 1
            return self._on_the_way(paused, None)
        graph = self._graph_if_it_counts(paused, sources)
        if graph is None or self._is_skipped_by_scaler(paused, graph):
            return run_unseen(paused)
        state.calls += 1
        return self._at_due_call(paused, graph) if is_due else self._on_the_way(paused, graph)

    def at_root(self, paused: PausedProgram, graph: Graph) -> None:
        graph.held.disposable = True
        hold_for_questions(paused, graph, self.state)
        if self.state.checker is None:  # nothing more will be named, which makes room for the gradients
            graph.built.origins.clear()
            graph.built.calls.clear()
            paused.session.forward.forget_names()
        self._finish()

    def at_last_line(self, paused: PausedProgram) -> None:
        calls, step = self.state.calls, self.state.options.step
        if calls:
            ended = f"the script ended after {plural(calls, 'backward call')}"
            raise GradtraceError(f"{self._step_is_called} {step} was never reached: {ended}.")
        if self._skipped:
            raise GradtraceError("GradScaler skipped every step of the script, since its scaled gradients overflow.")

    def at_death(self, paused: PausedProgram, error: BaseException | None) -> None:
        """There is no graph to answer from."""

    def _at_due_call(self, paused: PausedProgram, graph: Graph) -> Any:
        self.at_root(paused, graph)

    def _on_the_way(self, paused: PausedProgram, graph: Graph | None) -> Any:
        state = self.state
        is_near = state.options.step - state.calls <= _CALLS_JUDGED_BEFORE
        if state.checker is None or state.options.to or not is_near:
            return run_unseen(paused)
        graph = graph or hold_graph(paused, (), state.options)
        examined = Examiner(paused, state, sketches=True).users_call(graph, must_keep_graph(paused))
        if examined.error is not None:
            raise UsersError from examined.error
        return examined.result

    def _is_skipped_by_scaler(self, paused: PausedProgram, graph: Graph) -> bool:
        """True if the gradients of a first call overflow only because of GradScaler's factor, which starts high."""
        held = graph.held
        may_be = self.state.options.step == 1 and paused.scale > 1 and held.has_graph and not is_distributed()
        if may_be and held.overflows(1.0) and not held.overflows(1 / paused.scale):
            self._skipped += 1
            return True
        if self._skipped:
            self.state.remarks.add(
                f"GradScaler skips the step of the first {plural(self._skipped, 'backward call')}, where the scaled "
                f"gradients overflow. This is call {self._skipped + 1}, the first that it uses."
            )
        return False


def hold_for_questions(paused: PausedProgram, graph: Graph, state: RunState) -> None:
    """Makes this the graph that is `held`, with its edits. If the state has a checker, the graph is judged too."""
    held = state.held = graph.held
    apply_edits(held, state)
    if state.checker is not None:
        examined = Examiner(paused, state, sketches=True).own_pass(graph)
        if isinstance(examined.error, TargetError):
            held.trace.remarks.append(
                f"{str(examined.error).splitlines()[0]} The gradients past that point are missing."
            )
        elif examined.error is not None and not examined.is_explained:
            raise examined.error
    if not paused.call.accumulate_grad and not state.options.to:
        held.trace.remarks.append(
            f"The backward call is autograd.grad at {paused.where.site.location}. Use --step to pick a later one."
        )
