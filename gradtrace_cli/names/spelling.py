"""The grammar of names. Text is parsed here and never evaluated."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from gradtrace_cli.model.errors import GradtraceError

LONGEST_NAME = 1000

_IDENTIFIER = r"[^\W\d]\w*"
_ACCESSOR = re.compile(r"""\.(\w+)|\[\s*(-?[0-9]{1,18}|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*\]""")


@dataclass(frozen=True, slots=True)
class Key:
    """A literal subscript. An attribute is a plain string."""

    value: int | str


@dataclass(frozen=True, slots=True)
class Variable:
    """A variable with attributes and literal subscripts, such as `batch["x"].data`."""

    root: str
    accessors: tuple[str | Key, ...] = ()

    def __str__(self) -> str:
        return self.root + "".join(map(spell_accessor, self.accessors))


@dataclass(frozen=True)
class Spelling:
    """A typed name, split from its `#2`, `#-1` or `#*`, and read in each way that it can be."""

    text: str
    stem: str
    pick: int | None = None
    every: bool = False

    @cached_property
    def variable(self) -> Variable | None:
        root = re.match(_IDENTIFIER, self.stem)
        if root is None:
            return None
        accessors: list[str | Key] = []
        position = root.end()
        while position < len(self.stem):
            accessor = _ACCESSOR.match(self.stem, position)
            if accessor is None:
                return None
            try:
                accessors.append(accessor[1] or Key(ast.literal_eval(accessor[2])))
            except (SyntaxError, ValueError):
                return None
            position = accessor.end()
        return Variable(root[0], tuple(accessors))

    @cached_property
    def local(self) -> tuple[str | None, str] | None:
        """The function, if one is given, and the variable. That may be an entry, as in `losses["reg"]`."""
        match = re.fullmatch(rf"(?:([^:\[]+):)?({_IDENTIFIER}(?:\[.+\])?)", self.stem)
        variable = Spelling(match[2], match[2]).variable if match else None
        return (match[1], str(variable)) if match and variable else None

    @cached_property
    def line(self) -> tuple[str, int] | None:
        match = re.fullmatch(r"(.+):([0-9]{1,9})", self.stem)
        return (match[1], int(match[2])) if match else None

    @cached_property
    def node(self) -> tuple[int, int | None] | None:
        """The node's number and, as in `n17.1`, which of its outputs."""
        match = re.fullmatch(r"n([0-9]{1,12})(?:\.([0-9]{1,9}))?", self.stem)
        if match is None:
            return None
        return int(match[1]), (int(match[2]) if match[2] else None)


class Purpose(Enum):
    """What to do, while the program runs, with a tensor that a question names."""

    DIFFERENTIATE = auto()  # make it require grad
    HOLD = auto()  # keep it alive until the backward call
    FOLLOW = auto()  # notice the cuts that its value goes through


def parse_name(text: str) -> Spelling:
    text = text.strip()
    if not text:
        raise GradtraceError("A name is empty. `gradtrace grads` lists every name.")
    if len(text) > LONGEST_NAME:
        raise GradtraceError(f"A name has {len(text):,} characters; the limit is {LONGEST_NAME:,}.")
    match = re.fullmatch(r"(.+)#(\*|-?[0-9]{1,12})", text)
    if match is None:
        return Spelling(text, text)
    if match[2] == "*":
        return Spelling(text, match[1], every=True)
    if int(match[2]) == 0:
        raise GradtraceError(f"'{text}': values count from 1. {match[1]}#1 is the first, {match[1]}#-1 the last.")
    return Spelling(text, match[1], pick=int(match[2]))


def occurrences(items: Iterable[Hashable]) -> list[int]:
    """Numbers the repeats of each item from 1, as `#` does: a, b, a gives 1, 1, 2."""
    seen: Counter[Hashable] = Counter()
    numbers = []
    for item in items:
        seen[item] += 1
        numbers.append(seen[item])
    return numbers


def consecutive_runs(numbers: Iterable[int]) -> list[list[int]]:
    """The first and last number of each run: 1, 2, 3, 7 gives [1, 3] and [7, 7]."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return runs


def spell_accessor(accessor: str | Key) -> str:
    if isinstance(accessor, str):
        return f".{accessor}"
    if isinstance(accessor.value, str) and accessor.value.isprintable() and not {'"', "\\"} & set(accessor.value):
        return f'["{accessor.value}"]'
    return f"[{accessor.value!r}]"


def function_matches(function: str, typed: str | None) -> bool:
    """`forward` and `Block.forward` both name Block.forward."""
    return typed is None or function == typed or function.endswith(f".{typed}")
