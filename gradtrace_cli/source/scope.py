"""The variables that can be seen from a backward call: the first naming rule."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap, deque
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.names.spelling import Key, Variable, spell_accessor
from gradtrace_cli.torch_compat.wrappers import own_buffers, unwrap_module

# A scope can reach a whole data set, so the search is bounded. A name beyond the bounds can still be typed.
_DEEPEST = 3
_MOST_ITEMS = 64
_MOST_OBJECTS = 20_000

_CLOSED = (type, ModuleType, FunctionType, MethodType, str, bytes, int, float, torch.optim.Optimizer)
_INDEXED = (
    list,
    tuple,
    deque,
    Mapping,
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)
_NOTEBOOK_HISTORY = re.compile(r"_+|_i*\d*|_[iod]h|In|Out|__\w+__|exit|quit")


class Scope:
    """The variables that are visible at one point of the user's program."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables

    @classmethod
    def of_frames(cls, frames: Sequence[FrameType]) -> Scope:
        """As Python sees it from the innermost frame, and failing that from its callers."""
        return cls(ChainMap(*(names for frame in frames for names in (frame.f_locals, frame.f_globals))))

    def look_up(self, variable: Variable, run_properties: bool = True) -> object:
        value = self._variables.get(variable.root)
        try:
            for accessor in variable.accessors:
                if isinstance(accessor, Key):
                    # Anything else could load data or make nodes, and a defaultdict would grow.
                    if not isinstance(value, _INDEXED) or (isinstance(value, Mapping) and accessor.value not in value):
                        return None
                    value = value[accessor.value]  # type: ignore[index]
                    continue
                if not run_properties and isinstance(getattr(type(value), accessor, None), property):
                    return None
                if isinstance(value, nn.Module) and not hasattr(value, accessor):
                    value = unwrap_module(value)
                value = getattr(value, accessor)
        except Exception:  # the user's own __getattr__ and __getitem__ run here
            return None
        return value

    def frozen(self) -> Scope:
        """The variables as they are now, whatever is assigned later. A trace among them would keep itself alive."""
        variables = self._in_order()
        return Scope(
            {name: value for name, value in variables if not type(value).__module__.startswith("gradtrace_cli")}
        )

    def _in_order(self) -> list[tuple[str, Any]]:
        """The innermost scope first."""
        names = {name: None for mapping in getattr(self._variables, "maps", [self._variables]) for name in mapping}
        return [(name, self._variables[name]) for name in names]

    def search(self) -> Iterator[tuple[str, Tensor | nn.Module]]:
        """Tensors and modules with their names, the shortest first."""
        pending = deque(
            (name, value, 0)
            for name, value in self._in_order()
            if name.isidentifier() and not _NOTEBOOK_HISTORY.fullmatch(name)
        )
        opened: set[int] = set()
        while pending:
            name, value, depth = pending.popleft()
            # type() and not isinstance(), which would wake a lazy proxy.
            if issubclass(type(value), (Tensor, nn.Module)):
                yield name, value
            if depth < _DEEPEST and id(value) not in opened and len(opened) < _MOST_OBJECTS:
                opened.add(id(value))
                pending.extend((name + accessor, member, depth + 1) for accessor, member in _members(value))


def _members(value: Any) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, (*_CLOSED, Tensor)):
        return
    if issubclass(kind, nn.Module):
        # Parameters and children have their own rule. This finds buffers, and what the module never registered.
        for path, module in value.named_modules():
            prefix = f".{path}" if path else ""
            for name, member in (*vars(module).items(), *own_buffers(module)):
                if name[:1] != "_" and issubclass(type(member), (Tensor, nn.Module, list, tuple, dict)):
                    yield f"{prefix}.{name}", member
    elif issubclass(kind, dict):
        for key, member in itertools.islice(dict.items(value), _MOST_ITEMS):
            if type(key) in (str, int):
                yield spell_accessor(Key(key)), member
    elif issubclass(kind, (list, tuple, deque)):
        yield from ((f"[{index}]", member) for index, member in enumerate(itertools.islice(value, _MOST_ITEMS)))
    elif not kind.__module__.startswith(("gradtrace_cli", "IPython", "ipykernel", "_pytest")):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        public = [(f".{name}", member) for name, member in attributes.items() if str(name)[:1] != "_"]
        yield from public[:_MOST_ITEMS]
