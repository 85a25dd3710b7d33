"""Chooses which groups are drawn open, as a frame around their parts, and which as one box."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from gradtrace_cli.model.trace import Trace
from gradtrace_cli.report.pictures.folding.groups import Group, repeat_of

_COMFORTABLE_BOXES = 17  # a column of these fills a screen
_MOST_BOXES = 30  # leaves and cuts come on top of these
_URGENCY = ("nonfinite", "cut", "zero", "root")


@dataclass
class Unfolding:
    top: Group
    opened: dict[Group, list[Group]] = field(default_factory=dict)  # each with the parts that are drawn in its place
    stands_for: dict[Group, Group] = field(default_factory=dict)  # from the later turns of a repeat to the whole of it

    def __post_init__(self) -> None:
        self.opened[self.top] = self.top.children

    def closed(self) -> list[Group]:
        """In forward order."""
        found, pending = [], [self.top]
        while pending:
            group = pending.pop()
            if group in self.opened:
                pending.extend(reversed(self.opened[group]))
            else:
                found.append(group)
        return found

    def open(self, group: Group) -> list[Group]:
        """One turn shows what a repeat is made of, so the rest stay rolled up."""
        parts = group.children
        if group.kind == "repeat":
            parts = [group.turns[0], repeat_of(group.turns[1:])]
            self.stands_for[parts[1]] = group if len(group.turns) > 2 else parts[1]
        self.opened[group] = parts
        return parts

    def open_all(self, wanted: Callable[[Group], bool], unroll: Callable[[Group], bool] = lambda _: False) -> None:
        pending = self.closed()
        while pending:
            group = pending.pop()
            if group.kind == "repeat" and unroll(group):
                self.opened[group] = group.turns
                pending.extend(group.turns)
            elif group.children and group not in self.stands_for and wanted(group):
                pending.extend(self.open(group))


def is_composite(group: Group) -> bool:
    """Whether opening it shows structure, and not only how a library spells one layer."""
    if group.kind == "repeat":
        return is_composite(group.turns[0])
    return bool(group.children) and not group.layer and group.kind != "views"


def within_depth(trace: Trace, group: Group, depth: int) -> bool:
    """Depth counts the parts of a module's path, as it does for `flow`."""
    if group.kind == "repeat":
        return within_depth(trace, group.turns[0], depth)
    path = None if group.call is None else trace.calls[group.call].module
    return is_composite(group) and (not path or path.count(".") + 1 < depth)


def open_to_landmarks(unfolding: Unfolding) -> None:
    """Groups nearest to the root are opened first, because a zero there may be the cause of the others."""
    for mark in _URGENCY:
        limit = _MOST_BOXES if mark != "root" else _COMFORTABLE_BOXES
        while True:
            closed = unfolding.closed()
            marked = (g for g in reversed(closed) if mark in g.marks and _can_open(unfolding, g))
            group = next((g for g in marked if len(closed) + _growth(g) <= limit), None)
            if group is None:
                break
            _open_with_first_turn(unfolding, group)


def open_while_legible(trace: Trace, unfolding: Unfolding, allowed: Callable[[Group], bool]) -> None:
    """The largest first, and modules of one class together if there is room, so that like is drawn alike."""

    def family(group: Group) -> object:
        inner = group.first_turn
        if inner.call is None:
            return inner.signature if inner.kind == "turn" else group
        return group.kind, trace.calls[inner.call].kind

    sampled = {family(group) for group in unfolding.opened if group.kind == "turn"}  # one turn shows a loop's body
    while True:
        closed = unfolding.closed()
        room = _COMFORTABLE_BOXES - len(closed)
        candidates = [g for g in closed if _can_open(unfolding, g) and allowed(g) and family(g) not in sampled]
        largest = max((g for g in candidates if _growth(g) <= room), key=lambda g: len(g.nodes), default=None)
        if largest is None:
            return
        alike = [group for group in candidates if family(group) == family(largest)]
        if sum(map(_growth, alike)) > room or largest.kind == "repeat":
            alike = [largest]
            sampled.add(family(largest))
        for group in alike:
            _open_with_first_turn(unfolding, group)


def _can_open(unfolding: Unfolding, group: Group) -> bool:
    return is_composite(group) and group not in unfolding.stands_for


def _growth(group: Group) -> int:
    """How many more boxes there are once it is opened."""
    return _growth(group.turns[0]) + 1 if group.kind == "repeat" else len(group.children) - 1


def _open_with_first_turn(unfolding: Unfolding, group: Group) -> None:
    while group.kind == "repeat":
        group = unfolding.open(group)[0]
    unfolding.open(group)
