"""Installs some probes, tells them what the program does, and puts everything back at the end."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, ClassVar, TypeVar

import torch

from gradtrace_cli.capture.events import Events, Subscribers
from gradtrace_cli.capture.forward import Forward
from gradtrace_cli.capture.operation_mode import OperationMode, ThreadState
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import Origin, tensors_in
from gradtrace_cli.loop.events import CallKind, LoopSubscriber
from gradtrace_cli.loop.hooks import mute, subscribe
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.nodes import hooks_registered
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.stamps import NodeStamps
from gradtrace_cli.torch_compat.tensors import (
    AUTOGRAD,
    TRACING,
    ModeLifted,
    in_backward,
    is_stand_in,
    modes_disabled,
    push_mode,
    remove_mode,
)
from gradtrace_cli.torch_compat.wrappers import MODULE_MEMBERS

# Gets a backward call, its place and the user's frames, innermost first. It runs the call, or raises.
BackwardHandler = Callable[[BackwardCall, CodePosition, list[FrameType]], Any]
_is_compiling = torch.compiler.is_compiling
P = TypeVar("P", bound="Probe")


class Probe(Events):
    """An object that sees one kind of event. It writes to the session's `forward`, or gives evidence to the rules."""

    provides: ClassVar[tuple[type, ...]] = ()  # its kinds of evidence
    costly: ClassVar[bool] = False  # too slow for gt.trace
    lasts: ClassVar[bool] = False  # it is still told of the loop once the session has stepped back

    def __init__(self, session: Session) -> None:
        self.session, self.forward, self.records = session, session.forward, session.forward.records


ProbeMaker = Callable[["Session"], Probe]


