"""Calls of the autograd engine: making them, and catching the user's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.torch_compat.features import Feature
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import Root

ENGINE = Feature("catching and making backward calls", "torch.autograd.Variable._execution_engine")
ACCUMULATION_HOOKS = Feature("telling whether writing `.grad` calls a hook", "torch.Tensor._post_accumulate_grad_hooks")

_Variable: Any = torch.autograd.Variable


@dataclass
class BackwardCall:
    """The arguments of one call of the autograd engine, in its own order."""

    roots: tuple[Root, ...]
    seeds: tuple[Tensor | None, ...]
    keep_graph: bool = False
    create_graph: bool = False
    inputs: tuple[Root, ...] = ()
    allow_unreachable: bool = True
    accumulate_grad: bool = True
    newer_options: dict[str, Any] = field(default_factory=dict)  # keywords that later torch versions added

    @classmethod
    def for_gradients(cls, roots: Sequence[Root], seeds: Sequence[Tensor | None], of: Sequence[Root]) -> BackwardCall:
        """As autograd.grad does it: the gradients are returned, no `.grad` is written, and the graph is kept."""
        return cls(tuple(roots), tuple(seeds), keep_graph=True, inputs=tuple(of), accumulate_grad=False)

    def run(self) -> Any:
        ENGINE.require()
        engine = _Variable._execution_engine
        while isinstance(engine, _EngineProxy):
            engine = engine.real
        *arguments, newer_options = vars(self).values()
        return engine.run_backward(*arguments, **newer_options)


class _EngineProxy:
    """Stands where torch looks for its engine, and hands each call to a function."""

    def __init__(self, real: Any, intercept: Callable[[BackwardCall], Any]) -> None:
        self.real = real
        self._intercept = intercept

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        renamed = {"tensors": "roots", "grad_tensors": "seeds"}
        named = {renamed.get(key, key): value for key, value in kwargs.items()}
        known = {key: named.pop(key) for key in list(named) if key in BackwardCall.__annotations__}
        return self._intercept(BackwardCall(*args, **{**known, "newer_options": named}))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def put_proxy_before_engine(patches: Patches, intercept: Callable[[BackwardCall], Any]) -> None:
    """For `loop/` alone. Only the latest proxy gets a call, since `BackwardCall.run` passes them all by."""
    ENGINE.require()
    patches.set(_Variable, "_execution_engine", _EngineProxy(_Variable._execution_engine, intercept))


def acts_on_accumulation(leaf: Tensor) -> bool:
    """Whether writing its `.grad` may call a hook, such as one that steps an optimizer inside backward."""
    return not ACCUMULATION_HOOKS.is_available or bool(leaf._post_accumulate_grad_hooks)
