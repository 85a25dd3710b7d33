"""Sees inside TorchScript, where no Python frame, mode or module hook reaches."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.events import OperationCall, not_callable
from gradtrace_cli.capture.models import kind_of
from gradtrace_cli.capture.operations import Role, describe_name
from gradtrace_cli.capture.probes.tracing.modules import enter_module, leave_module, name_as_local
from gradtrace_cli.capture.records import ModuleCall, Origin
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.source.positions import USER
from gradtrace_cli.torch_compat.jit import SCRIPT_EDITING, is_torchscript, script_forward
from gradtrace_cli.torch_compat.script_markers import ScriptMark, marked_forward


class TorchScriptInsides(Probe):
    """A probe that runs a TorchScript module with markers around its operations, in place of its forward."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._marked: weakref.WeakKeyDictionary[nn.Module, tuple[Callable[..., Any], list[ScriptMark]] | None]
        self._marked = weakref.WeakKeyDictionary()

    def open_module(self, module: nn.Module) -> Callable[..., Any] | None:
        if not is_torchscript(module) or script_forward(module) is None or not SCRIPT_EDITING.is_available:
            return None
        if module not in self._marked:
            self._marked[module] = self._mark(module)
        marked = self._marked[module]
        return None if marked is None else partial(self._run, module, *marked)

    def _run(
        self, module: nn.Module, forward: Callable[..., Any], marks: list[ScriptMark], /, *args: Any, **kwargs: Any
    ) -> Any:
        run = _ScriptRun(self.session, marks)
        try:
            with self.session.aside():
                return forward(module, run, *args, **kwargs)
        finally:
            self.session.thread.origin = None

    def _mark(self, module: nn.Module) -> tuple[Callable[..., Any], list[ScriptMark]] | None:
        self.forward.remarks.add("TorchScript ran with its optimizer off, so that no operations are fused.")
        try:
            return marked_forward(module)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[0]
            self.forward.remarks.add(f"A TorchScript module could not be opened, so its nodes have no names: {reason}")
            return None


class _ScriptRun:
    """One call of a marked graph."""

    def __init__(self, session: Session, marks: list[ScriptMark]) -> None:
        self._session, self._marks, self._positions = session, marks, session.forward.positions
        self._outside = session.here()
        self._open: list[tuple[ScriptMark, ModuleCall | None]] = []
        self._grad_was_on = torch.is_grad_enabled()

    def before(self, number: int) -> None:
        mark, session = self._marks[number], self._session
        callers = () if mark.traced else tuple(frame for call, _ in reversed(self._open) for frame in call.frames)
        where = self._positions.from_model_file(self._outside, mark.frames + callers)
        if self._grad_was_on and not torch.is_grad_enabled():
            session.forward.lineage.grad_mode_switch = ("grad_mode", "torch.no_grad()", where)
        self._grad_was_on = torch.is_grad_enabled()
        if mark.operation is not None:
            session.thread.origin = Origin(where, session.thread.call)
        else:
            module = mark.module()
            self._open.append((mark, None if module is None else enter_module(session, module, where)))

    def after(self, number: int, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        mark, session = self._marks[number], self._session
        if mark.operation is None:
            call = self._open.pop()[1]
            if call is not None:
                leave_module(session, call, outputs)
        elif session.thread.origin is not None and (operation := describe_name(mark.operation)).role is Role.COMPUTE:
            session.mode.operation_done(
                OperationCall(operation, not_callable, inputs, {}, session.thread.origin, None, outputs)
            )
        running = session.thread.call
        for name, output in zip(mark.names, outputs, strict=False):
            if name is not None and running is not None and self._positions.kind_of_file(mark.frames[0].file) == USER:
                name_as_local(session, f"{kind_of(running.module)}.forward", name, output, running.where)
