"""Measures one backward call with the probes looking on, and shows their evidence to the rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.events import CheckedCall, Events
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.roots import Graph
from gradtrace_cli.run.state import RunState
from gradtrace_cli.targets.tracebacks import is_from_our_hook
from gradtrace_cli.torch_compat.errors import describe_error


class Examined(NamedTuple):
    """How a backward pass went."""

    result: Any = None
    error: Exception | None = None
    is_explained: bool = False  # a rule has found the cause of the error


class Examiner:
    """Judges the program where it is paused. The findings go to the state's checker."""

    def __init__(self, paused: PausedProgram, state: RunState, sketches: bool = False) -> None:
        """With `sketches`, large gradients are kept in a form that `diff` can compare."""
        assert state.checker is not None
        self._paused, self._state, self._checker, self._sketches = paused, state, state.checker, sketches
        self._session = paused.session

    def users_call(self, graph: Graph, keep_graph: bool = False) -> Examined:
        """Runs the program's own call."""
        paused = self._paused
        call = replace(paused.user_call, keep_graph=paused.user_call.keep_graph or keep_graph)

        def measure(checked: CheckedCall, recorder: Any) -> Any:
            checked.seen.asked = [graph.built.index_of(tensor) for tensor in call.inputs] or None
            run = partial(self._session.run_backward, call, paused.where)
            return graph.held.measure(recorder, run, replace(call, seeds=paused.call.seeds))

        return self._examine(graph, measure, is_users=True)

    def own_pass(self, graph: Graph) -> Examined:
        """Runs a pass of gradtrace's, which changes nothing in the program."""

        def measure(checked: CheckedCall, recorder: Any) -> None:
            if graph.held.has_graph:
                graph.held.measure_alone(recorder)

        return self._examine(graph, measure, is_users=False)

    def last_look(self, error: BaseException | None = None) -> None:
        """The program has ended or died, and its variables may still explain something."""
        self._judge(self._begin(self._paused.build((), LiveGraph())), error)

    def _examine(self, graph: Graph, measure: Callable[[CheckedCall, Any], Any], is_users: bool) -> Examined:
        checked, recorder = self._begin(graph.built), graph.held.recorder()
        checked.nodes_run, checked.is_users = recorder.ran, is_users
        recorder.meter.sketching = self._sketches
        recorder.after_node = [partial(see, checked) for see in self._session.subscribers.of(Events.after_node)]
        try:
            result = measure(checked, recorder)
        except Exception as error:
            if is_from_our_hook(error, self._session.forward.positions):
                raise
            # Our own pass wraps torch's error, whose text the rules read.
            self._judge(checked, error if is_users else error.__cause__ or error)
            return Examined(None, error, self._checker.crash_explained)
        checked.seen.ran = graph.held.has_graph
        self._judge(checked)
        return Examined(result)

    def _begin(self, built: TraceBuilder) -> CheckedCall:
        paused = self._paused
        checked = CheckedCall(Backward(built.trace, scale=paused.scale), built, paused.user_call, paused.where)
        for evidence in self._session.subscribers.tell(Events.before_backward, checked):
            checked.seen.evidence += evidence
        return checked

    def _judge(self, checked: CheckedCall, error: BaseException | None = None) -> None:
        seen, state = checked.seen, self._state
        seen.error = None if error is None else describe_error(error)
        for evidence in self._session.subscribers.tell(Events.after_backward, checked):
            seen.evidence += evidence
        self._checker.add_backward(seen)
        if state.why is not None:
            state.why.observe(seen, Resolver(seen.trace, state.remarks, checked.built.snapshot.look_up))
        for remark in seen.trace.remarks:
            state.remarks.add(remark)
