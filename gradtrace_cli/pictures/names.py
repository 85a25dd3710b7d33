"""What a picture calls a tensor, a module or a group of operations."""

from __future__ import annotations

from collections import Counter
from itertools import takewhile

from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.library_names import numbered_library_names
from gradtrace_cli.names.shortening import LONG_PATH, PictureEndings
from gradtrace_cli.names.spelling import occurrences
from gradtrace_cli.pictures.folding.groups import NodeGroup, members_of, result_of
from gradtrace_cli.queries.common.describe import label_of
from gradtrace_cli.report.text import plural

_LONG_EXPRESSION = 32
_MOST_LISTED = 4


class Namer:
    """The words for the tensors, module calls and groups of one trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._endings = PictureEndings(trace.names)
        self._call_totals = Counter(call.module for call in trace.calls)
        self._call_numbers = occurrences(call.module for call in trace.calls)
        self._in_library = numbered_library_names(trace)

    def short(self, path: str) -> str:
        return self._endings.short(path)

    def tensor(self, tensor: int) -> str:
        return self.short(self.in_full(tensor))

    def in_full(self, tensor: int) -> str:
        found = self._trace.tensors[tensor]
        if found.name is None and found.node is None:  # a value that was cut before it got a name
            site = self._trace.site_of(tensor)
            return site.expression or (f"a value of {site.location}" if site.location else "a value with no name")
        if found.name is None and tensor in self._in_library:
            return self._in_library[tensor]
        return label_of(self._trace, tensor)

    def has_name(self, tensor: int) -> bool:
        """Whether it goes by more than its node's id."""
        return self._trace.tensors[tensor].name is not None or self.tensor(tensor) != self._trace.name_of(tensor)

    def variable(self, tensor: int) -> str | None:
        """The tensor's name, unless that only says which module gave it."""
        name = self._trace.tensors[tensor].name
        return None if name is None or name.partition("#")[0] in self._trace.names.modules else name

    def call(self, call: int) -> str:
        found = self._trace.calls[call]
        if not found.module:
            return found.kind
        number = f"#{self._call_numbers[call]}" if self._call_totals[found.module] > 1 else ""
        return self._endings.of_module(found.module) + number

    def title(self, group: NodeGroup) -> str:
        trace = self._trace
        if group.call is not None:
            return self.call(group.call)
        if group.kind == "whole":
            return "whole graph"
        if group.kind == "repeat":
            return self._range(members_of(trace, group), f"{len(group.turns):,} turns of a loop")
        if group.kind == "span":
            return self._range(group.children, self._lines(group))
        if group.kind == "turn":
            return f"turn {group.position:,}"
        if group.kind == "op" and len(made := trace.outputs[group.nodes[0]]) > 1:
            names = [name for tensor in made if (name := self.variable(tensor) or self._in_library.get(tensor))]
            shown = names if len(names) <= _MOST_LISTED else [f"{names[0]} … {names[-1]}"]
            return ", ".join(shown) or self.contents(group)
        result = result_of(trace, group)
        if trace.tensors[result].name:
            return self.variable(result) or self._in_library.get(result) or self.contents(group)
        name = self.tensor(result)
        return name if self.has_name(result) and len(name) <= _LONG_EXPRESSION else self.contents(group)

    def source(self, group: NodeGroup) -> str:
        """The text of a line: the innermost that all of a group's operations ran under."""
        stacks = (reversed(self._trace.nodes[node].site.frames) for node in group.nodes)
        shared = [frames[0] for frames in takewhile(lambda frames: len(set(frames)) == 1, zip(*stacks, strict=False))]
        return shared[-1].text if shared else ""

    def _lines(self, group: NodeGroup) -> str:
        first, last = (self._trace.nodes[node].site.location for node in (group.nodes[0], group.nodes[-1]))
        if first is None or last is None or first == last:
            return self.contents(group)
        return f"{first} … {last.line if last.file == first.file else last}"

    def _range(self, ends: list[NodeGroup], otherwise: str) -> str:
        """From the first of some groups to the last, if both have names."""
        while ends[0].kind == "span":
            ends = [*ends[0].children, *ends[1:]]
        while ends[-1].kind == "span":
            ends = [*ends, *ends[-1].children]
        first, last = self._end(ends[0], 0), self._end(ends[-1], -1)
        if first is None or last is None:
            return otherwise
        holder, _, member = last.rpartition(".")
        is_long_list = member.isdecimal() and len(first) > LONG_PATH // 2 and first.rpartition(".")[0] == holder
        return f"{first} … {member if is_long_list else last}"

    def _end(self, group: NodeGroup, side: int) -> str | None:
        """The name of a group's first part (side 0) or its last (side -1)."""
        if group.kind == "repeat":
            return self._end(group.turns[side], side)
        if group.call is not None:
            return self.call(group.call)
        if group.kind == "turn" and not self.variable(result_of(self._trace, group)):
            inner = group.children[side]
            if inner.call is not None:
                return self.call(inner.call)
        result = result_of(self._trace, group)
        return self.tensor(result) if self.has_name(result) else None

    def contents(self, group: NodeGroup) -> str:
        """What a group is made of, in a few words."""
        if group.kind == "op":
            return self._trace.nodes[group.nodes[0]].op
        if group.call is not None:
            return self._trace.calls[group.call].kind
        if group.kind == "repeat":
            return f"{len(group.turns):,} × {self.contents(members_of(self._trace, group)[0])}"
        if group.kind == "function" and (called := self._called(group)):
            return called
        if group.kind in ("line", "span", "whole") or len(group.children) > _MOST_LISTED:
            return plural(len(group.nodes), "view" if group.kind == "views" else "operation")
        listed = ", ".join(map(self.contents, group.children))
        return f"({listed})" if group.kind == "turn" else listed

    def _called(self, group: NodeGroup) -> str | None:
        site = self._trace.nodes[group.nodes[-1]].site
        if group.layer and site.expression:
            return site.expression if len(site.expression) <= _LONG_EXPRESSION else _without_arguments(site.expression)
        function = group.function or (site.library.function if site.library else "")
        return f"{function}()" if function and "<" not in function else None


def _without_arguments(expression: str) -> str:
    """`Normal(mu, sigma).log_prob(x)` gives `Normal(…).log_prob(…)`."""
    kept, depth = "", 0
    for char in expression:
        depth -= char == ")"
        if depth <= 0:
            kept += char
        elif not kept.endswith("…"):
            kept += "…"
        depth += char == "("
    return kept
