"""Shortens the module paths in a table to endings that mean the same when they are typed back."""

from __future__ import annotations

import re
from functools import cached_property, partial

from rich.text import Text

from gradtrace_cli.model.trace import Names
from gradtrace_cli.report.table import Shortener

_PATH = re.compile(r"(?<![^\s(])\w+(?:\.(?:\w+|\*|\{[0-9,-]+\})){2,}")
_REPEAT = re.compile(r"[0-9]+|\*|\{[0-9,-]+\}")
_SHORTEST_FROM_NUMBER = 24  # classifier.1.weight must not become 1.weight


def _pattern(path: str) -> tuple[str, ...]:
    """The same for every layer, and for a row that stands for several."""
    return tuple("*" if _REPEAT.fullmatch(part) else part for part in path.split("."))


class Endings:
    def __init__(self, names: Names) -> None:
        self._names = names

    @property
    def shorteners(self) -> list[Shortener]:
        """model.layers.3.self_attn.q_proj.weight loses `model`, and then `layers`."""
        return [partial(self._shortened, keeps_list=keeps) for keeps in (True, False)]

    @cached_property
    def _patterns(self) -> set[tuple[str, ...]]:
        return set(map(_pattern, [*self._names.modules, *self._names.parameters]))

    def _shortened(self, text: Text, keeps_list: bool) -> Text:
        for match in reversed(list(_PATH.finditer(text.plain))):
            dropped = match[0].split(".")[: self._needless_parts(_pattern(match[0]), keeps_list)]
            if dropped:
                text = text[: match.start()] + text[match.start() + len(".".join(dropped)) + 1 :]
        return text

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
