"""Private facts about a training loop: its scaler, its shards and its compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtrace_cli.torch_compat.tensors import output_types

F = TypeVar("F", bound=Callable[..., Any])

_MOST_SCALAR_NODES = 8
_C: Any = torch._C

norms_of: Callable[..., Sequence[Tensor]] = torch._foreach_norm
subtract_each: Callable[..., object] = torch._foreach_sub_
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled  # a tenth of the cost of torch.no_grad


def uncompiled(function: F) -> F:
    """torch.compile neither traces this function nor compiles what it calls."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def has_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """As a tensor, since `get_scale` waits for the device."""
    return scaler._scale if scaler.is_enabled() else None


def write_marks(gradients: Sequence[Tensor | None]) -> list[tuple[int, int]]:
    """Each gradient's identity and its count of writes. A write through `.data` is not counted."""
    return [(id(found), getattr(found, "_local_tensor", found)._version) for found in gradients if found is not None]


def shard_of(tensor: Any) -> tuple[int, ...]:
    """Equal on the ranks that hold the same part of a tensor. Empty if each holds all of it."""
    if not hasattr(tensor, "placements"):
        return ()
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return tuple(position for placement, position in places if not placement.is_replicate())


def is_partial_sum(tensor: Any) -> bool:
    """Whether the ranks' parts have yet to be added up."""
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


def batch_size_of(loss: Tensor) -> int | None:
    """The first axis of the last tensor that was reduced to make a loss."""
    node: Any = loss.grad_fn
    for _ in range(_MOST_SCALAR_NODES):
        if node is None or not (inputs := node.next_functions):
            break
        node, slot = inputs[0] if inputs[0][0] is not None else inputs[-1]
        made = None if node is None else output_types(node)[slot]
        if made is not None and not made.is_nested_tensor and made.shape:
            return int(made.shape[0])
    return None


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap it in a class whose own step runs none of torch's hooks."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    is_hooked = getattr(type(optimizer).step, "hooked", False)
    return unwrap_optimizer(inner) if isinstance(inner, Optimizer) and not is_hooked else optimizer
