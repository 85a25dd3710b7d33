"""Shows the other probes the calls that never reach a torch function mode."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.torch_compat.jit import script_callables
from gradtrace_cli.torch_compat.patches import Patches

_PARAMETER = Operation("Parameter", reads=slice(1, None), is_view=True)
_VARIABLE = Operation("Variable", reads=slice(1, None), is_view=True)


class WrappedCalls(Probe):
    """A probe that reports constructors, custom Functions and TorchScript functions as operations."""

    def install(self, patches: Patches) -> None:
        observe = self.session.as_operation
        patches.wrap(nn.Parameter, "__new__", partial(observe, _PARAMETER))
        patches.wrap(type(torch.autograd.Variable), "__call__", partial(observe, _VARIABLE))
        patches.wrap(torch, "from_numpy", partial(observe, Operation("from_numpy")))
        for script_callable in script_callables():
            patches.wrap(script_callable, "__call__", partial(observe, Operation("a TorchScript function", risky=True)))
        patches.wrap(torch.utils, "swap_tensors", self._swap_tensors)
        plain_apply = inspect.getattr_static(torch.autograd.Function, "apply")

        def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return observe(
                Operation(cls.__name__, risky=True, custom=cls), plain_apply.__get__(None, cls), *args, **kwargs
            )

        patches.set(torch.autograd.Function, "apply", classmethod(apply))

    def _swap_tensors(self, original: Callable[..., None], first: Tensor, second: Tensor) -> None:
        """It refuses tensors that have weak references."""
        self.records.forget(first)
        self.records.forget(second)
        original(first, second)