class Session(LoopSubscriber):
    """A stretch of the program during which probes are installed. Each backward call that counts goes to a handler."""

    active: ClassVar[Session | None] = None

    def __init__(
        self,
        probes: Iterable[ProbeMaker],
        on_backward: BackwardHandler,
        emit: Callable[[object], None] = lambda _: None,
    ) -> None:
        """`emit` takes the evidence that arises between backward calls."""
        self.subscribers = Subscribers()
        self.forward = Forward(self.subscribers)
        self.thread = ThreadState()
        self.emit = emit
        self.pinned: CodePosition | None = None  # the original source line, while an exported program runs
        self.batched_backward: CodePosition | None = None  # a call under vmap, which cannot be measured
        self._on_backward = on_backward
        self._owner = threading.get_ident()
        self.is_paused = False  # changed only by `paused` and `stop_listening`
        self.is_over = False  # it has ended, or this is a process that the program has forked
        self.is_deaf = False  # it has stepped back, and no probe attends to operations
        self.has_stepped_back = False  # even if it has stepped in again
        self._far: Patches | None = None  # undoes `step_back`
        self._attending: set[Probe] = set()
        self._has_mode = True  # on torch's stack
        self.mode = OperationMode(self)
        self._patches = Patches()
        self._backward_origin: Origin | None = None  # the engine's own threads have no user frames
        self.probes = [make(self) for make in probes]
        for probe in self.probes:
            self.subscribers.add(probe)

    def probe(self, kind: type[P]) -> P | None:
        return next((probe for probe in self.probes if isinstance(probe, kind)), None)

    def __enter__(self) -> Session:
        if Session.active is not None:
            raise GradtraceError("gradtrace is already tracing. Traces cannot be nested.")
        for feature in (AUTOGRAD, TRACING, MODULE_MEMBERS):
            feature.require()
        with Patches() as patches:
            patches.set(Session, "active", self)
            self._stamps = NodeStamps(patches, self._origin_of_new_node)
            subscribe(patches, self, *self.probes)
            self.subscribers.tell(Events.install, patches)
            self.forward.hooks_at_start = hooks_registered()
            self.mode.__enter__()  # type: ignore[no-untyped-call]
            patches.callback(remove_mode, self.mode)
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop_listening()
        if self._far is not None:
            self._far.close()
        self._patches.close()
        self.mode.allowance.withdraw()
        self.forward.bindings.release()
        self.forward.records.clear()
        del self._on_backward, self.emit  # their owner holds the graph, and must not wait for the garbage collector

    def undo_at_exit(self, context: AbstractContextManager[object]) -> None:
        self._patches.enter_context(context)

    @property
    def listening(self) -> bool:
        return not (_is_compiling() or self.is_paused) and self.on_own_thread

    @property
    def on_own_thread(self) -> bool:
        return threading.get_ident() == self._owner

    def stop_listening(self) -> None:
        self.is_paused = self.is_over = True

    @property
    def is_far(self) -> bool:
        return self._far is not None

    def step_back(self) -> None:
        """From now on, only the probes that last are told anything, and backward calls just run.

        What the adapters have changed stays so, such as eager code. Call between two forward passes.
        """
        self._far = far = Patches()
        self.has_stepped_back = True
        self.subscribers.keep_only(far, [probe for probe in self.probes if probe.lasts])
        mute(far, *(probe for probe in self.probes if not probe.lasts))
        far.enter_context(self._stamps.resting())
        self.forward.bindings.release()
        self.settle_mode()

    def step_in(self) -> None:
        """Undoes `step_back`."""
        assert self._far is not None
        self._far.close()
        self._far = None
        self.settle_mode()

    def attend(self, probe: Probe, attends: bool = True) -> None:
        """Whether a probe that lasts is to see operations even if the session has stepped back."""
        if attends:
            self._attending.add(probe)
        else:
            self._attending.discard(probe)

    def settle_mode(self) -> None:
        """Takes the torch function mode away, or brings it back, as the probes need it.

        Inside an operation or `Tensor.backward`, torch has the mode in hand. It then stays, idle, until the next time.
        """
        is_wanted = not self.is_far or bool(self._attending)
        if is_wanted and not self._has_mode and self.on_own_thread:
            push_mode(self.mode)
            self._has_mode = True
        elif self._has_mode and not is_wanted and self.on_own_thread:
            self._has_mode = not remove_mode(self.mode)
        self.is_deaf = not (is_wanted and self._has_mode)

    @contextmanager
    def paused(self, paused: bool = True) -> Iterator[None]:
        """The one switch that keeps gradtrace from seeing itself. `paused(False)` listens again, inside a pause."""
        before, self.is_paused = self.is_paused, paused
        try:
            yield
        finally:
            self.is_paused = before

    def aside(self) -> AbstractContextManager[None]:
        """A pause in which torch runs as if there were no torch function mode."""
        return _Aside(self)

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """For gradtrace's own use of torch: its nodes get no origin, and its backward calls are not the user's."""
        before, self.thread.in_own_work = self.thread.in_own_work, True
        try:
            with self.aside(), self._stamps.resting():
                yield
        finally:
            self.thread.in_own_work = before

    def here(self, frame: FrameType | None = None) -> CodePosition:
        """Where the user's code is, for callers outside an operation."""
        frame = frame or sys._getframe(1)
        if self.is_deaf or threading.get_ident() != self._owner:
            return self.forward.positions.locate(frame)
        with modes_disabled():
            return self.pinned or self.forward.bindings.advance(frame, self.thread.call)

    def as_operation(self, operation: Operation, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Observe, as one operation, a call that never reaches a torch function mode."""
        if not self.listening:
            return function(*args, **kwargs)
        with ModeLifted(self.mode):
            if self.is_deaf:
                return function(*args, **kwargs)
            return self.mode.run_operation(operation, function, args, kwargs, sys._getframe(1))

    def run_backward(self, call: BackwardCall, where: CodePosition) -> Any:
        """Run the user's call. The nodes that create_graph makes belong to its line."""
        self.subscribers.tell(Events.before_engine, call, where)
        if not call.create_graph or self.is_far:
            return call.run()
        self._backward_origin = Origin(where, self.thread.call, self.forward.backward_calls)
        try:
            with self._stamps.resting(False):
                return call.run()
        finally:
            self._backward_origin = None

    def start_afresh(self) -> None:
        """From here on, `h#1` is the next value of h."""
        self.forward.bindings.start_afresh()
        self.forward.calls = []
        self.subscribers.tell(Events.start_afresh)
        self.mode.allowance.withdraw()

    def _origin_of_new_node(self) -> Origin:
        origin = self.thread.origin
        if origin is not None:
            return origin
        if self._backward_origin is not None and in_backward():
            return self._backward_origin
        return Origin(self.forward.positions.locate(sys._getframe(1)), self.thread.call, self.forward.backward_calls)

    def is_at_own_work(self) -> bool:
        return self.thread.in_own_work

    def make_backward_call(self, call: BackwardCall, kind: CallKind) -> Any:
        if kind is CallKind.TRANSFORMED and not any(map(is_stand_in, tensors_in(call.roots))):
            self.batched_backward = self.forward.positions.locate(sys._getframe())
        if kind in (CallKind.TRANSFORMED, CallKind.NESTED):
            return self._run_inner_call(call)
        where = self.here()
        if kind is CallKind.DERIVATIVE:
            with self.aside():
                result = self.run_backward(call, where)
                self.subscribers.tell(Events.derivative_returned, call, result, where)
            return result
        with self.own_work():
            if self.is_far:
                result = self.run_backward(call, where)
            else:
                result = self._on_backward(call, where, self.forward.positions.user_frames(sys._getframe()))
            self.forward.backward_calls += 1
            self.subscribers.tell(Events.backward_returned, call, result, where)
            self.start_afresh()
        return result

    def _run_inner_call(self, call: BackwardCall) -> Any:
        """One that torch makes for the program: under a transform, or inside another backward call."""
        result = call.run()
        if call.create_graph and self.listening and not in_backward():
            with self.aside():
                where = self.forward.positions.locate(sys._getframe())
                self.subscribers.tell(Events.derivative_returned, call, result, where)
        return result


class _Aside:
    """A class, since it is entered at every call of a model, and a generator is slower."""

    def __init__(self, session: Session) -> None:
        self._session, self._lifted = session, ModeLifted(session.mode)

    def __enter__(self) -> None:
        self._was_paused, self._session.is_paused = self._session.is_paused, True
        self._lifted.__enter__()

    def __exit__(self, *error: object) -> None:
        self._lifted.__exit__()
        self._session.is_paused = self._was_paused


def _leave_forked_child_alone() -> None:
    """A DataLoader worker inherits the patches, and has nothing to report."""
    if Session.active is not None:
        Session.active.stop_listening()
        if Session.active.forward.promoted:
            torch.set_grad_enabled(False)  # a worker cannot send what was computed from a promoted tensor


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child_alone)
