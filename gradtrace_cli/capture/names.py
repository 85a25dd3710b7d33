"""Learns the user's names for tensors by reading their variables between operations.

The bytecode says which variables may have been assigned since the last operation, and only those are read. So a
name is given to the tensor that the variable really held, whatever form the assignment took.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Protocol

from torch import Tensor, nn

from gradtrace_cli.capture.records import NAMES_KEY, ModuleCall, NodeMetadata, TensorRecord, TensorRecords, next_order
from gradtrace_cli.source.positions import Code, CodePosition, Positions
from gradtrace_cli.torch_compat.tensors import base_of, is_stand_in, version_of

# What a value is bound to: a function's variable and whether it came as an argument, or the result of a module.
# A function inside a model file has only a name.
Owner = tuple[Code | str, str, bool] | ModuleCall
Binding = tuple[int, Owner, NodeMetadata | TensorRecord, int]


class _Running:
    """A user frame. It is held until the next operation after it returns, to read its last assignments."""

    __slots__ = ("caller", "code", "frame", "module_call", "offset", "seen")

    def __init__(self, frame: FrameType, code: Code, caller: CodePosition, module_call: ModuleCall | None) -> None:
        self.module_call = module_call  # the one that it runs inside
        self.frame = frame
        self.code = code
        self.caller = caller
        self.offset = -1
        self.seen: dict[str, tuple[int, int]] = {}


class Listeners(Protocol):
    """The probes' methods that are told of the user's frames and variables."""

    see_frame: list[Callable[[FrameType], None]]
    see_variable: list[Callable[[str, str, Tensor], None]]


class Bindings:
    """The record of which tensor each of the user's variables held, and each module call returned."""

    def __init__(self, positions: Positions, records: TensorRecords, listeners: Listeners) -> None:
        self._listeners = listeners
        self._positions = positions
        self._records = records
        self._stack: list[_Running] = []
        self._latest: dict[tuple[Code | str, str], tuple[NodeMetadata | TensorRecord, int]] = {}
        self.recent: list[Binding] = []  # since the last backward call
        self.owners: dict[int, nn.Module] = {}  # by id: modules that were arguments, such as a training_step's `self`

    def advance(self, frame: FrameType | None, module_call: ModuleCall | None) -> CodePosition:
        """Catch up with the user's code, which is about to run an operation, and say where it is."""
        user, code, library, library_offset = self._positions.innermost(frame)
        stack = self._stack
        if not stack or stack[-1].frame is not user:
            self._follow_calls(user, module_call)
        if user is None:
            return self._positions.top.child(None, 0, library, library_offset)
        running = stack[-1]
        # While it waits for a library's module, which was announced here too, its variables cannot change.
        if module_call is running.module_call or running.offset != user.f_lasti:
            self._read(running)
        return running.caller.child(code, running.offset, library, library_offset)

    def bind(self, owner: Owner, tensor: Tensor, where: CodePosition) -> None:
        holder, slot = self._records.identify(tensor, where)
        if not isinstance(owner, ModuleCall):
            # A generator's frame looks new each time that it resumes.
            latest = self._latest.get(owner[:2])
            if latest is not None and latest[0] is holder and latest[1] == slot:
                return
            self._latest[owner[:2]] = (holder, slot)
        self.recent.append((next_order(), owner, holder, slot))

    def start_afresh(self) -> None:
        """After a backward call. Old names move onto their nodes, and so last exactly as long as those do."""
        for order, owner, holder, slot in self.recent:
            if isinstance(holder, dict):
                holder.setdefault(NAMES_KEY, []).append((order, owner, slot))
        self.recent = []
        self.owners = {}
        self._latest.clear()

    def release(self) -> None:
        self._follow_calls(None, None)

    def _follow_calls(self, frame: FrameType | None, module_call: ModuleCall | None) -> None:
        stack, positions = self._stack, self._positions
        entered = []
        depth = {id(running.frame): index for index, running in enumerate(stack)}
        while frame is not None and id(frame) not in depth:
            entered.append(frame)
            frame = positions.innermost(frame.f_back)[0]
        kept = 0 if frame is None else depth[id(frame)] + 1
        while len(stack) > kept:
            self._read(stack.pop())
        for frame in reversed(entered):
            caller = positions.top
            if stack:
                self._read(stack[-1])
                caller = stack[-1].caller.child(stack[-1].code, stack[-1].offset)
            stack.append(_Running(frame, positions.code_of(frame), caller, module_call))

    def _read(self, running: _Running) -> None:
        frame, code = running.frame, running.code
        stores = code.stored_between(running.offset, frame.f_lasti)
        running.offset = frame.f_lasti
        for see_frame in self._listeners.see_frame:
            see_frame(frame)
        if not stores:
            return
        variables, seen = frame.f_locals, running.seen
        for offset, name in stores:
            value = variables.get(name)
            if value is None and code.code.co_name == "<module>":  # from Python 3.13, a comprehension hides these
                value = frame.f_globals.get(name)
            if offset < 0 and isinstance(value, nn.Module):
                self.owners[id(value)] = value
            if not isinstance(value, Tensor) or is_stand_in(value):
                seen.pop(name, None)
                continue
            state, before = (id(value), version_of(value)), seen.get(name)
            if state == before:
                continue
            # Reading the grad_fn of a view whose base has changed would make a node, so those are left alone.
            if before and before[0] == state[0] and base_of(value) is not None:
                continue
            seen[name] = state
            for see_variable in self._listeners.see_variable:
                see_variable(code.function, name, value)
            self.bind((code, name, offset < 0), value, running.caller.child(code, offset))
