"""Runs reentrant checkpoints as non-reentrant ones, which have the graph inside them in plain sight."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradtrace_cli.capture.session import Probe
from gradtrace_cli.torch_compat.nodes import REENTRANT
from gradtrace_cli.torch_compat.patches import Patches

_REMARK = (
    "Reentrant checkpoints ran as non-reentrant ones, to show the graph inside. "
    "A parameter that is shared across their boundary may be summed in another order."
)


class Checkpoints(Probe):
    """A probe that turns each reentrant checkpoint into a non-reentrant one."""

    def install(self, patches: Patches) -> None:
        if not REENTRANT.is_available:
            return
        reentrant = torch.utils.checkpoint.CheckpointFunction
        patches.set(reentrant, "apply", staticmethod(partial(self._apply, reentrant.apply)))

    def _apply(self, original: Callable[..., Any], function: Callable[..., Any], keep_rng: bool, *args: Any) -> Any:
        if not self.session.listening or not torch.is_grad_enabled():
            return original(function, keep_rng, *args)
        where = self.session.here()
        if not any(isinstance(value, Tensor) and value.requires_grad for value in args):
            self.forward.lineage.grad_mode_switch = ("checkpoint", "checkpoint(use_reentrant=True)", where)
            return original(function, keep_rng, *args)
        self.forward.remarks.add(_REMARK)
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            result = torch.utils.checkpoint.checkpoint(
                function,
                *map(_own_view, args),
                use_reentrant=False,
                preserve_rng_state=keep_rng,
                determinism_check="none",
            )
        return tuple(map(_as_reentrant_output, result)) if isinstance(result, tuple) else _as_reentrant_output(result)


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
