"""How `shell` runs: the script waits at a backward call for as long as there are questions, and may then go on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from gradtrace_cli.capture.probes.tracing.integer_sources import IntegerSources
from gradtrace_cli.capture.session import ProbeMaker
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.policies.asking import Asking
from gradtrace_cli.run.policies.base import run_unseen
from gradtrace_cli.run.policies.waiting_script import WaitingScript
from gradtrace_cli.run.roots import Graph
from gradtrace_cli.run.state import RunState


class _GoOn(BaseException):
    """Leaves the shell's questions, and lets the backward call that was waiting run."""


class Waiting(Asking):
    """As `Asking`, but each question takes a graph of its own from the `script`."""

    _step_is_called = "Call"

    def __init__(self, state: RunState, finish: Callable[[], None], sources: Sequence[str]) -> None:
        super().__init__(state, finish, sources, detailed=True)
        assert state.checker is not None
        state.checker.see_no_training()
        self.script: WaitingScript | None = None  # while it waits

    def probes(self) -> list[ProbeMaker]:
        return [*super().probes(), IntegerSources]

    def at_root(self, paused: PausedProgram, graph: Graph) -> None:
        state = self.state
        state.options.step = max(state.calls, 1)  # Ctrl-C may have stopped it before the call that was asked for
        state.held, self.script = graph.held, WaitingScript(paused, graph.held, state)
        self._finish()

    def go_on(self, calls: int) -> NoReturn:
        """From the call at which the script waits, to the one that `--step` would now have to name."""
        state = self.state
        state.calls += self._skipped
        state.options.step = state.calls + calls
        self._skipped = self._passed = 0
        state.held = self.script = None
        state.remarks.clear()
        raise _GoOn

    def stop_at_next_call(self) -> None:
        self.state.options.step = self.state.calls + 1

    def _at_due_call(self, paused: PausedProgram, graph: Graph) -> Any:
        with suppress(_GoOn):
            self.at_root(paused, graph)
        return run_unseen(paused)

    def _on_the_way(self, paused: PausedProgram, graph: Graph | None) -> Any:
        return run_unseen(paused)
