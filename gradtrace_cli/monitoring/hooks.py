"""Puts the observer in the way of backward calls, clipping, GradScaler and optimizer steps.

Nothing is installed that sees single operations, so the program runs at its own speed, and compiled if it compiles.

"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtrace_cli.monitoring.observer import Observer
from gradtrace_cli.monitoring.optimizers import OpenStep
from gradtrace_cli.torch_compat.engine import BackwardCall, intercept_backward
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.steps import Arguments, clipping_functions, with_closure
from gradtrace_cli.torch_compat.tensors import in_backward, is_batched, is_transforming
from gradtrace_cli.torch_compat.training import uncompiled


@dataclass
class _Stepping:
    step: OpenStep
    optimizer: Optimizer
    frame: FrameType  # of torch's wrapper around `step`
    depth: int = 1  # a subclass's step may call its parent's, and a wrapper that of the optimizer inside


class Hooks:
    def __init__(self, observer: Observer, only: Collection[Optimizer], between_steps: Callable[[], None]) -> None:
        """With `only`, other optimizers are left alone. `between_steps` may stop the program."""
        self._observer, self._only, self._between_steps = observer, only, between_steps
        self._safely = observer.recorder.safely
        self._safely_uncompiled = uncompiled(self._safely)  # for the hooks that torch.compile may trace
        self._stepping: _Stepping | None = None
        self._steps_begun = 0

    def install(self, patches: Patches) -> None:
        for optimizer in self._only:
            self._observer.optimizers.follow(optimizer)
        intercept_backward(patches, uncompiled(self._backward))
        patches.enter_context(register_optimizer_step_pre_hook(uncompiled(self._before_step)))
        patches.enter_context(register_optimizer_step_post_hook(uncompiled(self._after_step)))
        patches.wrap(Optimizer, "add_param_group", self._add_group)
        for owner, name in clipping_functions():
            patches.wrap(owner, name, self._clip)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.wrap(torch.amp.GradScaler, "step", self._scaler_step)
        patches.wrap(torch.amp.GradScaler, "update", self._scaler_update)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        patches.callback(self._stop_sampling)

    def _backward(self, call: BackwardCall) -> Any:
        # The calls that `--step` does not count either.
        is_derivative = call.create_graph and not call.accumulate_grad
        if is_derivative or in_backward() or is_transforming() or any(map(is_batched, call.seeds)):
            return call.run()
        prepared = self._safely(self._observer.before_backward, call)
        self._between_steps()  # an update by hand is known only now
        result = call.run()
        if prepared is not None:
            self._safely(self._observer.after_backward, call, result, *prepared)
        return result

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        frame, outer = _torchs_frame(), self._stepping
        if outer is not None and _is_inside(frame, outer.frame):  # otherwise that step has raised
            outer.depth += 1
            self._safely(self._note_inner, optimizer, outer.optimizer)
            return None
        self._steps_begun += 1
        self._stepping = None
        step = self._safely(self._observer.open_step, optimizer) if self._is_wanted(optimizer) else None
        if step is None:
            return None
        self._stepping = _Stepping(step, optimizer, frame)
        arguments = with_closure((args, kwargs), lambda closure: partial(self._run_closure, closure, step, optimizer))
        if arguments is None:
            self._safely(self._observer.read_gradient, step, optimizer)
        return arguments

    def _run_closure(
        self, closure: Callable[..., Any], step: OpenStep, optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = closure(*args, **kwargs)
        self._safely_uncompiled(self._observer.read_gradient, step, optimizer)
        return result

    def _after_step(self, *_: object) -> None:
        stepping = self._stepping
        if stepping is None:
            return
        stepping.depth -= 1
        if stepping.depth == 0:
            self._stepping = None
            self._safely(self._observer.close_step, stepping.step, stepping.optimizer)
            self._between_steps()

    def _note_inner(self, optimizer: Optimizer, outer: Optimizer) -> None:
        if optimizer is not outer:
            self._observer.optimizers.follow(optimizer).is_inner = True

    def _is_wanted(self, optimizer: Optimizer) -> bool:
        return not self._only or any(optimizer is wanted for wanted in self._only)

    def _add_group(self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if self._is_wanted(optimizer):
            self._safely_uncompiled(self._observer.optimizers.follow, optimizer)

    def _clip(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._safely_uncompiled(self._observer.before_clipping)
        return original(*args, **kwargs)

    def _scale(self, original: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self._safely_uncompiled(self._observer.note_scaled, scaler, outputs, scaled)
        return scaled

    def _scaler_step(
        self, original: Callable[..., Any], scaler: torch.amp.GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A step that is skipped counts too, so that the numbers stay those of the script's own loop."""
        begun = self._steps_begun
        result = original(scaler, optimizer, *args, **kwargs)
        if self._steps_begun == begun and scaler.is_enabled() and self._is_wanted(optimizer):
            self._safely_uncompiled(lambda: self._observer.close_step(self._observer.open_step(optimizer), optimizer))
            self._between_steps()
        return result

    def _scaler_update(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._safely_uncompiled(self._observer.note_scale, None)
        return original(*args, **kwargs)

    def _begin_capture(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Our kernels must not end up in the user's CUDA graph, and no thread may wait for the device meanwhile."""
        self._observer.recorder.pause(True)
        original(*args, **kwargs)

    def _end_capture(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        finally:
            self._observer.recorder.pause(False)

    def _stop_sampling(self) -> None:
        if self._observer.sampler is not None:
            self._observer.sampler.hook.remove()


def _torchs_frame() -> FrameType:
    """The one that called a hook, through `uncompiled`."""
    return sys._getframe(3)


def _is_inside(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None
