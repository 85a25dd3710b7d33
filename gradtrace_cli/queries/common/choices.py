"""The choices that a path makes: the modules and named tensors on it that some other path goes around."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradtrace_cli.model.corridor import Corridor
from gradtrace_cli.model.modules import calls_outward
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.shortening import from_its_list

_PRIME = (1 << 61) - 1
_MOST_CHOICES_INSIDE = 8  # an attention layer is one choice; a stack of blocks is many


@dataclass
class LabelStop:
    """What a label shows for the positions `first` to `last` of a path: a tensor, or a whole module call."""

    name: str
    first: int
    last: int
    call: int | None = None
    details: dict[int, str] = field(default_factory=dict)  # by position: which way the path goes inside
    needed: bool = False  # it tells this path from another


class Choices:
    """Tells which steps of a path some other path in the corridor goes around.

    Sets of paths are compared by fingerprint: the sum, over the paths, of the product of random edge weights.
    """

    def __init__(self, trace: Trace, between: Corridor) -> None:
        self._trace = trace
        chance = random.Random(0)
        inputs = {
            node: [(trace.edges[e].tensor, chance.getrandbits(60)) for e in trace.inputs[node] if e in between.edges]
            for node in between.nodes
        }
        self._before = dict.fromkeys(between.sources, 1)  # by tensor: the paths from the source to it
        for node in between.nodes:
            ways = sum(self._before[tensor] * weight for tensor, weight in inputs[node]) % _PRIME
            self._before.update(dict.fromkeys(trace.outputs[node], ways))
        self._after: Counter[int] = Counter(between.targets)  # by tensor: the paths from it to a root
        self._crossing: Counter[int] = Counter()  # by call: the paths that enter it
        self._sizes: Counter[int] = Counter()  # by call: how many nodes it has
        for node in reversed(between.nodes):
            ways = sum(self._after[tensor] for tensor in trace.outputs[node])
            calls = self._calls(trace.outputs[node][0])
            self._sizes.update(calls)
            for tensor, weight in inputs[node]:
                self._after[tensor] = (self._after[tensor] + ways * weight) % _PRIME
                already_inside = [] if tensor in between.sources else self._calls(tensor)
                for call in set(calls).difference(already_inside):
                    self._crossing[call] = (self._crossing[call] + self._before[tensor] * weight * ways) % _PRIME
        self._every_path = sum(self._after[source] for source in between.sources) % _PRIME
        self._parents = {call.parent for call in trace.calls}
        self._names = self._names_of_optional_calls()

    def along(self, route: Sequence[int]) -> list[LabelStop]:
        """Where several choices lie on the same paths, such as a branch and its layer norm, only the best is kept."""
        best: dict[int, LabelStop] = {}
        for paths, choice in self._candidates(route):
            if paths not in best or self._weight(choice) >= self._weight(best[paths]):
                best[paths] = choice
        return list(best.values())

    def _weight(self, choice: LabelStop) -> tuple[bool, bool, int]:
        """Best is a module that holds others, then a variable, then the largest module."""
        if choice.call is None:
            return False, choice.name.partition("#")[0] not in self._trace.names.modules, 0
        return choice.call in self._parents, False, self._sizes[choice.call]

    def _candidates(self, route: Sequence[int]) -> Iterator[tuple[int, LabelStop]]:
        current: LabelStop | None = None
        for at, tensor in enumerate(route[1:-1], 1):
            call = next((call for call in self._calls(tensor) if call in self._names), None)
            if call is None:
                name = self._trace.tensors[tensor].name
                paths = self._before[tensor] * self._after[tensor] % _PRIME
                if name and paths != self._every_path:
                    yield paths, LabelStop(name, at, at)
            elif current is not None and current.call == call:
                current.last = at
            else:
                current = LabelStop(self._names[call], at, at, call)
                yield self._crossing[call], current

    def _calls(self, tensor: int) -> list[int]:
        """The module calls around a tensor, outermost first."""
        node = self._trace.tensors[tensor].node
        innermost = None if node is None else self._trace.nodes[node].call
        return list(calls_outward(self._trace, innermost))[::-1]

    def _names_of_optional_calls(self) -> dict[int, str]:
        trace = self._trace
        choices_inside = Counter(
            outer
            for call, paths in self._crossing.items()
            for outer in calls_outward(trace, call)
            if self._crossing[outer] != paths
        )
        totals = Counter(call.module for call in trace.calls if call.output is not None)
        short = {path: from_its_list(trace.names, path) for path in totals if path}
        names, counts = {}, Counter[str]()
        for index, call in enumerate(trace.calls):
            if call.module and call.output is not None:
                counts[call.module] += 1
                if self._crossing[index] != self._every_path and choices_inside[index] <= _MOST_CHOICES_INSIDE:
                    names[index] = short[call.module] + (f"#{counts[call.module]}" if totals[call.module] > 1 else "")
        return names
