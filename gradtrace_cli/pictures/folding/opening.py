"""Chooses which groups are drawn open, as a frame around their parts, and which as one box."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gradtrace_cli.model.trace import Trace
from gradtrace_cli.pictures.folding.groups import NodeGroup, repeat_of

COMFORTABLE_BOXES = 17  # a column of these fills a screen
_MOST_BOXES = 30  # leaves and cuts come on top of these
_MINOR_PART = 0.05  # of all the operations
_SPARSE_BOXES = 8  # up to here there is room for the operations of one line


@dataclass
class Unfolding:
    """The choice of which groups are drawn open, as a frame around their parts, and which as one box."""

    top: NodeGroup
    opened: dict[NodeGroup, list[NodeGroup]] = field(
        default_factory=dict
    )  # each with the parts that are drawn in its place
    stands_for: dict[NodeGroup, NodeGroup] = field(
        default_factory=dict
    )  # from the later turns of a repeat to the whole of it

    def __post_init__(self) -> None:
        self.opened[self.top] = self.top.children

    def closed(self) -> list[NodeGroup]:
        """In forward order."""
        found, pending = [], [self.top]
        while pending:
            group = pending.pop()
            if group in self.opened:
                pending.extend(reversed(self.opened[group]))
            else:
                found.append(group)
        return found

    def open(self, group: NodeGroup) -> list[NodeGroup]:
        """One turn shows what a repeat is made of, so the rest stay rolled up."""
        parts = group.children
        if group.kind == "repeat":
            parts = [group.turns[0], repeat_of(group.turns[1:])]
            self.stands_for[parts[1]] = group if len(group.turns) > 2 else parts[1]
        self.opened[group] = parts
        return parts

    def open_all(
        self, wanted: Callable[[NodeGroup], bool], unroll: Callable[[NodeGroup], bool] = lambda _: False
    ) -> None:
        pending = self.closed()
        while pending:
            group = pending.pop()
            if group.kind == "repeat" and unroll(group):
                self.opened[group] = group.turns
                pending.extend(group.turns)
            elif group.children and group not in self.stands_for and wanted(group):
                pending.extend(self.open(group))


def is_composite(group: NodeGroup) -> bool:
    """Whether opening it shows structure, and not only how a library spells one layer."""
    if group.kind == "repeat":
        return is_composite(group.turns[0])
    if group.kind == "line":
        return any(map(is_composite, group.children))
    return bool(group.children) and not group.layer and group.kind != "views"


def within_depth(trace: Trace, group: NodeGroup, depth: int) -> bool:
    """Depth counts the parts of a module's path, as it does for `flow`."""
    if group.kind == "repeat":
        return within_depth(trace, group.turns[0], depth)
    path = None if group.call is None else trace.calls[group.call].module
    return is_composite(group) and (not path or path.count(".") + 1 < depth)


def open_to_landmarks(unfolding: Unfolding, comfortable: int) -> None:
    """Groups nearest to the root are opened first, because a zero there may be the cause of the others."""
    for mark, limit in (("fault", _MOST_BOXES), ("root", comfortable)):
        while True:
            closed = unfolding.closed()
            marked = (g for g in reversed(closed) if mark in g.marks and _can_open(unfolding, g, mark == "fault"))
            group = next((g for g in marked if len(closed) + _growth(g) <= limit), None)
            if group is None:
                break
            _open_with_first_turn(unfolding, group)


def open_while_legible(
    trace: Trace, unfolding: Unfolding, allowed: Callable[[NodeGroup], bool], comfortable: int
) -> None:
    """The largest first, and modules of one class together if there is room, so that like is drawn alike."""
    family = partial(_family, trace)
    sampled = {family(group) for group in unfolding.opened if group.kind == "turn"}  # one turn shows a loop's body
    while True:
        closed = unfolding.closed()
        room = comfortable - _boxes(closed)
        candidates = [g for g in closed if _is_worth_opening(unfolding, g) and allowed(g) and family(g) not in sampled]
        largest = _largest_that_fits(unfolding, candidates, room, len(closed))
        if largest is None:
            return
        alike = [group for group in candidates if family(group) == family(largest) and group.kind != "repeat"]
        if sum(map(_growth, alike)) > room or largest.kind == "repeat":
            alike = [largest]
            sampled.add(family(largest))
        for group in alike:
            _open_with_first_turn(unfolding, group)


def _family(trace: Trace, group: NodeGroup) -> object:
    """The same for the modules of one class, and for the turns of one loop."""
    inner = group.first_turn
    if inner.call is None:
        return inner.signature if inner.kind == "turn" else group
    return trace.calls[inner.call].kind


def _is_worth_opening(unfolding: Unfolding, group: NodeGroup) -> bool:
    return _can_open(unfolding, group) and not _is_minor_stack(unfolding, group.first_turn)


def _largest_that_fits(unfolding: Unfolding, groups: list[NodeGroup], room: int, boxes: int) -> NodeGroup | None:
    fitting = [group for group in groups if _growth(group) <= room or _hides_too_much(unfolding, group, boxes)]
    return max(fitting, key=lambda group: len(group.nodes), default=None)


def open_lines(unfolding: Unfolding, allowed: Callable[[NodeGroup], bool]) -> None:
    """If a few lines are all there is."""
    closed = unfolding.closed()
    boxes = len(closed)
    for group in closed:
        if group.kind == "line" and allowed(group) and boxes + _growth(group) <= _SPARSE_BOXES:
            boxes += _growth(group)
            unfolding.open(group)


def _is_minor_stack(unfolding: Unfolding, group: NodeGroup) -> bool:
    """A few layers in a row, in a large model, make the picture longer and show no branch."""
    is_stack = all(part.first_turn.layer for part in group.children)
    return is_stack and len(group.nodes) < _MINOR_PART * len(unfolding.top.nodes)


def _hides_too_much(unfolding: Unfolding, group: NodeGroup, boxes: int) -> bool:
    """A long picture is better than one in which the whole model is one box."""
    holds_most = group.kind != "repeat" and 2 * len(group.nodes) > len(unfolding.top.nodes)
    return holds_most and boxes + _growth(group) <= _MOST_BOXES


def _can_open(unfolding: Unfolding, group: NodeGroup, lines: bool = False) -> bool:
    return (is_composite(group) or (lines and group.kind == "line")) and group not in unfolding.stands_for


def _growth(group: NodeGroup) -> int:
    """How many more boxes there are once it is opened."""
    return _growth(group.turns[0]) + 1 if group.kind == "repeat" else _boxes(group.children) - 1


def _boxes(groups: list[NodeGroup]) -> int:
    """About how many they take. Not every reshape can join the box before it, so each counts a little."""
    return len(groups) - 2 * sum(group.reshapes for group in groups) // 3


def _open_with_first_turn(unfolding: Unfolding, group: NodeGroup) -> None:
    while group.kind == "repeat":
        group = unfolding.open(group)[0]
    unfolding.open(group)
