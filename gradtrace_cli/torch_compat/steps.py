"""Runs a context around every optimizer step."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtrace_cli.torch_compat.patches import Patches

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Gets the optimizer and the step's arguments, and yields the arguments to use.
AroundStep = Callable[[Optimizer, Arguments], AbstractContextManager[Arguments]]


def around_steps(patches: Patches, around: AroundStep) -> None:
    """torch has a hook before a step and one after, and skips the second if the step raises. But both run inside a
    profiler range, whose end tells of that."""
    open_steps: list[tuple[FrameType, ExitStack]] = []

    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        context = ExitStack()
        open_steps.append((sys._getframe(1), context))
        return context.enter_context(around(optimizer, (args, kwargs)))

    def after(*_: object) -> None:
        open_steps.pop()[1].close()

    def end_range(original: Callable[..., Any], manager: object, *error: Any) -> Any:
        if open_steps and open_steps[-1][0] is sys._getframe(2):
            open_steps.pop()[1].__exit__(*error)
        return original(manager, *error)

    patches.enter_context(register_optimizer_step_pre_hook(before))
    patches.enter_context(register_optimizer_step_post_hook(after))
    patches.wrap(record_function, "__exit__", end_range)


def clipping_functions() -> list[tuple[object, str]]:
    """Each under every name that scripts call it by."""
    owners = (torch.nn.utils, torch.nn.utils.clip_grad)
    names = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
    return [(owner, name) for owner in owners for name in names if hasattr(owner, name)]


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """GradScaler hands a fused optimizer its factor for the length of the step."""
    return getattr(optimizer, "grad_scale", None) is not None


def with_closure(arguments: Arguments, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Arguments | None:
    """A step's arguments with its closure wrapped, if it has one. LBFGS and Lightning run the model in there."""
    args, kwargs = arguments
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or isinstance(closure, torch.nn.Module):
        return None
    if len(args) > 1:
        return (args[0], wrap(closure), *args[2:]), kwargs
    return args, {**kwargs, "closure": wrap(closure)}
