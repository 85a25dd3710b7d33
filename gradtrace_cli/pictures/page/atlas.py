"""Which groups get a drawing of their inside, and the name that each has in the page's address."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from gradtrace_cli.names.spelling import occurrences
from gradtrace_cli.pictures.dot import Drawing
from gradtrace_cli.pictures.folding.fold import Folding
from gradtrace_cli.pictures.folding.groups import NodeGroup, walk
from gradtrace_cli.pictures.measuring import Measured
from gradtrace_cli.pictures.names import Namer

# Over all drawings. They bound both the file and the time to lay it out.
MOST_BOXES_FOR_DETAIL = 1200
MOST_BOXES = 3000


def told_apart(names: Iterable[str]) -> list[str]:
    """add, mul, add gives add, mul, add (2)."""
    names = list(names)
    return [name if count == 1 else f"{name} ({count})" for name, count in zip(names, occurrences(names), strict=True)]


class Atlas:
    """All the drawings of one page: the overview, and one for the inside of each group that opens."""

    def __init__(self, measured: Measured, folding: Folding, namer: Namer, overview: Drawing) -> None:
        self._measured, self._folding, self._namer = measured, folding, namer
        self._calls = measured.selection.trace.calls
        self._call_numbers = occurrences(call.module for call in self._calls)
        self._called_again = {call.module for call, n in zip(self._calls, self._call_numbers, strict=True) if n > 1}
        self.parents = {child: group for group in walk(folding.tree) for child in group.children}
        self.drawings = {folding.tree: overview}
        self.remarks: list[str] = []
        self._draw_insides()
        self.numbers = {group: number for number, group in enumerate(self.drawings)}
        self.names = dict(zip(self.drawings, told_apart(map(self.name_of, self.drawings)), strict=True))

    def name_of(self, group: NodeGroup) -> str:
        """A module goes by its full path, which is likely to mean the same after the next render."""
        path = None if group.call is None else self._calls[group.call].module
        if group.call is None or not path:
            return self._namer.title(group)
        return f"{path}#{self._call_numbers[group.call]}" if path in self._called_again else path

    def _draw_insides(self) -> None:
        """From the top down, but first towards a fault and the first and last turns of a loop."""
        pending, put_off = deque(self._folding.tree.children), list[NodeGroup]()
        boxes = 0
        while pending:
            group = pending.popleft()
            if len(group.nodes) == 1:
                continue
            if boxes >= (MOST_BOXES if self._holds_structure(group) else MOST_BOXES_FOR_DETAIL):
                put_off.append(group)
                continue
            drawing = Drawing(self._folding.inside(group), self._namer, self._measured.highlighted)
            self.drawings[group] = drawing
            boxes += len(drawing.boxes)
            for child in group.children:
                is_end = group.kind == "repeat" and child in (group.children[0], group.children[-1])
                if child.marks or (is_end and self._is_outermost_end(child)):
                    pending.appendleft(child)
                else:
                    pending.append(child)
        if left := sum(len(inner.nodes) > 1 for group in put_off for inner in walk(group)):
            self.remarks.append(
                f"To keep the page small, {left:,} inner parts cannot be opened in it. --focus NAME draws any of them."
            )

    def _holds_structure(self, group: NodeGroup) -> bool:
        """Whether it is or holds a part of the model's own design, and no mere layer or turn of a loop."""
        modules = (inner for inner in walk(group) if inner.call is not None and not inner.layer)
        return any(self._calls[inner.call or 0].module not in self._called_again for inner in modules)

    def _is_outermost_end(self, group: NodeGroup) -> bool:
        """Whether it holds the very first or last turn of a loop."""
        repeat = self.parents[group]
        while self.parents[repeat].kind == "repeat":
            repeat = self.parents[repeat]
        return group.nodes[0] == repeat.nodes[0] or group.nodes[-1] == repeat.nodes[-1]
