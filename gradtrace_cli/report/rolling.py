"""Rolls the repeated layers of a long list into one row each, so that it fits a screen and loses no surprise."""

from __future__ import annotations

import math
import re
import statistics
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

_FEWEST_TO_COMPARE = 4
_MOST_OUTLIERS = 3  # of one family
_SURPRISING_FACTOR = 4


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
        runs = consecutive_runs(map(int, texts))
        is_padded = any(text != str(int(text)) for text in texts)
        if not is_every_combination or is_padded or len(runs) > _MOST_RUNS:
            return "*"
        return "{" + ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs) + "}"

    return "".join(map(spelled, choices))


def outliers(values: Sequence[float]) -> dict[int, float]:
    """The positions of the few positive values that are far from the rest, each with its factor over the median.

    Far means beyond Tukey's fences on a log scale, so a gradient that falls steadily with depth has none.
    """
    if len(values) < _FEWEST_TO_COMPARE:
        return {}
    logs = [math.log(value) for value in values]
    low, middle, high = statistics.quantiles(logs, n=4, method="inclusive")
    fence = 1.5 * (high - low)
    far = [
        at
        for at, log in enumerate(logs)
        if not low - fence <= log <= high + fence and abs(log - middle) > math.log(_SURPRISING_FACTOR)
    ]
    far.sort(key=lambda at: -abs(logs[at] - middle))
    return {at: values[at] / math.exp(middle) for at in far[:_MOST_OUTLIERS]}


def whole_modules(names: Iterable[str], among: Collection[str]) -> Counter[str]:
    """The largest modules that hold only these of all the parameters, each with how many it holds."""
    names = list(names)
    mixed = {prefix for other in set(among).difference(names) for prefix in path_prefixes(other)}
    covers = {name: next((path for path in path_prefixes(name) if path not in mixed), name) for name in names}
    sizes = Counter(covers.values())
    return Counter(cover if sizes[cover] > 1 else name for name, cover in covers.items())
