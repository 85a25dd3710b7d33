"""Private facts about tensors, nodes and the state of autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import GradientEdge

from gradtrace_cli.torch_compat.features import Feature, in_some_versions
from gradtrace_cli.torch_compat.patches import Patches

AutogradNode = Any
Root = Tensor | GradientEdge
Gradients = Sequence[Tensor | None]

_C: Any = torch._C

# No command can do without these, so whoever starts to watch a program requires them first.
AUTOGRAD = Feature(
    "following autograd",
    "torch._C._current_graph_task_id",
    "torch._C._functions.AccumulateGrad",
    "torch._C._functions.AccumulateGrad._input_metadata",
    "torch._C.DisableTorchFunction",
    "torch.Tensor._version",
    "torch.UntypedStorage._cdata",
)
# The same for the commands that make a trace, which is all but `watch`.
TRACING = Feature(
    "tracing a graph",
    "torch._C._current_autograd_node",
    "torch._C._functions.AccumulateGrad._sequence_nr",
    "torch.autograd.function.BackwardCFunction",
    "torch.autograd.Function._register_hook",
    "torch.Tensor._base",
    "torch._C._len_torch_function_stack",
    "torch._C._get_function_stack_at",
    "torch._C._pop_torch_function_stack",
    "torch._C._push_on_torch_function_stack",
)
TRANSFORMS = Feature(
    "telling the stand-in tensors of torch.func, vmap and torch.jit.trace from real ones",
    "torch._C._are_functorch_transforms_active",
    "torch._C._get_tracing_state",
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch._C._functorch.get_unwrapped",
    "torch._C._functorch.is_legacy_batchedtensor",
)
KEPT_GRAPHS = Feature(
    "freeing early what saved-tensor hooks unpack", "torch._C._autograd._get_current_graph_task_keep_graph"
)
LEAF_HOOKS = Feature("telling which leaves have no hooks", "torch.Tensor._backward_hooks")
NODE_COUNT = Feature(
    "noticing that a source was changed in place between its uses", "torch._C._autograd._get_sequence_nr"
)
DISPATCH_MODES = Feature(
    "hiding gradtrace's own operations from dispatch modes", "torch.utils._python_dispatch.TorchDispatchMode"
)
in_some_versions("_fix_weakref")

AccumulateGrad: Any = AUTOGRAD.bind("torch._C._functions.AccumulateGrad")
CustomNode: type = TRACING.bind("torch.autograd.function.BackwardCFunction")
current_node: Callable[[], AutogradNode] = TRACING.bind("torch._C._current_autograd_node")
current_task: Callable[[], int] = AUTOGRAD.bind("torch._C._current_graph_task_id")
modes_disabled: Callable[[], AbstractContextManager[None]] = AUTOGRAD.bind("torch._C.DisableTorchFunction")
creation_order: Callable[[AutogradNode], int] = methodcaller("_sequence_nr")
# For each tensor that a node's operation made, an object with its shape, dtype and device.
output_types: Callable[[AutogradNode], Sequence[Any]] = attrgetter("_input_metadata")


def in_backward() -> bool:
    return current_task() != -1


def is_transforming() -> bool:
    """Whether tensors are stand-ins at the moment: under torch.func, torch.jit.trace or torch.export."""
    if not TRANSFORMS.is_available:
        return torch.compiler.is_compiling()
    return bool(_C._are_functorch_transforms_active() or _C._get_tracing_state() or torch.compiler.is_compiling())


def is_stand_in(tensor: Tensor) -> bool:
    """torch.func wraps the tensors that a function is given, and they cannot be used once it has returned."""
    return TRANSFORMS.is_available and bool(_C._functorch.is_functorch_wrapped_tensor(tensor))


def behind_stand_ins(tensor: Tensor) -> Tensor:
    """Under torch.func, the tensor whose history the script's own backward call will see."""
    while is_stand_in(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_graph_kept() -> bool:
    """Whether the node that is running may be run again."""
    if not in_backward() or not KEPT_GRAPHS.is_available:
        return True
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def is_batched(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor) and TRANSFORMS.is_available and bool(_C._functorch.is_legacy_batchedtensor(tensor))
    )


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def storage_key(tensor: Tensor) -> int | None:
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:  # sparse and wrapper tensors have no storage
        return None


def wrapped_tensors(tensor: Any) -> dict[str, Tensor]:
    """By attribute, for a wrapper subclass such as a jagged tensor. Otherwise nothing."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: part for name in names if isinstance(part := getattr(tensor, name), Tensor)}


def is_freed(tensor: Tensor) -> bool:
    """FSDP takes the memory away from a parameter between its uses."""
    try:
        return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0
    except RuntimeError:  # as in `storage_key`
        return False


def grad_fn_of(tensor: Tensor) -> AutogradNode:
    try:
        return tensor.grad_fn
    except RuntimeError:  # an output of split() whose base has since been modified
        return None


def has_tensor_hooks(leaf: Tensor) -> bool:
    """True also if torch does not tell, which costs only the shortcuts for leaves without any."""
    return not LEAF_HOOKS.is_available or bool(leaf._backward_hooks)


def next_creation_order() -> int:
    """The `creation_order` that the next node will have, or 0 if torch does not tell."""
    return int(_C._autograd._get_sequence_nr()) if NODE_COUNT.is_available else 0


def dispatch_mode_class() -> type | None:
    return torch.utils._python_dispatch.TorchDispatchMode if DISPATCH_MODES.is_available else None


class ModeLifted:
    """A context that takes a torch function mode off the stack for a while, if it is on top."""

    def __init__(self, mode: object) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        depth = _C._len_torch_function_stack()
        self._was_on_top = depth > 0 and _C._get_function_stack_at(depth - 1) is self._mode
        if self._was_on_top:
            _C._pop_torch_function_stack()

    def __exit__(self, *error: object) -> None:
        if self._was_on_top:
            _C._push_on_torch_function_stack(self._mode)


def push_mode(mode: object) -> None:
    """Enters a torch function mode below the program's own, since leaving one pops whatever is on top."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]
    # set_default_device's mode must stay at the bottom. That of `with torch.device(...)` has no `old_device`.
    stack.insert(int(bool(stack) and hasattr(stack[0], "old_device")), mode)
    for other in stack:
        _C._push_on_torch_function_stack(other)


def remove_mode(mode: object) -> bool:
    """Leave a torch function mode, even if the user's code has left others above it. False if it was not there."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            _C._push_on_torch_function_stack(other)
    return any(other is mode for other in stack)


def send_without_history(patches: Patches) -> None:
    """A process that is not forked gets its tensors by pickle, which refuses any that has history."""
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    reduce = reducers[Tensor]
    patches.set_item(reducers, Tensor, lambda tensor: reduce(tensor.detach()))


def dereference(reference: Callable[[], Tensor | None]) -> Tensor | None:
    """Older torch keeps a tensor's Python object alive from C++, and must be told when a weak reference revives it."""
    tensor = reference()
    if tensor is not None and hasattr(_C.TensorBase, "_fix_weakref"):
        _C.TensorBase._fix_weakref(tensor)
    return tensor


def dereference_storage(reference: Callable[[], UntypedStorage | None]) -> UntypedStorage | None:
    """As `dereference`."""
    storage = reference()
    if storage is not None and hasattr(storage, "_fix_weakref"):
        storage._fix_weakref()
    return storage
