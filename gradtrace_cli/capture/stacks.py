"""Opens up the features that hide a graph or rescale it: checkpoints, torch.compile and GradScaler."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradtrace_cli.capture.observer import Observer
from gradtrace_cli.capture.records import SCALER_KEY, tensors_in
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import modes_disabled
from gradtrace_cli.torch_compat.wrappers import has_compiled_anything

_COMPILE_NOTE = "torch.compile was set to run eagerly, to show each operation. Compiled code may round differently."
_CHECKPOINT_NOTE = (
    "Reentrant checkpoints ran as non-reentrant ones, to show the graph inside. "
    "A parameter that is shared across their boundary may be summed in another order."
)


def open_reentrant_checkpoints(patches: Patches, observer: Observer) -> None:
    """Call this before Function.apply is patched: the original is kept for checkpoints that are cuts."""
    checkpointing = torch.utils.checkpoint
    original: Callable[..., Any] = checkpointing.CheckpointFunction.apply

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not observer.listening or not torch.is_grad_enabled():
            return original(function, preserve_rng_state, *args)
        where = observer.here()
        if not any(isinstance(value, Tensor) and value.requires_grad for value in args):
            observer.cuts.blame_grad_mode_on("checkpoint", "checkpoint(use_reentrant=True)", where)
            return original(function, preserve_rng_state, *args)
        observer.remark(_CHECKPOINT_NOTE)
        with checkpointing.set_checkpoint_early_stop(False):
            result = checkpointing.checkpoint(
                function,
                *map(_own_view, args),
                use_reentrant=False,
                preserve_rng_state=preserve_rng_state,
                determinism_check="none",
            )
        return tuple(map(_as_reentrant_output, result)) if isinstance(result, tuple) else _as_reentrant_output(result)

    patches.set(checkpointing.CheckpointFunction, "apply", staticmethod(apply))


def _own_view(value: Any) -> Any:
    """The uses inside are summed among themselves first, as the nested backward would, so the bits agree."""
    differentiable = isinstance(value, Tensor) and value.requires_grad and value.layout is torch.strided
    return value.view_as(value) if differentiable else value


def _as_reentrant_output(value: Any, nested: bool = False) -> Any:
    """A reentrant checkpoint gives no history to the tensors inside a list or dict."""
    if isinstance(value, Tensor):
        return value.detach() if nested else value
    if type(value) in (list, tuple):
        return type(value)(_as_reentrant_output(item, True) for item in value)
    if type(value) is dict:
        return {key: _as_reentrant_output(item, True) for key, item in value.items()}
    return value


def run_compiled_code_eagerly(patches: Patches, observer: Observer) -> None:
    """Setting the stance imports the compiler, which takes a second, so it waits until there is a need."""
    eager = False

    def force_eager() -> None:
        nonlocal eager
        if not eager:
            eager = True
            patches.enter_context(torch.compiler.set_stance("force_eager"))

    def compile_(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if observer.listening:
            force_eager()
            observer.remark(_COMPILE_NOTE)
        return original(*args, **kwargs)

    if "torch._dynamo" in sys.modules:
        force_eager()
        if has_compiled_anything():
            observer.remark(_COMPILE_NOTE)
    patches.wrap(torch, "compile", compile_)


def mark_scaled_losses(patches: Patches) -> None:
    def scale(original: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            with modes_disabled():
                for tensor in tensors_in(scaled):
                    if tensor.grad_fn is not None:
                        tensor.grad_fn.metadata[SCALER_KEY] = scaler.get_scale()  # type: ignore[index]
        return scaled

    patches.wrap(torch.amp.GradScaler, "scale", scale)
