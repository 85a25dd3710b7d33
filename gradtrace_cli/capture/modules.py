"""Keeps track of which module is running, and of what each call returned."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gradtrace_cli.capture.observer import Observer
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import ModuleCall, tensors_in
from gradtrace_cli.source.positions import LIBRARY, CodePosition
from gradtrace_cli.torch_compat.jit import is_torchscript
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import in_backward, is_transforming, modes_disabled
from gradtrace_cli.torch_compat.wrappers import MODULE_CALL, unwrap_module

# Runs a model file's forward in a way that shows its insides, or gives None for any other module.
Opener = Callable[[nn.Module], Callable[..., Any] | None]

# Under any torch function mode these give up their fused inference kernels, whose numbers differ.
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_SPECIAL = (*_FAST_PATHS, torch.fx.GraphModule)
_SLOW_PATH_NOTE = (
    "A frozen transformer ran without its inference kernels, which have no backward. Its output may differ from a "
    "plain run's, most of all at padded positions."
)


class ModuleCalls:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.recent: list[ModuleCall] = []  # since the last backward call
        self.openers: list[Opener] = []
        self.before_outermost: Callable[[nn.Module], None] | None = None
        self._is_special: dict[type, bool] = {}

    def install(self, patches: Patches) -> None:
        # Global hooks would miss what a module's own hooks return, and make torch.compile warn.
        patches.wrap(nn.Module, MODULE_CALL, self._call)

    def enter(self, module: nn.Module, where: CodePosition, inner: tuple[str, str] | None = None) -> ModuleCall:
        thread = self._observer.thread
        call = thread.call = ModuleCall(module, thread.call, where, inner)
        self.recent.append(call)
        return call

    def leave(self, call: ModuleCall, result: object) -> None:
        """The output of a module that returns several tensors is the first that has history."""
        observer = self._observer
        observer.thread.call = call.parent
        with modes_disabled():
            tensors = list(tensors_in(result))
            if tensors and not is_transforming():
                output = next((tensor for tensor in tensors if tensor.requires_grad), tensors[0])
                if observer.wanted:
                    observer.wanted.see_output(call, output)
                observer.bindings.bind(call, output, call.where)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        if torch.compiler.is_compiling() or in_backward():
            return original(module, *args, **kwargs)
        if observer.busy and threading.get_ident() == observer.owner:
            return original(module, *args, **kwargs)
        where = observer.here(sys._getframe(2))
        if observer.wanted and observer.thread.call is None:
            with modes_disabled():
                observer.wanted.see_model(module)
        if self.before_outermost is not None and observer.thread.call is None:
            with observer.aside():
                self.before_outermost(module)
        driven = observer.thread.call is None and self._is_library_calling_library(module, where)
        if driven:
            self._name_as_locals(module, kwargs, where)
        call = self.enter(module, where)
        try:
            result = self._run(original, module, args, kwargs)
        finally:
            observer.thread.call = call.parent
        self.leave(call, result)
        if driven and isinstance(result, Mapping):
            self._name_as_locals(module, {"loss": result.get("loss")}, where)
        return result

    def _is_library_calling_library(self, module: nn.Module, where: CodePosition) -> bool:
        if where.library is None or where.library.kind != LIBRARY or not self._observer.listening:
            return False
        forward = inspect.getattr_static(type(unwrap_module(module)), "forward")
        code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
        return code is not None and self._observer.positions.kind_of_file(code.co_filename) == LIBRARY

    def _name_as_locals(self, module: nn.Module, values: Mapping[str, object], where: CodePosition) -> None:
        """Under transformers' Trainer no variable of the user's ever holds the batch or the loss."""
        function = f"{type(module).__name__}.forward"
        with modes_disabled():
            for name, value in values.items():
                if isinstance(value, torch.Tensor):
                    self._observer.wanted.see_local(function, name, value)
                    self._observer.bindings.bind((function, name, False), value, where)

    def _run(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = type(module)
        if kind not in self._is_special:
            self._is_special[kind] = isinstance(module, _SPECIAL) or is_torchscript(module)
        if not self._is_special[kind] or not self._observer.listening:
            return original(module, *args, **kwargs)
        if isinstance(module, _FAST_PATHS):
            if module.training or self._is_differentiated(module, (args, kwargs)):
                return original(module, *args, **kwargs)
            return self._as_one_operation(original, module, args, kwargs)
        forward = next(filter(None, (opener(module) for opener in self.openers)), None)
        if forward is None or is_transforming():
            return original(module, *args, **kwargs)
        before = vars(module).get("forward")
        vars(module)["forward"] = forward
        try:
            return original(module, *args, **kwargs)
        finally:
            del vars(module)["forward"]
            if before is not None:
                vars(module)["forward"] = before

    def _is_differentiated(self, module: nn.Module, inputs: object) -> bool:
        with modes_disabled():
            learning = [t for t in (*module.parameters(), *tensors_in(inputs)) if t.requires_grad]
            if not learning or not torch.is_grad_enabled():
                return False
            if self._observer.wanted.promotions.is_only_reason(learning):
                self._observer.remark(_SLOW_PATH_NOTE)
        return True

    def _as_one_operation(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        # The parameters go along as an argument, so that a cut here knows what lies behind it.
        return self._observer.as_operation(
            Operation(type(module).__name__, risky=True),
            lambda *_: original(module, *args, **kwargs),
            (args, kwargs, list(module.parameters())),
            {},
        )
