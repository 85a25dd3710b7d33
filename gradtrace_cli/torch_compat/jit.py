"""Loads TorchScript and edits its graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradtrace_cli.torch_compat.features import Feature

TORCHSCRIPT_FILES = Feature(
    "loading TorchScript",
    "torch._C.import_ir_module",
    "torch._C.CompilationUnit",
    "torch.jit._recursive.wrap_cpp_module",
)
SCRIPT_METHODS = Feature(
    "reading the methods of a TorchScript module",
    "torch._C.ScriptModule._get_method",
    "torch._C.ScriptModule._has_method",
    "torch._C.ScriptModule._method_names",
    members=("_c",),
    kinds=("cut", "nonfinite"),
)
SCRIPT_EDITING = Feature(
    "seeing the operations inside TorchScript",
    "torch._C._jit_pass_inline",
    "torch._C._create_function_from_graph",
    "torch._C.ListType.ofTensors",
    kinds=("cut", "nonfinite"),
)
SCRIPT_OPTIMIZER = Feature(
    "keeping TorchScript from fusing operations",
    "torch._C._get_graph_executor_optimize",
    "torch._C._set_graph_executor_optimize",
)

_C: Any = torch._C


def load_torchscript(path: str, device: torch.device, restore_shapes: bool) -> torch.nn.Module:
    """torch.jit.load is gone from torch 2.16, but the loader behind it is still there."""
    TORCHSCRIPT_FILES.require()
    SCRIPT_METHODS.require()
    from torch.jit._recursive import wrap_cpp_module

    loaded = _C.import_ir_module(_C.CompilationUnit(), path, device, {}, restore_shapes)
    return wrap_cpp_module(loaded)  # type: ignore[no-any-return]


def is_torchscript(module: torch.nn.Module) -> bool:
    return is_torchscript_class(type(module))


def is_torchscript_class(kind: type) -> bool:
    return any(base.__name__ == "ScriptModule" for base in kind.__mro__)


def script_module(module: Any) -> Any:
    return module._c


def script_forward(module: Any) -> Any:
    """None if the module has no forward, or if torch does not show it."""
    with SCRIPT_METHODS.attempted():
        if SCRIPT_METHODS.is_available and module._c._has_method("forward"):
            return module._c._get_method("forward")
    return None


def _nodes(module: Any, kind: str) -> Iterator[Any]:
    with SCRIPT_METHODS.required():
        for member in module.modules():
            for method in member._c._method_names():
                yield from script_method_graph(member, method).findAllNodes(kind)


def retarget_devices(module: torch.nn.Module, device: torch.device, every: bool) -> None:
    """A trace has the device of `every` `device=x.device` written in. In a scripted file, "cpu" is meant."""
    for constant in _nodes(module, "prim::Constant"):
        if constant.output().type().kind() == "DeviceObjType" and (every or constant.s("value") != "cpu"):
            constant.s_("value", str(device))


def reads_training_flag(module: torch.nn.Module) -> bool:
    return any(node.s("name") == "training" for node in _nodes(module, "prim::GetAttr"))


def traced_inputs(module: torch.nn.Module) -> list[tuple[tuple[int, ...], torch.dtype]]:
    method = script_forward(module)
    kinds = [value.type() for value in list(method.graph.inputs())[1:]] if method else []
    if not all(kind.kind() == "TensorType" and kind.sizes() is not None for kind in kinds):
        return []
    return [(tuple(kind.sizes()), kind.dtype()) for kind in kinds]


def script_method_graph(module: Any, method: str) -> Any:
    return module._c._get_method(method).graph


def inline_calls(graph: Any) -> None:
    with torchscript_optimized(True):  # or nested calls stay as they are
        _C._jit_pass_inline(graph)


def function_from_graph(graph: Any) -> Callable[..., Any]:
    return _C._create_function_from_graph("forward", graph)  # type: ignore[no-any-return]


def tensor_list_type() -> Any:
    return _C.ListType.ofTensors()


def script_callables() -> list[type]:
    return [getattr(_C, name) for name in ("ScriptFunction", "ScriptMethod") if hasattr(_C, name)]


@contextmanager
def torchscript_optimized(enabled: bool) -> Iterator[None]:
    if not SCRIPT_OPTIMIZER.is_available:
        yield
        return
    before = _C._get_graph_executor_optimize()
    _C._set_graph_executor_optimize(enabled)
    try:
        yield
    finally:
        _C._set_graph_executor_optimize(before)
