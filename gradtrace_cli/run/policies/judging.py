"""How `check` and `why` run: the script trains, and the rules see each backward call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradtrace_cli.capture.session import ProbeMaker
from gradtrace_cli.findings.timeline import USUAL_CALLS, Timeline
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.names.spelling import Purpose
from gradtrace_cli.run.examiner import Examined, Examiner
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.policies.base import CommandPolicy, UsersError, apply_edits, probes_of, run_unseen
from gradtrace_cli.run.roots import Graph
from gradtrace_cli.run.state import RunState
from gradtrace_cli.targets.tracebacks import last_words

_FEWEST_STEPS = 3
_MOST_CALLS = 400  # three steps of 128 micro-batches


class Judging(CommandPolicy):
    """Judges one call after another, until it has seen enough or a NaN, after which all else is its echo."""

    def __init__(self, state: RunState, finish: Callable[[], None], calls: float | None = None) -> None:
        """`calls` is how many to see, and may be infinite. By default they are enough for some optimizer steps."""
        super().__init__(state, finish)
        assert state.checker is not None
        self._checker, self._calls = state.checker, calls

    def probes(self) -> list[ProbeMaker]:
        why = self.state.why
        return probes_of(self.state, [*self._roots_to_hold(), *([(why.name, Purpose.FOLLOW)] if why else [])])

    def at_backward(self, paused: PausedProgram) -> Any:
        graph = self._graph_if_it_counts(paused)
        if graph is None:
            return run_unseen(paused)
        self.state.calls += 1
        if self.state.options.to:  # the script's own call starts from another root
            self._judge_own_pass(paused, graph)
            result = run_unseen(paused)
        else:
            result = self._judge_users_call(paused, graph)
        if self._has_seen_enough():
            self._finish()
        return result

    def at_root(self, paused: PausedProgram, graph: Graph) -> None:
        graph.held.disposable = True
        self._judge_own_pass(paused, graph)
        self._finish()

    def at_last_line(self, paused: PausedProgram) -> None:
        if self.state.calls:
            self.state.ended = True
            Examiner(paused, self.state).last_look()
            self._finish()

    def at_death(self, paused: PausedProgram, error: BaseException | None) -> None:
        Examiner(paused, self.state).last_look(error)
        self._finish()

    def _judge_users_call(self, paused: PausedProgram, graph: Graph) -> Any:
        self._try_edits(graph)
        examined = Examiner(paused, self.state).users_call(graph)
        if examined.error is not None:
            self._finish_if_explained(paused, examined)
            raise UsersError from examined.error
        return examined.result

    def _judge_own_pass(self, paused: PausedProgram, graph: Graph) -> None:
        self._try_edits(graph)
        examined = Examiner(paused, self.state).own_pass(graph)
        if examined.error is not None:
            self._finish_if_explained(paused, examined)
            raise examined.error

    def _finish_if_explained(self, paused: PausedProgram, examined: Examined) -> None:
        if examined.error is not None and examined.is_explained:
            at = paused.where.site.location
            self.state.failure = TargetError(
                last_words(examined.error), at.file if at else None, at.line if at else None
            )
            self._finish()

    def _try_edits(self, graph: Graph) -> None:
        try:
            apply_edits(graph.held, self.state)
        except GradtraceError as error:  # it may belong to another of the calls
            self.state.unmatched = error

    def _has_seen_enough(self) -> bool:
        timeline = self._checker.timeline
        if self._checker.saw_nonfinite:
            return True
        if self._calls is not None:
            return timeline.calls == self._calls
        return timeline.calls >= (_MOST_CALLS if _awaits_steps(timeline) else USUAL_CALLS)


def _awaits_steps(timeline: Timeline) -> bool:
    """Gradients reach an optimizer that has yet to make its first few steps, as under accumulation."""
    is_fed = any(map(timeline.is_fed, timeline.optimizers.values()))
    return is_fed and max(timeline.stepped.values(), default=0) < _FEWEST_STEPS
