"""The modules of `flow` as a tree that fits a screen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.names.rolling import name_of_family
from gradtrace_cli.queries.flow import ModuleShare


@dataclass
class TreeRow:
    """One row: a module, or the same module in each of several repeated layers."""

    name: str  # below its parent
    level: int
    members: list[ModuleShare]


def tree_rows(modules: Sequence[ModuleShare], rolled: bool) -> list[TreeRow]:
    listed = {row.module for row in modules}
    children: dict[str, list[ModuleShare]] = defaultdict(list)
    for row in modules:
        parents = [path for path in path_prefixes(row.module)[:-1] if path in listed]
        children[parents[-1] if parents else ""].append(row)

    def below(parents: Sequence[str], level: int) -> Iterator[TreeRow]:
        alike: dict[object, list[tuple[str, ModuleShare]]] = defaultdict(list)
        for parent in parents:
            for row in children[parent]:
                name = row.module.removeprefix(parent)
                is_repeat = rolled and name.lstrip(".").isdecimal()
                alike[None if is_repeat else name, row.kind].append((name, row))
        for family in alike.values():
            names, members = [name for name, _ in family], [row for _, row in family]
            yield TreeRow(name_of_family(names), level, members)
            yield from below([row.module for row in members if row.module], level + 1)

    return list(below([""], 0))


def fitting(modules: Sequence[ModuleShare], room: int) -> list[TreeRow]:
    """All of them if they fit. Otherwise repeats share a row, and the tree goes as deep as fits."""
    if len(modules) <= room:
        return tree_rows(modules, rolled=False)
    rows = tree_rows(modules, rolled=True)
    while len(rows) > room and (deepest := max(row.level for row in rows)):
        rows = [row for row in rows if row.level < deepest]
    return rows[:room]
