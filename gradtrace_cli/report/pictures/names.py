"""What a picture calls a tensor, a module or a group of operations."""

from __future__ import annotations

from collections import Counter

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
        totals, seen = Counter(call.module for call in trace.calls), Counter[str | None]()
        self._numbers = []
        for call in trace.calls:
            seen[call.module] += 1
            self._numbers.append(f"#{seen[call.module]}" if totals[call.module] > 1 else "")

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
        return self.short(found.module) + self._numbers[call] if found.module else found.kind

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
            label = self.variable(result) or (None if trace.tensors[result].name else label_of(trace, result))
            unnamed = trace.tensors[result].name is None and label == trace.name_of(result)
            return self.contents(group) if label is None or unnamed else label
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
    """Longest first. Each has a dot, as the rule for names demands."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts) - 1)]
