"""Private facts about modules and the wrappers that training stacks put around them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

MODULE_CALL = "_call_impl"
_ORIGINALS: weakref.WeakKeyDictionary[torch.nn.Module, torch.nn.Module] = weakref.WeakKeyDictionary()


def own_members(module: torch.nn.Module) -> dict[str, Any]:
    """A module's parameters, buffers and children, read without running any of its code."""
    state = vars(vars(module).get("_actual_script_module", module))  # torch.jit.trace returns a thin wrapper
    return {key: value for kind in ("_parameters", "_buffers", "_modules") for key, value in state[kind].items()}


def own_parameters(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """`named_parameters` is slow, and a subclass may override it to hide some or to take other arguments."""
    return [(name, parameter) for name, parameter in module._parameters.items() if parameter is not None]


def own_buffers(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, buffer) for name, buffer in module._buffers.items() if buffer is not None]


def assignable_state(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts that an assignment to one of a module's attributes or buffers changes."""
    return [found for found in (vars(module), vars(module).get("_buffers")) if isinstance(found, dict)]


def is_torch_layer(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def has_compiled_anything() -> bool:
    return bool(sys.modules["torch._dynamo"].utils.counters.get("stats"))


def unwrap_module(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside torch.compile's and DDP's wrappers, whose own names mean nothing to the user."""
    while True:
        if isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
            module = module.module
        elif type(module).__name__ == "OptimizedModule":
            module = own_members(module)["_orig_mod"]
        else:
            return module


def note_replica(replica: torch.nn.Module, original: torch.nn.Module) -> None:
    _ORIGINALS.update(zip(replica.modules(), original.modules(), strict=False))


def original_of(module: torch.nn.Module) -> torch.nn.Module:
    """The module that one of DataParallel's short-lived replicas stands for."""
    return _ORIGINALS.get(module, module) if "_is_replica" in vars(module) else module


def parameter_broadcast() -> tuple[object, str]:
    """DataParallel's function that gives, for each device, its copies of some tensors."""
    return sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape"


def gathered_parameters(module: torch.nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Under FSDP2, each sharded parameter with the whole one that stands for it in the graph."""
    if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
        state = module._get_fsdp_state()  # type: ignore[operator]
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            for parameter in group.fsdp_params if group else ():
                yield parameter.sharded_param, getattr(parameter, "_unsharded_param", parameter.sharded_param)


def process_group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
