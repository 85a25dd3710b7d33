"""Edits a copy of a TorchScript graph, to put a marker operation before and after each call and each operation.

The markers come back to Python and do nothing to the tensors, so the autograd graph is that of a plain run.
"""

from __future__ import annotations

import linecache
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from gradtrace_cli.model.trace import Location
from gradtrace_cli.torch_compat.jit import (
    function_from_graph,
    inline_calls,
    script_forward,
    script_method_graph,
    script_module,
    tensor_list_type,
)
from gradtrace_cli.torch_compat.wrappers import own_members

_SCRIPTED_LINE = re.compile(r'File "(.+)", line (\d+)')
_TRACED_LINE = re.compile(r"^(.+)\((\d+)\): (\S+)$", re.MULTILINE)
_CALLS = ("prim::CallMethod", "prim::CallFunction")
_listeners: list[Any] = []  # each has the methods `before` and `after`
_UNPACKING = ("prim::TupleUnpack", "prim::ListUnpack")


@dataclass
class ScriptMark:
    """One marked node: an operation, or else a call, perhaps of a module."""

    frames: tuple[Location, ...]
    traced: bool  # its frames are a whole stack, not one line
    operation: str | None = None
    module: Callable[[], nn.Module | None] = lambda: None
    names: tuple[str | None, ...] = ()


@cache
def _markers() -> torch.library.Library:
    library = torch.library.Library("gradtrace", "FRAGMENT")
    # Conservative aliasing keeps the compiler from moving or dropping operations that return nothing.
    library.define("before(int mark) -> ()", alias_analysis="CONSERVATIVE")
    library.define("after(int mark, Tensor[] inputs, Tensor[] outputs) -> ()", alias_analysis="CONSERVATIVE")
    library.impl("before", lambda *args: _listeners[-1].before(*args), "CompositeImplicitAutograd")
    library.impl("after", lambda *args: _listeners[-1].after(*args), "CompositeImplicitAutograd")
    return library


def marked_forward(module: nn.Module) -> tuple[Callable[..., Any], list[ScriptMark]]:
    """A function that runs the module's forward with markers, and what each marker stands for."""
    _markers()
    marks: list[ScriptMark] = []
    graph = _with_calls_marked(module, "forward", marks)
    inline_calls(graph)
    for node in list(_all_nodes(graph)):
        if not node.kind().startswith(("prim::", "gradtrace::")) and _makes_tensors(node):
            _surround(graph, node, marks, node.kind().split("::")[1])
    function = function_from_graph(graph)

    def forward(module: nn.Module, listener: Any, *args: Any, **kwargs: Any) -> Any:
        _listeners.append(listener)
        try:
            return function(script_module(module), *_positional(module, args, kwargs))
        finally:
            _listeners.pop()

    return forward, marks


