"""Finds the objects that the user's program holds, without going through all that its libraries do."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType

from gradtrace_cli.source.positions import USER, Positions

_ATOMS = (str, bytes, int, float, bool, type(None), CodeType, FrameType)


def reachable_from(starts: Iterable[object], positions: Positions) -> Iterator[object]:
    """Every object behind `starts`, each once. Of modules, classes and functions, only the user's are opened."""
    pending, seen = list(starts), set()
    while pending:
        value = pending.pop()
        if type(value) not in _ATOMS and id(value) not in seen:
            seen.add(id(value))
            yield value
            pending += _held_by(value, positions)


def _held_by(value: object, positions: Positions) -> list[object]:
    # type() and not isinstance(), which would wake a lazy proxy.
    if type(value) is FunctionType:
        return [value.__closure__, value.__defaults__]
    if issubclass(type(value), (ModuleType, type)):
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        file = getattr(module, "__dict__", {}).get("__file__")
        if not file or positions.kind_of_file(file) != USER:
            return []
    return gc.get_referents(value)
