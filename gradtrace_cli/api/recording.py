"""Watches a block of the user's own code, and puts everything back afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.observer import ValueChecks
from gradtrace_cli.capture.requested_names import Purpose
from gradtrace_cli.capture.session import Session
from gradtrace_cli.findings.ignoring import apply_ignores, parse_ignore
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.model.spelling import Variable
from gradtrace_cli.model.trace import MOST_NODES, Trace
from gradtrace_cli.queries.common.edits import parse_edit, plan_edits
from gradtrace_cli.replay.paused import PausedProgram
from gradtrace_cli.replay.subject import LiveSubject
from gradtrace_cli.replay.watch import Watch
from gradtrace_cli.report.findings import FindingsReport, describe_watch
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.torch_compat.engine import BackwardCall


class Recording:
    def __init__(
        self,
        watched: Sequence[nn.Module | torch.optim.Optimizer],
        inputs: Sequence[str] = (),
        edits: Sequence[str] = (),
        keep_graph: bool = True,
        value_checks: ValueChecks = "risky",
        max_nodes: int = MOST_NODES,
    ) -> None:
        for item in watched:
            if not isinstance(item, (nn.Module, torch.optim.Optimizer)):
                raise TypeError(f"Expected models and optimizers, and got a {type(item).__name__}.")
        self._edits = [parse_edit(text) for text in edits]
        self._keep_graph, self._max_nodes = keep_graph, max_nodes
        self._session = Session(self._on_backward, value_checks)
        self._session.models = [item for item in watched if isinstance(item, nn.Module)]
        self._watch = Watch(self._session)
        self._latest: LiveSubject | None = None
        self._entered_from: FrameType | None = None
        self._steps_at_backward = 0
        self._used = False
        for optimizer in watched:
            if isinstance(optimizer, torch.optim.Optimizer):
                self._session.optimizers.adopt(optimizer)
        for name in inputs:
            self._session.want(name, Purpose.DIFFERENTIATE)

    def start(self, frame: FrameType) -> None:
        if self._used:
            raise GradtraceError("A trace is for one block. Call gt.trace again for another.")
        self._used, self._entered_from = True, frame
        self._session.__enter__()

    def stop(self, error: BaseException | None, loss: Tensor | None = None, by_name: bool = True) -> None:
        """With no backward call in the block, the root is the variable called loss, or else the one given."""
        session, frame, self._entered_from = self._session, self._entered_from, None
        try:
            with session.own_work():
                where, frames = session.observer.here(frame), session.positions.user_frames(frame)
                root = Scope.of_frames(frames[:1]).look_up(Variable("loss")) if by_name else loss
                if self._latest is None and error is None and isinstance(root, Tensor):
                    paused = self._moment(BackwardCall((root,), (torch.ones_like(root),)), where, frames)
                    subject = self._subject(paused)
                    subject.trace.note(
                        "The block made no backward call, so gradtrace ran one from loss, changing no .grad."
                    )
                    self._watch.own_backward(paused, subject)
                elif isinstance(error, Exception) and not self._watch.judge.crash_explained:
                    paused = self._moment(BackwardCall((), ()), where, frames)
                    self._watch.last_look(paused, paused.subject(paused.snapshot()), error)
        except TargetError:
            if not self._watch.judge.crash_explained:
                raise
        finally:
            promoted = [note.tensor for note in session.observer.wanted.promoted]
            session.__exit__(None, None, None)
            for tensor in promoted:
                if tensor is not None and tensor.is_leaf:
                    tensor.requires_grad_(False).grad = None

    def _moment(self, call: BackwardCall, where: CodePosition, frames: list[FrameType]) -> PausedProgram:
        return PausedProgram(self._session, call, where, Scope.of_frames(frames).frozen(without=self), frames)

    def _subject(self, paused: PausedProgram) -> LiveSubject:
        subject = self._latest = paused.subject(paused.snapshot(self._max_nodes))
        subject.passes.edits = plan_edits(subject.resolver, self._edits)
        self._steps_at_backward = self._watch.judge.steps
        if self._watch.judge.calls:
            subject.trace.note(f"The block made {self._watch.judge.calls + 1} backward calls. This is the last.")
        return subject

    def _on_backward(self, call: BackwardCall, where: CodePosition, frames: list[FrameType]) -> Any:
        paused = self._moment(call, where, frames)
        return self._watch.backward(paused, self._subject(paused), self._keep_graph)

    @property
    def crash_explained(self) -> bool:
        return self._watch.judge.crash_explained

    @property
    def saw_backward(self) -> bool:
        return self._latest is not None

    def check(self, ignore: Iterable[str] = ()) -> FindingsReport:
        """The findings of `gradtrace check`, for what ran in the block."""
        judge = self._watch.judge
        ignores = [parse_ignore(text) for text in ([ignore] if isinstance(ignore, str) else ignore)]
        trace = self._latest.trace if self._latest else Trace()
        return FindingsReport(trace, apply_ignores(judge.findings(), ignores), describe_watch(judge.calls, judge.steps))
