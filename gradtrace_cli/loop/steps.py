"""Hooks optimizers: their making, and their steps, which may nest, run a closure, raise or be skipped."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtrace_cli.loop.audience import Audience, Shield
from gradtrace_cli.loop.events import Around, LoopSubscriber, OptimizerStep
from gradtrace_cli.loop.scalers import around_scalers
from gradtrace_cli.torch_compat import zero
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.steps import Arguments, closure_in, is_range_of_step, stepping_frame, with_closure


@dataclass(slots=True)
class _StepCall:
    """A call of `step` that has not returned."""

    frame: FrameType | None  # of torch's wrapper around `step`
    step: OptimizerStep
    is_repeat: bool  # a subclass is calling the `step` of its base class


class _ThreadsSteps(threading.local):
    def __init__(self) -> None:
        self.calls: list[_StepCall] = []  # the outermost first
        self.begun = 0


_THREAD = _ThreadsSteps()


def hook_new_groups(patches: Patches, audience: Audience, shield: Shield) -> None:
    def add_group(original: Callable[..., None], optimizer: Optimizer, /, param_group: dict[str, Any]) -> None:
        with audience.around(LoopSubscriber.around_new_group, optimizer, param_group):
            original(optimizer, param_group)

    patches.wrap(Optimizer, "add_param_group", shield(add_group))


def hook_steps(patches: Patches, audience: Audience, shield: Shield) -> None:
    hooks = _StepHooks(audience, shield)
    patches.enter_context(register_optimizer_step_pre_hook(shield(hooks.before_step)))
    patches.enter_context(register_optimizer_step_post_hook(shield(hooks.after_step)))
    around_scalers(patches, "step", hooks.scaler_step)
    zero.around_method(patches, "__init__", _make_zero)
    zero.around_method(patches, "step", hooks.zero_step)
    patches.callback(_THREAD.calls.clear)


def hook_failed_steps(patches: Patches, audience: Audience, shield: Shield) -> None:
    """torch skips its hook after a step that raises. But the step runs in a profiler range, whose end is told."""

    def end_range(original: Callable[..., Any], ended: record_function, /, *error: Any) -> Any:
        calls = _THREAD.calls
        if calls and is_range_of_step(ended) and calls[-1].frame is stepping_frame():
            _give_up_innermost(audience)
        return original(ended, *error)

    patches.wrap(record_function, "__exit__", end_range)


class _StepHooks:
    def __init__(self, audience: Audience, shield: Shield) -> None:
        self._audience = audience
        # The closure and GradScaler's step are the program's code, so only our part of those hooks is shielded.
        self._tell = shield(audience.tell)
        self._enter_closure, self._leave_closure = shield(self._closure_entered), shield(_leave)

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Gives other arguments for the step, if it has a closure."""
        frame, calls = stepping_frame(), _THREAD.calls
        _THREAD.begun += 1
        if calls:
            self._give_up_failed(frame)
        for call in calls:
            if call.step.optimizer is optimizer:
                calls.append(_StepCall(frame, call.step, is_repeat=True))
                return None
        closure = closure_in(args, kwargs)
        step = OptimizerStep(optimizer, closure is not None, calls[-1].step if calls else None)
        calls.append(_StepCall(frame, step, is_repeat=False))
        self._audience.tell(LoopSubscriber.step_began, step)
        return None if closure is None else with_closure(args, kwargs, partial(self._run_closure, step, closure))

    def after_step(self, *_: object) -> None:
        frame, calls = stepping_frame(), _THREAD.calls
        if calls and calls[-1].frame is not frame:
            self._give_up_failed(frame)
        if calls and calls[-1].frame is frame:  # otherwise the step began before the hooks were there
            call = calls.pop()
            if not call.is_repeat:
                self._audience.tell(LoopSubscriber.step_ended, call.step)

    def scaler_step(
        self, original: Callable[..., Any], scaler: torch.amp.GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        begun = _THREAD.begun
        result = original(scaler, optimizer, *args, **kwargs)
        if _THREAD.begun == begun and scaler.is_enabled():
            self._tell(LoopSubscriber.step_skipped, optimizer)
        return result

    def zero_step(self, original: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It makes one step, however often it has torch's optimizer step inside."""
        if (optimizer := zero.notice(wrapper)) is None:
            return original(wrapper, *args, **kwargs)
        call = _StepCall(sys._getframe(), OptimizerStep(optimizer, False, None), is_repeat=False)
        _THREAD.calls.append(call)
        zero.with_gradients_shown(wrapper, partial(self._tell, LoopSubscriber.step_began, call.step))
        ending = LoopSubscriber.step_failed
        try:
            result = original(wrapper, *args, **kwargs)
            ending = LoopSubscriber.step_ended
            return result
        finally:
            _THREAD.calls.clear()
            self._tell(ending, call.step)

    def _give_up_failed(self, running: FrameType | None) -> None:
        """A call that has not returned, and whose frame has left the stack, has raised."""
        calls = _THREAD.calls
        while calls and not _is_on_stack(calls[-1].frame, running):
            _give_up_innermost(self._audience)

    def _run_closure(self, step: OptimizerStep, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        context = self._enter_closure(step)
        try:
            result = closure(*args, **kwargs)
        except BaseException:
            self._leave_closure(context, *sys.exc_info())
            raise
        self._leave_closure(context, None, None, None)
        return result

    def _closure_entered(self, step: OptimizerStep) -> Around:
        context = self._audience.around(LoopSubscriber.around_closure, step)
        context.__enter__()
        return context


def _make_zero(original: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    zero.notice(wrapper)


def _leave(context: Around, *error: Any) -> None:
    context.__exit__(*error)


def _give_up_innermost(audience: Audience) -> None:
    call = _THREAD.calls.pop()
    if not call.is_repeat:
        audience.tell(LoopSubscriber.step_failed, call.step)


def _is_on_stack(wanted: FrameType | None, frame: FrameType | None) -> bool:
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is wanted