def _positional(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A function made from a graph has lost the names and defaults of its arguments."""
    values, left = list(args), dict(kwargs)
    for argument in script_forward(module).schema.arguments[1 + len(args) :]:
        if argument.name not in left and not argument.has_default_value():
            raise TypeError(f"forward() is missing its argument '{argument.name}'")
        values.append(left.pop(argument.name, argument.default_value))
    if left:
        raise TypeError(f"forward() has no argument '{next(iter(left))}'")
    return values


def _all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _all_nodes(inner)


def _with_calls_marked(module: nn.Module, method: str, marks: list[ScriptMark]) -> Any:
    """Submodules are inlined here and not by torch, which would forget the line that called each."""
    graph = script_method_graph(module, method).copy()
    modules = {next(graph.inputs()).unique(): module}
    nodes = list(_all_nodes(graph))
    for node in nodes:  # first, while the calls whose results they name are still there
        if node.kind() in _UNPACKING and _makes_tensors(node):
            _surround(graph, node, marks, None)
    for node in nodes:
        owner = modules.get(node.inputsAt(0).unique()) if node.inputsSize() else None
        if node.kind() == "prim::GetAttr" and owner is not None:
            member = own_members(owner).get(node.s("name"))
            if isinstance(member, nn.Module):
                modules[node.output().unique()] = member
        elif node.kind() in _CALLS:
            mark = _surround(graph, node, marks, None)
            if node.kind() == "prim::CallMethod" and owner is not None:
                if owner is not module:
                    mark.module = weakref.ref(owner)
                inner = _with_calls_marked(owner, node.s("name"), marks)
                graph.setInsertPoint(node)
                results = graph.insertGraph(inner, list(node.inputs()))
                graph.setInsertPoint(graph.return_node())
                node.output().replaceAllUsesWith(results[0])
                node.destroy()
    return graph


def _is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")


def _is_tensor_list(value: Any) -> bool:
    return bool(value.type().kind() == "ListType" and value.type().getElementType().kind() == "TensorType")


def _makes_tensors(node: Any) -> bool:
    return any(_is_tensor(value) or _is_tensor_list(value) for value in node.outputs())


def _surround(graph: Any, node: Any, marks: list[ScriptMark], operation: str | None) -> ScriptMark:
    maker = node
    while maker.kind() in _UNPACKING:  # it has no line of its own
        maker = maker.input().node()
    frames, traced = _source_of(maker)
    line = frames[0].text if frames and not traced else ""
    names = tuple(_variable_name(value, line) for value in node.outputs() if _is_tensor(value))
    marks.append(ScriptMark(frames, traced, operation, names=names))
    graph.setInsertPoint(node)
    number = graph.insertConstant(len(marks) - 1)
    graph.insertNode(graph.create("gradtrace::before", [number], 0))
    inputs = _tensor_list(graph, [] if operation is None else list(node.inputs()))
    after = graph.create("gradtrace::after", [number, inputs], 0)
    after.insertAfter(node)
    graph.setInsertPoint(after)
    after.addInput(_tensor_list(graph, list(node.outputs())))
    graph.setInsertPoint(graph.return_node())
    return marks[-1]


def _tensor_list(graph: Any, values: list[Any]) -> Any:
    if len(values) == 1 and values[0].type().kind() == "TupleType":
        kinds = values[0].type().elements()
        unpack = graph.insertNode(graph.create("prim::TupleUnpack", values, len(kinds)))
        values = [value.setType(kind) for value, kind in zip(unpack.outputs(), kinds, strict=True)]
    lists = [value for value in values if _is_tensor_list(value)]
    if lists and not any(map(_is_tensor, values)):
        return lists[0]
    built = graph.insertNode(graph.create("prim::ListConstruct", list(filter(_is_tensor, values)), 1))
    return built.output().setType(tensor_list_type())


def _variable_name(value: Any, line: str) -> str | None:
    """The compiler calls the values of `h` h, h.1 and, in a saved file, h0.1. Its own temporaries are numbers."""
    name = value.debugName().split(".")[0]
    assigned = re.match(r"([\w\s,()]+?)\s*(:[^=]+|[-+*/@])?=(?!=)", line)
    targets = re.findall(r"\w+", assigned[1]) if assigned else []
    return next((found for found in (name, name.rstrip("0123456789")) if found in targets), None)


def _original_source(node: Any) -> str:
    """A saved file also quotes the code that torch generated for it, which the user has never seen."""
    return str(node.sourceRange()).partition("Serialized   File")[0]


def _source_of(node: Any) -> tuple[tuple[Location, ...], bool]:
    source = _original_source(node)
    scripted = _SCRIPTED_LINE.search(source)
    if scripted:
        text = re.search(r"(.*)\n.*<--- HERE", source)
        return (Location(scripted[1], int(scripted[2]), "forward", text[1].strip() if text else ""),), False
    stack = [(file, int(line), function) for file, line, function in _TRACED_LINE.findall(source)]
    # The frames beyond the outermost forward are those of the script that did the tracing.
    last = max((index for index, frame in enumerate(stack) if frame[2] == "forward"), default=0)
    frames = tuple(Location(*frame, linecache.getline(frame[0], frame[1]).strip()) for frame in stack[: last + 1])
    return frames, bool(frames)
