"""Finds history that outlives its backward call: tensors carried into the next graph, and running totals."""

from __future__ import annotations

import bisect
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from torch import Tensor

from gradtrace_cli.capture.evidence import source_lines
from gradtrace_cli.capture.records import PASSED_KEY, origin_of
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.evidence import Accumulator, Carried
from gradtrace_cli.model.trace import Site
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, grad_fn_of

_CERTAIN_FROM = 3  # two steps' losses may be held just to compare them


@dataclass(frozen=True)
class _Passed:
    """Left on each node that a backward call goes through."""

    step: int
    call: CodePosition
    use: Site | None


class Leftovers:
    def __init__(self) -> None:
        self._calls_by_line: Counter[CodePosition] = Counter()
        self._training_steps: list[int] = []  # the calls that were not autograd.grad

    def mark(self, snapshot: Snapshot, call: CodePosition, trains: bool) -> None:
        trace, step = snapshot.trace, snapshot.session.observer.step
        self._training_steps += [step] * trains
        self._calls_by_line[call] += 1
        uses = {trace.tensors[edge.tensor].node: trace.nodes[edge.consumer].site for edge in trace.edges}
        marks = {key: _Passed(step, call, use) for key, use in {id(use): use for use in [None, *uses.values()]}.items()}
        for index, node in enumerate(snapshot.graph.nodes):
            if type(node) is not AccumulateGrad:
                node.metadata[PASSED_KEY] = marks[id(uses.get(index))]

    def carried(self, snapshot: Snapshot, call: CodePosition) -> list[Carried]:
        """Call before `mark`."""
        trace, step = snapshot.trace, snapshot.session.observer.step
        behind: dict[int, _Passed] = {}
        own: dict[int, _Passed] = {}
        for index, node in enumerate(snapshot.graph.nodes if self._calls_by_line else ()):
            if type(node) is not AccumulateGrad and PASSED_KEY in node.metadata:
                own[index] = behind[index] = node.metadata[PASSED_KEY]
            elif behind:
                makers = (trace.tensors[trace.edges[edge].tensor].node for edge in trace.inputs[index])
                if passed := next((behind[maker] for maker in makers if maker in behind), None):
                    behind[index] = passed

        def is_old(node: int | None) -> bool:
            origin = None if node is None else snapshot.origins[node]
            return node in own or (origin is not None and origin.step < step)

        crossing = (
            [e.tensor for e in trace.edges if is_old(trace.tensors[e.tensor].node) and not is_old(e.consumer)]
            if behind
            else []
        )
        found = []
        for tensor in dict.fromkeys(crossing or self._last_shared(snapshot, own)):
            node = trace.tensors[tensor].node
            if node is not None and node in behind:
                origin, passed = snapshot.origins[node], behind[node]
                made_once = origin is not None and origin.step == 0 and not _runs_in_loop(origin.where)
                found.append(
                    Carried(
                        tensor, passed.call.site, own[node].use if node in own else None, passed.call is call, made_once
                    )
                )
        return found

    @staticmethod
    def _last_shared(snapshot: Snapshot, own: dict[int, _Passed]) -> list[int]:
        """For two losses that were both computed before either's backward."""
        trace = snapshot.trace
        shared = [e.tensor for e in trace.edges if trace.tensors[e.tensor].node in own and e.consumer not in own]
        return shared or [root for root in trace.roots if trace.tensors[root].node in own]

    def accumulators(self, snapshot: Snapshot) -> list[Accumulator]:
        trace = snapshot.trace
        holders: dict[str, list[int]] = defaultdict(list)
        for name, index in {**trace.names.parameters, **trace.names.variables}.items() if self._calls_by_line else ():
            if trace.tensors[index].node is None or name.endswith("]"):
                holders[re.sub(r"\[-?\d+\]((\[[^\]]*\])*)$", "", name)].append(index)
        found = []
        for name, indices in holders.items():
            line, count = self._steps_behind([snapshot.objects.get(index) for index in indices])
            if line is not None and count >= min(_CERTAIN_FROM, max(2, self._calls_by_line[line] or _CERTAIN_FROM)):
                location = trace.site_of(indices[-1]).location
                if name not in trace.names.variables and name not in trace.names.parameters:
                    word = re.escape(re.findall(r"\w+", name)[-1])
                    filling = rf"\b{word}\b['\"\]]*(\.(append|extend|insert)\(|\s*\+=|\[.*\]\s*=)"
                    location = next(source_lines(snapshot.session.positions, filling), location)
                found.append(Accumulator(name, count, count >= _CERTAIN_FROM, location))
        return found

    def _steps_behind(self, tensors: list[Tensor | None]) -> tuple[CodePosition | None, int]:
        """The line that recurs in most steps of some tensors' history, and in how many."""
        pending = [grad_fn_of(tensor) for tensor in tensors if tensor is not None]
        seen, steps = set(), defaultdict[CodePosition, set[int]](set)
        while pending:
            node = pending.pop()
            if node is None or node in seen or type(node) is AccumulateGrad:
                continue
            seen.add(node)
            passed, origin = node.metadata.get(PASSED_KEY), origin_of(node.metadata)
            if passed is not None:
                line, step = passed.call, passed.step
            else:
                pending += [child for child, _ in node.next_functions]
                if origin is None:
                    continue
                line, step = origin.where, bisect.bisect_left(self._training_steps, origin.step)
            steps[line].add(step)
            if len(steps[line]) > _CERTAIN_FROM:  # a long run would otherwise walk ever more
                break
        return max(((line, len(found)) for line, found in steps.items()), key=lambda pair: pair[1], default=(None, 0))


def _runs_in_loop(where: CodePosition | None) -> bool:
    while where is not None:
        if where.code is not None and any(first <= where.offset <= last for first, last in where.code.loops):
            return True
        where = where.outer
    return False
