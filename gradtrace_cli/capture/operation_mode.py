"""Runs each torch call of the program, and shows it to the probes before and after."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from gradtrace_cli.capture.deep_graphs import NODES_PER_BREAK, break_recursion_at, next_gap
from gradtrace_cli.capture.events import Events, OperationCall, Subscribers
from gradtrace_cli.capture.forward import Forward
from gradtrace_cli.capture.operations import Operation, Role, describe_function
from gradtrace_cli.capture.records import ModuleCall, Origin
from gradtrace_cli.model.collector import CollectorAllowance
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import grad_fn_of, is_transforming

_is_compiling = torch.compiler.is_compiling
_COMPUTE, _IGNORE = Role.COMPUTE, Role.IGNORE  # an enum's members are slow to look up
_OBJECTS_PER_OPERATION = 8  # about how many are kept


class ThreadState(threading.local):
    """What one thread of the program is in the middle of."""

    origin: Origin | None = None  # of the operation that is running
    call: ModuleCall | None = None
    in_own_work = False


class Listening(Protocol):
    """What the mode needs of its session."""

    subscribers: Subscribers
    forward: Forward
    thread: ThreadState
    pinned: CodePosition | None
    is_paused: bool
    is_deaf: bool


class OperationMode(TorchFunctionMode):
    """The torch function mode of a session. All of it runs for every operation, so it is written to be quick."""

    def __init__(self, session: Listening) -> None:
        super().__init__()
        self.allowance = CollectorAllowance()
        self._session = session
        self._operations: dict[object, Operation] = {}
        self._preparing = session.subscribers.of(Events.prepare_operation)
        self._following = session.subscribers.of(Events.after_operation)
        self._until_break = next_gap()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_compiling() or self._session.is_paused or self._session.is_deaf:
            return func(*args, **kwargs)
        operation = self._operations.get(func)
        if operation is None:
            operation = self._operations[func] = describe_function(func)
        if operation.role is _IGNORE:
            return func(*args, **kwargs)
        return self.run_operation(operation, func, args, kwargs, sys._getframe(1))

    def run_operation(
        self, operation: Operation, function: Callable[..., Any], args: Sequence[Any], kwargs: Any, frame: FrameType
    ) -> Any:
        session = self._session
        thread, forward = session.thread, session.forward
        session.is_paused = True  # as `Session.paused` does, which is too slow to enter for every operation
        try:
            module_call, computes = thread.call, operation.role is _COMPUTE
            where = session.pinned or forward.bindings.advance(frame, module_call)
            origin = thread.origin = Origin(where, module_call, forward.backward_calls)
            call = OperationCall(operation, function, args, kwargs, origin, frame)
            if not computes and not is_transforming():
                session.subscribers.tell(Events.before_special, call)
            for prepare in self._preparing:
                prepare(call)
            try:
                call.result = call.function(*call.args, **call.kwargs)
            except RuntimeError:
                session.subscribers.tell(Events.operation_failed, call)
                raise
            if computes:
                self.operation_done(call)
            return call.result
        finally:
            session.is_paused = False
            thread.origin = None

    def operation_done(self, call: OperationCall) -> None:
        if is_transforming():
            return
        self._until_break -= 1
        if self._until_break <= 0:
            self._allow_for_growth(call)
        for follow in self._following:
            try:
                follow(call)
            except Exception as error:  # an odd tensor subclass must not stop the user's program
                self._session.forward.remarks.add(
                    f"A value could not be followed through {call.operation.name} at {call.origin.where.site.location} "
                    f"({type(error).__name__}). Gradients are unaffected, but a fault there may be missed."
                )

    def _allow_for_growth(self, call: OperationCall) -> None:
        """A long graph must not overflow the stack when freed, nor keep the collector busy."""
        self._until_break = next_gap()
        for output in call.outputs:
            break_recursion_at(grad_fn_of(output))
        if torch.is_grad_enabled():
            self.allowance.grant(NODES_PER_BREAK * _OBJECTS_PER_OPERATION)
