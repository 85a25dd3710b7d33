"""Watches a block of the user's own code, and puts everything back afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.events import Events
from gradtrace_cli.capture.probes.tracing.promotions import Promotions
from gradtrace_cli.findings.checker import Checker, describe_coverage
from gradtrace_cli.findings.kinds import Ignore, parse_ignore
from gradtrace_cli.findings.rules import KINDS
from gradtrace_cli.findings.settings import project_ignores
from gradtrace_cli.model.edits import parse_edit
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import MOST_NODES, Finding, Trace
from gradtrace_cli.names.spelling import Variable
from gradtrace_cli.replay.held_graph import LiveInquiry
from gradtrace_cli.report.findings import FindingsReport, describe_watch
from gradtrace_cli.report.verdict import Verdict
from gradtrace_cli.run.examiner import Examiner
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.policies.tracing import Tracing
from gradtrace_cli.run.roots import hold_graph
from gradtrace_cli.run.sessions import session_under
from gradtrace_cli.run.state import RunState
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.targets.options import Invocation, RunOptions
from gradtrace_cli.torch_compat.engine import BackwardCall

_OWN_PASS = "The block made no backward call, so gradtrace ran one from loss, changing no .grad."
_STEPPED = "This needs the weights that backward used, and the optimizer has stepped. Ask before the step."


def state_for_a_block(edits: Sequence[str] = (), max_nodes: int = MOST_NODES) -> RunState:
    options = RunOptions(Invocation(""), edits=[parse_edit(text) for text in edits], most_nodes=max_nodes)
    return RunState(options, Checker(is_lazy=True))


class Recording:
    """What was seen of one block of the user's code, between `start` and `stop`."""

    def __init__(self, watched: Sequence[nn.Module | torch.optim.Optimizer], policy: Tracing) -> None:
        for item in watched:
            if not isinstance(item, (nn.Module, torch.optim.Optimizer)):
                raise TypeError(f"Expected models and optimizers, and got a {type(item).__name__}.")
        assert policy.state.checker is not None
        self._policy, self._state, self._checker = policy, policy.state, policy.state.checker
        self._session = session_under(policy)
        self._entered_from: FrameType | None = None
        self._used = False
        self._folder = Path()  # of the code that has the block, whose project's settings count
        forward = self._session.forward
        for item in watched:
            if isinstance(item, nn.Module):
                forward.models.append(item)
            else:
                forward.add_optimizer(item, forward.positions.top)

    def start(self, frame: FrameType) -> None:
        if self._used:
            raise GradtraceError("A trace is for one block. Call gt.trace again for another.")
        self._used, self._entered_from = True, frame
        if (file := Path(frame.f_code.co_filename)).is_file():  # a notebook's cell is none
            self._folder = file.absolute().parent
        self._session.__enter__()

    def stop(self, error: BaseException | None, loss: Tensor | None = None, by_name: bool = True) -> None:
        """With no backward call in the block, the root is the variable called loss, or else the one given."""
        session = self._session
        frame, self._entered_from = self._entered_from, None
        try:
            with session.own_work():
                where, frames = session.here(frame), session.forward.positions.user_frames(frame)
                paused = partial(PausedProgram, session, where=where, scope=Scope.of_frames(frames), frames=frames)
                root = Scope.of_frames(frames[:1]).look_up(Variable("loss")) if by_name else loss
                if self._state.held is None and error is None and isinstance(root, Tensor):
                    self._run_own_pass(paused(BackwardCall((root,), (torch.ones_like(root),))))
                elif isinstance(error, Exception) and not self.crash_explained:
                    Examiner(paused(BackwardCall((), ())), self._state).last_look(error)
            session.subscribers.tell(Events.sum_up, False)
        finally:
            promotions = session.probe(Promotions)
            promoted = promotions.leaves() if promotions else []
            session.__exit__()
            for tensor in promoted:
                tensor.requires_grad_(False).grad = None

    def _run_own_pass(self, paused: PausedProgram) -> None:
        graph = hold_graph(paused, (), self._state.options)
        graph.held.trace.remarks.append(_OWN_PASS)
        self._policy.at_root(paused, graph)

    @property
    def crash_explained(self) -> bool:
        return self._checker.crash_explained

    @property
    def saw_backward(self) -> bool:
        return self._state.held is not None

    def check(self, ignore: Iterable[str] = ()) -> FindingsReport:
        """The findings of `gradtrace check`, for what ran in the block."""
        ignores = [parse_ignore(text) for text in ([ignore] if isinstance(ignore, str) else ignore)]
        return self._report(self._checker.findings(), ignores)

    def _project_ignores(self) -> list[Ignore]:
        return project_ignores(self._folder, KINDS)

    def _report(self, findings: list[Finding], ignores: Sequence[Ignore] = ()) -> FindingsReport:
        held, timeline = self._state.held, self._checker.timeline
        trace, watched = held.trace if held else Trace(), describe_watch(timeline.calls, timeline.steps)
        remarks, unchecked = list(self._state.remarks), self._checker.unchecked()
        verdict = Verdict(trace, remarks, findings, watched, unchecked=unchecked)
        verdict.silence([*ignores, *self._project_ignores()], self._checker.names)
        return FindingsReport(verdict)

    def _inquiry(self, with_findings: bool) -> LiveInquiry:
        held, calls = self._state.held, self._state.calls
        if held is None:
            raise GradtraceError(
                "There is nothing to show: the block called no backward, and has no tensor called loss."
            )
        if not self._policy.keep_graph:
            held = replace(held, unusable="This needs the graph, and the trace was made with keep_graph=False.")
        elif self._checker.has_stepped_since_call:
            held = replace(held, unusable=_STEPPED)
        inquiry = held.inquiry()
        if with_findings:
            inquiry.trace.findings = self._checker.findings()
            inquiry.trace.about = {**inquiry.trace.about, **describe_coverage(self._checker.unchecked())}
        if calls > 1:
            inquiry.remarks.add(f"The block made {calls} backward calls. This is the last.")
        return inquiry
