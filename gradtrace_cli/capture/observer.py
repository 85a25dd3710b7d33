"""Sees every torch operation of the forward pass and tells the recorders about it. It changes no result."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtrace_cli.capture.bindings import Bindings
from gradtrace_cli.capture.cuts import Cuts
from gradtrace_cli.capture.lineage import Lineage
from gradtrace_cli.capture.operations import Operation, Role, describe_function
from gradtrace_cli.capture.records import HOOKED_KEY, ModuleCall, NodeMetadata, Origin, TensorRecords, tensors_in
from gradtrace_cli.capture.requested_names import Wanted
from gradtrace_cli.capture.values import Values
from gradtrace_cli.capture.writes import Writes
from gradtrace_cli.source.positions import CodePosition, Positions
from gradtrace_cli.torch_compat.tensors import grad_fn_of, in_backward, is_transforming, mode_lifted, modes_disabled

ValueChecks = Literal["none", "risky", "all"]

_is_compiling = torch.compiler.is_compiling


class _ThreadState(threading.local):
    origin: Origin | None = None
    call: ModuleCall | None = None


class Observer(TorchFunctionMode):
    def __init__(self, positions: Positions, value_checks: ValueChecks, remark: Callable[[str], None]) -> None:
        super().__init__()
        self.positions = positions
        self.records = TensorRecords()
        self.bindings = Bindings(positions, self.records)
        self.lineage = Lineage(self.records)
        self.cuts = Cuts(positions, self.records, self.lineage)
        self.values = None if value_checks == "none" else Values(self.records, value_checks == "all")
        self.writes = Writes()
        self.wanted = Wanted(self.records, self.lineage)
        self.remark = remark

        self.thread = _ThreadState()
        self.owner = threading.get_ident()
        self.busy = False  # inside an operation, an optimizer step, backward, or gradtrace's own work
        self.step = 0
        self.built_at: dict[int, CodePosition] = {}  # by id, for torch's own layers
        self.pinned: CodePosition | None = None  # the original source line, while an exported program runs
        self.backward_origin: Origin | None = None  # the engine's own threads have no user frames
        self.failed: tuple[Operation, Tensor, CodePosition] | None = None  # the last operation to raise
        self.grad_reads: dict[CodePosition, tuple[NodeMetadata, int]] = {}  # non-leaves whose .grad was read
        self.adapt: Callable[..., tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]] | None = None  # --device
        self._operations: dict[object, Operation] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_compiling() or self.busy:
            return func(*args, **kwargs)
        operation = self._operations.get(func)
        if operation is None:
            operation = self._operations[func] = describe_function(func)
        if operation.role is Role.IGNORE or operation.role is Role.ENGINE:
            return func(*args, **kwargs)
        return self._run(operation, func, args, kwargs, sys._getframe(1))

    @property
    def listening(self) -> bool:
        return not (_is_compiling() or self.busy) and threading.get_ident() == self.owner

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Whatever runs inside is not observed."""
        busy, self.busy = self.busy, True
        try:
            with mode_lifted(self):
                yield
        finally:
            self.busy = busy

    def as_operation(
        self, operation: Operation, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Observe, as one operation, a call that never reaches a torch function mode."""
        if not self.listening:
            return function(*args, **kwargs)
        with mode_lifted(self):
            return self._run(operation, function, args, kwargs, sys._getframe(1))

    def here(self, frame: FrameType | None = None) -> CodePosition:
        """Where the user's code is, for callers outside an operation."""
        frame = frame or sys._getframe(1)
        if threading.get_ident() != self.owner:
            return self.positions.locate(frame)
        with modes_disabled():
            return self.pinned or self.bindings.advance(frame, self.thread.call)

    def origin_of_new_node(self) -> Origin:
        return self.thread.origin if self.thread.origin is not None else self._origin_outside_operation()

    def _origin_outside_operation(self) -> Origin:
        if self.backward_origin is not None and in_backward():
            return self.backward_origin
        return Origin(self.positions.locate(sys._getframe(1)), self.thread.call, self.step)

    def _run(
        self,
        operation: Operation,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType,
    ) -> Any:
        thread = self.thread
        call = thread.call
        self.busy = True
        try:
            origin = thread.origin = Origin(self.pinned or self.bindings.advance(frame, call), call, self.step)
            if self.adapt is not None:
                function, args, kwargs = self.adapt(operation, function, args, kwargs)
            if operation.role is not Role.COMPUTE:
                self._before_special(operation, args, origin.where, frame)
            try:
                if self.wanted.promoted:
                    result = self.wanted.shielded(operation, function, args, kwargs)
                else:
                    result = function(*args, **kwargs)
            except RuntimeError:
                self.failed = (operation, args[0], origin.where) if args and isinstance(args[0], Tensor) else None
                raise
            if operation.role is Role.COMPUTE and (
                kwargs or not self._is_routine(operation, args, result, origin.where)
            ):
                self.account(operation, args, kwargs, result, origin, frame)
            return result
        finally:
            self.busy = False
            thread.origin = None

    def _is_routine(self, operation: Operation, args: Sequence[Any], result: object, where: CodePosition) -> bool:
        """Most operations only extend the graph, from operands with nothing to them. This spots those cheaply."""
        if operation.in_place or type(result) is not Tensor or result.grad_fn is None:
            return False
        if self.values is not None and (self.values.everything or operation.risky):
            return False
        records = self.records.by_id
        for operand in args:
            record = records.get(id(operand))
            if isinstance(operand, (list, tuple)) if record is None else (record.cuts or record.poison):
                return False
        return not self.wanted.watches_operations and not self.cuts.escapes.may_reach(where)

    def account(
        self,
        operation: Operation,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: object,
        origin: Origin,
        frame: FrameType | None,
    ) -> None:
        """Take record of an operation that has run."""
        try:
            written = bool(args) and (operation.in_place or kwargs.get("inplace") is True)
            outputs = [result] if type(result) is Tensor else list(tensors_in(args[0] if written else result))
            if not outputs or is_transforming():
                return
            if written or kwargs.get("out") is not None:
                written = True
                # `inplace=True` is set where a layer is built, and not where it is called.
                built_at = self.built_at.get(id(origin.call.module)) if origin.call and kwargs.get("inplace") else None
                for output in outputs:
                    self._wrote(
                        output,
                        f"{operation.name} with inplace=True" if kwargs.get("inplace") else operation.name,
                        built_at or origin.where,
                    )
            elif operation.name.startswith("embedding") and (kwargs.get("max_norm") is not None):
                self._wrote(args[1], "embedding with max_norm", origin.where)
            read = args if operation.reads is None else args[operation.reads]
            inputs = [*tensors_in(read), *tensors_in(kwargs)] if kwargs else list(tensors_in(read))
            self.cuts.computed(operation, inputs, outputs, written, origin, frame)
            if self.values is not None:
                self.values.computed(operation, [*args, *kwargs.values()], inputs, outputs, origin)
            if self.wanted.watches_operations:
                self.wanted.see_operation(operation, inputs, outputs, origin.where)
        except Exception as error:  # an odd tensor subclass must not stop the user's program
            self.remark(
                f"A value could not be followed through {operation.name} at {origin.where.site.location} "
                f"({type(error).__name__}). Gradients are unaffected, but a cut there may be missed."
            )

    def _wrote(self, tensor: Tensor, how: str, where: CodePosition) -> None:
        self.writes.record(tensor, how, where)
        record = self.records.get(tensor)
        if record is not None:
            record = record.alias_of or record
            function = where.library.code.co_name if where.library else ""
            record.loaded |= function == "_load_from_state_dict"
            record.written_at = where

    def _before_special(self, operation: Operation, args: Sequence[Any], where: CodePosition, frame: FrameType) -> None:
        role = operation.role
        if role is Role.GRAD_MODE:
            if not args[0] and torch.is_grad_enabled():
                self.cuts.grad_mode_goes_off(frame, where)
            return
        tensor = args[0]
        if not isinstance(tensor, Tensor) or is_transforming():
            return
        node = grad_fn_of(tensor) if role in (Role.READ_GRAD, Role.NEEDS_HISTORY) else None
        if role is Role.ESCAPE:
            self.cuts.escaped(operation, tensor, where)
        elif role is Role.SET_DATA and isinstance(args[1], Tensor):
            self.cuts.overwritten(tensor, args[1], where)
        elif role is Role.DETACH_IN_PLACE and self.records.has_history(tensor):
            self.lineage.mark(tensor, self.lineage.cut("detach", ".detach_()", where, where, [tensor]), where)
        elif role is Role.SET_REQUIRES_GRAD:
            wanted = args[1] if len(args) > 1 else True
            record = self.records.of(tensor, where)
            if not wanted and tensor.requires_grad:
                record.frozen_at = where
            elif wanted and not isinstance(tensor, torch.nn.Parameter) and tensor.is_leaf and record.cuts:
                record.where = where  # the line that made a new leaf of a value with a past
        elif role is Role.NEEDS_HISTORY and node is not None:
            node.metadata[HOOKED_KEY] = True
        elif role is Role.READ_GRAD and node is not None and not tensor.retains_grad and where.library is None:
            self.grad_reads[where] = (node.metadata, tensor.output_nr)
