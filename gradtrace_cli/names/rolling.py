"""Rolls names that differ only in numbers into one, such as `h.{0-4,7}.mlp`, which can be typed back as a pattern."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.names.spelling import consecutive_runs

T = TypeVar("T")

_NUMBER = re.compile(r"([0-9]+)")
# The 3 of h.3.mlp, h#3 and states[3] counts repeats. That of conv3 may or may not, so it is the last to be rolled.
_REPEAT = re.compile(r"(?<![^.#\[])[0-9]+(?![^.#\]])")
_MOST_RUNS = 4  # {0,2,4,6,8} says no more than *


def families(
    items: Sequence[T], name_of: Callable[[T], str], room: int, kind_of: Callable[[T], Hashable] = lambda _: None
) -> list[list[T]]:
    """Items of one kind whose names differ only in numbers, in order. A list that fits the room is not rolled."""
    rows = [[item] for item in items]
    for numbers in (_REPEAT, _NUMBER):
        if len(rows) <= room:
            break
        found: dict[Hashable, list[T]] = {}
        for item in items:
            found.setdefault((*numbers.split(name_of(item))[:: numbers.groups + 1], kind_of(item)), []).append(item)
        rows = list(found.values())
    return rows


def without_numbers(name: str) -> str:
    """The same for every repeat."""
    return _REPEAT.sub("*", name)


def name_of_family(names: Sequence[str]) -> str:
    """`h.{0-4,7}.mlp` where ranges say exactly which, and otherwise `h.*.mlp`."""
    parts = list(zip(*(_NUMBER.split(name) for name in names), strict=True))
    choices = [sorted(set(part), key=lambda text: (len(text), text)) for part in parts]
    is_every_combination = math.prod(map(len, choices)) == len(set(names))

    def spelled(texts: list[str]) -> str:
        if len(texts) == 1:
            return texts[0]
        numbers = list(map(int, texts))
        is_padded = any(text != str(int(text)) for text in texts)
        if not is_every_combination or is_padded or len(consecutive_runs(numbers)) > _MOST_RUNS:
            return "*"
        return _as_ranges(numbers)

    return "".join(map(spelled, choices))


def whole_modules(names: Iterable[str], among: Collection[str]) -> Counter[str]:
    """The largest modules that hold only these of all the parameters, each with how many it holds."""
    names = list(names)
    mixed = {prefix for other in set(among).difference(names) for prefix in path_prefixes(other)}
    covers = {name: next((path for path in path_prefixes(name) if path not in mixed), name) for name in names}
    sizes = Counter(covers.values())
    return Counter(cover if sizes[cover] > 1 else name for name, cover in covers.items())


def split_at_number(name: str) -> tuple[str, int, str] | None:
    """ "h.3.mlp" gives "h.", 3 and ".mlp". The last number counts, if it is a whole part of a path or follows #."""
    match = re.fullmatch(r"(.*[.#])(0|[1-9][0-9]{0,8})((?:\..*)?)", name)
    return (match[1], int(match[2]), match[3]) if match else None


def fold_numbered(names: Sequence[str]) -> str:
    """Names that differ only in the number that `split_at_number` finds, as one and in their order: h.{1-4,7}.mlp."""
    if len(names) == 1:
        return names[0]
    parts = [part for part in map(split_at_number, names) if part]
    before, _, after = parts[0]
    return before + _as_ranges(number for _, number, _ in parts) + after


def _as_ranges(numbers: Iterable[int]) -> str:
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in consecutive_runs(numbers)]
    return "{" + ",".join(runs) + "}"
