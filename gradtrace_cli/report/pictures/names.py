"""What a picture calls a tensor, a module or a group of operations."""

from __future__ import annotations

from collections import Counter

from gradtrace_cli.model.spelling import occurrences
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.common.describe import label_of
from gradtrace_cli.report.pictures.folding.groups import Group, result_of
from gradtrace_cli.report.text import plural

_LONG_PATH = 22
_MOST_LISTED = 4


class Namer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        names = trace.names
        self._paths = {*names.modules, *names.parameters}
        self._taken = {*self._paths, *names.module_variables, *names.variables}
        self._endings = Counter(ending for path in self._paths for ending in _endings(path))
        self._call_totals = Counter(call.module for call in trace.calls)
        self._call_numbers = occurrences(call.module for call in trace.calls)

    def short(self, path: str) -> str:
        """A long path loses its first parts, as far as what is left still names it alone."""
        shortest = path
        if path in self._paths:
            for ending in _endings(path):
                first = ending.partition(".")[0]
                typeable = self._endings[ending] == 1 and not first.isdecimal() and first not in self._taken
                # All the members of a list keep its name, so that they read alike.
                in_list = ending.split(".")[1].isdecimal()
                if typeable and (len(shortest) > _LONG_PATH or (in_list and shortest == path)):
                    shortest = ending
        return shortest

    def tensor(self, tensor: int) -> str:
        return self.short(label_of(self._trace, tensor))

    def variable(self, tensor: int) -> str | None:
        """The tensor's name, unless that only says which module gave it."""
        name = self._trace.tensors[tensor].name
        return None if name is None or name.partition("#")[0] in self._trace.names.modules else name

    def call(self, call: int) -> str:
        found = self._trace.calls[call]
        if not found.module:
            return found.kind
        number = f"#{self._call_numbers[call]}" if self._call_totals[found.module] > 1 else ""
        return self.short(found.module) + number

    def title(self, group: Group) -> str:
        trace = self._trace
        if group.call is not None:
            return self.call(group.call)
        if group.kind == "whole":
            return "whole graph"
        if group.kind == "op" and len(made := trace.outputs[group.nodes[0]]) > 1:
            names = [name for tensor in made if (name := self.variable(tensor))]
            shown = names if len(names) <= _MOST_LISTED else [f"{names[0]} … {names[-1]}"]
            return ", ".join(shown) or self.contents(group)
        if group.kind in ("op", "views"):
            result = result_of(trace, group)
            if trace.tensors[result].name:
                return self.variable(result) or self.contents(group)
            label = label_of(trace, result)
            is_only_an_id = label == trace.name_of(result)
            return self.contents(group) if is_only_an_id else label
        if group.kind == "turn":
            return f"turn {group.position:,}"
        ends = group.turns or group.children
        while ends[0].kind == "span":
            ends = [*ends[0].children, *ends[1:]]
        while ends[-1].kind == "span":
            ends = [*ends, *ends[-1].children]
        first, last = self._end(ends[0], 0), self._end(ends[-1], -1)
        holder, _, member = last.rpartition(".")
        is_long_list = member.isdecimal() and len(first) > _LONG_PATH // 2 and first.rpartition(".")[0] == holder
        return f"{first} … {member if is_long_list else last}"

    def _end(self, group: Group, side: int) -> str:
        """The name of a group's first part (side 0) or its last (side -1)."""
        if group.kind == "repeat":
            return self._end(group.turns[side], side)
        if group.call is not None:
            return self.call(group.call)
        if group.kind == "turn" and not self.variable(result_of(self._trace, group)):
            inner = group.children[side]
            if inner.call is not None:
                return self.call(inner.call)
        return self.tensor(result_of(self._trace, group))

    def contents(self, group: Group) -> str:
        """What a group is made of, in a few words."""
        if group.kind == "op":
            return self._trace.nodes[group.nodes[0]].op
        if group.call is not None:
            return self._trace.calls[group.call].kind
        if group.kind == "repeat":
            return f"{len(group.turns):,} × {self.contents(group.turns[0])}"
        if group.kind in ("span", "whole") or len(group.children) > _MOST_LISTED:
            return plural(len(group.nodes), "view" if group.kind == "views" else "operation")
        listed = ", ".join(map(self.contents, group.children))
        return f"({listed})" if group.kind == "turn" else listed


def _endings(path: str) -> list[str]:
    """Longest first. Each has a dot, because the resolver accepts no other ending as a name."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts) - 1)]
