"""Shortens module paths to endings that mean the same when they are typed back.

Tables, path labels and pictures have different amounts of room, so each has its own rule for how much to drop.
"""

from __future__ import annotations

import re
from collections import Counter
from functools import cached_property

from gradtrace_cli.model.trace import Names

LONG_PATH = 22  # in a box of a picture

_PATH = re.compile(r"(?<![^\s(])\w+(?:\.(?:\w+|\*|\{[0-9,-]+\})){2,}")
_REPEAT = re.compile(r"[0-9]+|\*|\{[0-9,-]+\}")
_SHORTEST_FROM_NUMBER = 24  # classifier.1.weight must not become 1.weight


class TableEndings:
    """The endings for the cells of a table. They are the same for every layer, and for a row that rolls several."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def needless_spans(self, text: str, keeps_list: bool) -> list[tuple[int, int]]:
        """Where a text has leading parts of paths that can go. With `keeps_list`, `layers.3` keeps its `layers`."""
        spans = []
        for path in _PATH.finditer(text):
            dropped = path[0].split(".")[: self._needless_parts(_parts_of_any_layer(path[0]), keeps_list)]
            if dropped:
                spans.append((path.start(), path.start() + len(".".join(dropped)) + 1))
        return spans

    @cached_property
    def _patterns(self) -> set[tuple[str, ...]]:
        return set(map(_parts_of_any_layer, [*self._names.modules, *self._names.parameters]))

    def _needless_parts(self, pattern: tuple[str, ...], keeps_list: bool) -> int:
        if pattern not in self._patterns:
            return 0
        most = len(pattern) - 2  # one part alone would be taken for a variable
        if "*" in pattern:
            number = pattern.index("*")
            says_enough = len(".".join(pattern[number:])) >= _SHORTEST_FROM_NUMBER
            most = min(most, number if says_enough and not keeps_list else number - 1)
        for count in range(most, 0, -1):
            ending = pattern[count:]
            is_variable = ending[0] in self._names.module_variables or ending[0] in self._names.variables
            if not is_variable and self._is_unique(ending):
                return count
        return 0

    def _is_unique(self, ending: tuple[str, ...]) -> bool:
        return sum(pattern[-len(ending) :] == ending for pattern in self._patterns) == 1


class PictureEndings:
    """The endings for the boxes of a picture."""

    def __init__(self, names: Names) -> None:
        self._paths = {*names.modules, *names.parameters}
        self._taken = {*self._paths, *names.module_variables, *names.variables}
        self._counts = Counter(ending for path in self._paths for ending in _endings(path))
        self._model = next((variable for variable, path in names.module_variables.items() if path == ""), None)

    def short(self, path: str) -> str:
        """A long path loses its first parts, as far as what is left still names it alone."""
        if path not in self._paths:
            return path
        shortest = path
        for ending in filter(self._can_be_typed, _endings(path)):
            # All the members of a list keep its name, so that they read alike.
            starts_at_list = ending.split(".")[1].isdecimal()
            if len(shortest) > LONG_PATH or (starts_at_list and shortest == path):
                shortest = ending
        return shortest

    def of_module(self, path: str) -> str:
        """The same, but `1.0`, which would be taken for a value, becomes `model[1][0]`."""
        short = self.short(path)
        if short[0].isdecimal() and self._model:
            return self._model + re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", f".{short}")
        return short

    def _can_be_typed(self, ending: str) -> bool:
        first = ending.partition(".")[0]
        return self._counts[ending] == 1 and not first.isdecimal() and first not in self._taken


def from_its_list(names: Names, path: str) -> str:
    """The ending for a step of a path label: transformer.h.3.mlp becomes h.3.mlp, if that is enough to find it."""
    match = re.search(r"\.([^.]+\.\d+(\..*)?)$", path)
    if match is None or any(match[1].split(".")[0] in taken for taken in (names.modules, names.module_variables)):
        return path
    return match[1] if sum(other.endswith(f".{match[1]}") for other in names.modules) == 1 else path


def _parts_of_any_layer(path: str) -> tuple[str, ...]:
    """`h.3.mlp` and `h.{0-2}.mlp` both give h, * and mlp."""
    return tuple("*" if _REPEAT.fullmatch(part) else part for part in path.split("."))


def _endings(path: str) -> list[str]:
    """Longest first. Each has a dot, because the resolver accepts no other ending as a name."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts) - 1)]
