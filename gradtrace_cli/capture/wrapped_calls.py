"""Shows the observer the calls that never reach a torch function mode."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gradtrace_cli.capture.observer import Observer
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.torch_compat.jit import script_callables
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import modes_disabled, version_of

_PARAMETER = Operation("Parameter", reads=slice(1, None), is_view=True)
_VARIABLE = Operation("Variable", reads=slice(1, None), is_view=True)
_FROM_NUMPY = Operation("from_numpy")
_TORCHSCRIPT = Operation("a TorchScript function", risky=True)


def watch_unseen_calls(patches: Patches, observer: Observer) -> None:
    def observed_as(operation: Operation) -> Callable[..., Any]:
        return lambda original, *args, **kwargs: observer.as_operation(operation, original, args, kwargs)

    def new_parameter(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        parameter: Tensor = observer.as_operation(_PARAMETER, original, args, kwargs)
        if not torch.compiler.is_compiling() and not observer.busy:
            with modes_disabled():
                where = observer.positions.locate(sys._getframe(1))
                record = observer.records.of(parameter, where)
                if not parameter.requires_grad:
                    record.frozen_at = where
                    record.frozen_by_default = _frozen_unasked()
        return parameter

    def _frozen_unasked() -> bool:
        """Embedding.from_pretrained freezes unless told otherwise."""
        frame = inspect.currentframe()
        user = observer.positions.innermost(frame)[0]
        while frame is not None and frame is not user:
            if frame.f_code.co_name == "from_pretrained" and frame.f_back is user and "freeze" in frame.f_locals:
                call = observer.positions.locate(user).syntax
                return len(getattr(call, "args", ())) < 2 and all(
                    keyword.arg != "freeze" for keyword in getattr(call, "keywords", ())
                )
            frame = frame.f_back
        return False

    def enter_inference_mode(original: Callable[..., None], manager: Any) -> None:
        if observer.listening and manager.mode and torch.is_grad_enabled():
            observer.cuts.grad_mode_goes_off(sys._getframe(), observer.here(), "torch.inference_mode()")
        original(manager)

    def swap_tensors(original: Callable[..., None], first: Tensor, second: Tensor) -> None:
        # It refuses tensors that have weak references.
        observer.records.forget(first)
        observer.records.forget(second)
        original(first, second)

    def start_loading(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        promotions = observer.wanted.promotions
        if not (loader.num_workers and promotions.records):
            return original(loader)
        with modes_disabled():
            held = [t for t in tensors_in(getattr(loader.dataset, "__dict__", ())) if t.requires_grad]
            if promotions.is_only_reason(held):
                observer.remark("No gradient passes back through DataLoader workers. Name the batch, not the data set.")
        with observer.aside(), promotions.suspended():
            return original(loader)

    function_apply = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        original = function_apply.__get__(None, cls)
        if not observer.listening:
            return original(*args, **kwargs)
        return observer.as_operation(Operation(cls.__name__, risky=True), partial(_apply, original), args, kwargs)

    def _apply(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        versions = [(tensor, version_of(tensor)) for tensor in args if isinstance(tensor, Tensor)]
        result = original(*args, **kwargs)
        origin = observer.thread.origin
        for tensor, version in versions:
            if origin is not None and version_of(tensor) != version:
                observer.writes.record(tensor, "a custom Function", origin.where)
        return result

    patches.wrap(nn.Parameter, "__new__", new_parameter)
    patches.wrap(type(torch.autograd.Variable), "__call__", observed_as(_VARIABLE))
    patches.wrap(torch, "from_numpy", observed_as(_FROM_NUMPY))
    patches.wrap(torch.inference_mode, "__enter__", enter_inference_mode)
    patches.wrap(DataLoader, "__iter__", start_loading)
    patches.wrap(torch.utils, "swap_tensors", swap_tensors)
    patches.set(torch.autograd.Function, "apply", classmethod(apply))
    for script_callable in script_callables():
        patches.wrap(script_callable, "__call__", observed_as(_TORCHSCRIPT))
