"""Operations that can be drawn as one box."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gradtrace_cli.model.trace import Trace

# A "turn" is one pass through a loop's body, and a "span" is a stretch with nothing in common but its length.
Kind = Literal["op", "views", "call", "turn", "repeat", "span", "whole"]


@dataclass(eq=False, slots=True)
class Group:
    kind: Kind
    nodes: list[int]
    children: list[Group] = field(default_factory=list)
    signature: int = 0  # equal for groups that do the same thing
    marks: frozenset[str] = frozenset()  # the landmarks inside: nonfinite, zero, cut, root or focus
    troubles: frozenset[str] = frozenset()
    call: int | None = None
    layer: bool = False  # a library's module with no other inside it, such as a Linear
    turns: list[Group] = field(default_factory=list)  # of a repeat; `children` may bundle them
    position: int = 0  # of a turn in its loop, from 1

    @property
    def first_turn(self) -> Group:
        """What one turn of a repeat is like. Any other group stands for itself."""
        return self.turns[0] if self.turns else self


def gather(kind: Kind, children: Sequence[Group], signature: int = 0) -> Group:
    return Group(
        kind,
        [node for child in children for node in child.nodes],
        list(children),
        signature,
        frozenset().union(*(child.marks for child in children)),
        frozenset().union(*(child.troubles for child in children)),
    )


def repeat_of(turns: Sequence[Group]) -> Group:
    if len(turns) == 1:
        return turns[0]
    group = gather("repeat", turns, hash((len(turns), turns[0].signature)))
    group.turns = list(turns)
    return group


def walk(group: Group) -> Iterator[Group]:
    """Parents before their children."""
    pending = [group]
    while pending:
        found = pending.pop()
        yield found
        pending.extend(reversed(found.children))


def result_of(trace: Trace, group: Group) -> int:
    """The tensor that stands for what a group computed."""
    while group.kind != "call" and group.children:
        group = group.children[-1]
    output = None if group.call is None else trace.calls[group.call].output
    if output is not None and trace.tensors[output].node in group.nodes:
        return output
    made = trace.outputs[group.nodes[-1]]
    return next((tensor for tensor in made if trace.uses[tensor] or tensor in trace.roots), made[0])
