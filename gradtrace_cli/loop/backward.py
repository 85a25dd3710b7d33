"""Catches the calls of the autograd engine, and decides which of them count."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gradtrace_cli.loop.audience import Audience, Shield
from gradtrace_cli.loop.events import CallKind, CountedCall, LoopSubscriber
from gradtrace_cli.torch_compat.compiler import is_compiler_at_work
from gradtrace_cli.torch_compat.engine import BackwardCall, put_proxy_before_engine
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import in_backward, is_batched, is_transforming


def intercept_backward(patches: Patches, intercept: Callable[[BackwardCall], Any]) -> None:
    """Until `patches` are undone, `intercept` alone gets every backward call, and the subscribers hear of none."""
    put_proxy_before_engine(patches, intercept)


def hook_backward(patches: Patches, audience: Audience, shield: Shield) -> None:
    intercept_backward(patches, shield(partial(_on_call, audience)))


def _on_call(audience: Audience, call: BackwardCall) -> Any:
    for is_at_own_work in audience.listeners[LoopSubscriber.is_at_own_work]:
        if is_at_own_work():
            return call.run()
    kind, makers = _kind_of(call), audience.listeners[LoopSubscriber.make_backward_call]
    run = partial(makers[-1], call, kind) if makers else call.run
    if kind is not CallKind.COUNTED:
        return run()
    counted = CountedCall(call)
    with audience.around(LoopSubscriber.around_backward, counted):
        counted.result = run()
    return counted.result


def _kind_of(call: BackwardCall) -> CallKind:
    if is_transforming() or is_compiler_at_work() or any(map(is_batched, call.seeds)):
        return CallKind.TRANSFORMED
    if in_backward():
        return CallKind.NESTED
    if call.create_graph and not call.accumulate_grad:
        return CallKind.DERIVATIVE
    return CallKind.COUNTED
