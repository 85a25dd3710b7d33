"""Finds history that outlives its backward call: tensors carried into the next graph, and running totals."""

from __future__ import annotations

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.events import CheckedCall
from gradtrace_cli.capture.live_graph import walk_back
from gradtrace_cli.capture.records import PASSED_KEY, origin_of
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.evidence import Accumulator, Carried
from gradtrace_cli.model.trace import Site, Trace
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, grad_fn_of

_CERTAIN_FROM = 3  # two steps' losses may be held just to compare them


@dataclass(frozen=True)
class _Passed:
    """Left on each node that a backward call goes through."""

    number: int
    call: CodePosition
    use: Site | None


class OldGraphs(Probe):
    """A probe that marks the nodes of each backward call, and notices when they turn up again."""

    provides = (Carried, Accumulator)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._calls_by_line: Counter[CodePosition] = Counter()
        self._training_calls: list[int] = []  # the calls that were not autograd.grad

    def before_backward(self, checked: CheckedCall) -> Iterable[Carried | Accumulator]:
        if not self._calls_by_line:
            return []
        return [*self._accumulators(checked.built.snapshot), *self._carried(checked.built, checked.where)]

    def after_backward(self, checked: CheckedCall) -> Iterable[object]:
        trace, number, call = checked.seen.trace, self.forward.backward_calls, checked.where
        if checked.call.accumulate_grad:
            self._training_calls.append(number)
        self._calls_by_line[call] += 1
        tensors, nodes = trace.tensors, trace.nodes
        uses = {tensors[edge.tensor].node: nodes[edge.consumer].site for edge in trace.edges}
        marks: dict[int, _Passed] = {}  # by id of the site, so that many nodes share each
        for index, node in enumerate(checked.built.graph.nodes):
            if type(node) is not AccumulateGrad:
                use = uses.get(index)
                node.metadata[PASSED_KEY] = marks.get(id(use)) or marks.setdefault(id(use), _Passed(number, call, use))
        return ()

    def _carried(self, built: TraceBuilder, call: CodePosition) -> list[Carried]:
        trace = built.trace
        own, behind = _marks_of_earlier_calls(built)

        def is_old(node: int | None) -> bool:
            origin = None if node is None else built.origins[node]
            return node in own or (origin is not None and origin.backward_calls < self.forward.backward_calls)

        if not behind:
            return []
        crossing = [e.tensor for e in trace.edges if is_old(trace.tensors[e.tensor].node) and not is_old(e.consumer)]
        found = []
        for tensor in dict.fromkeys(crossing or self._last_shared(trace, own)):
            node = trace.tensors[tensor].node
            if node is not None and node in behind:
                origin, passed = built.origins[node], behind[node]
                made_once = origin is not None and origin.backward_calls == 0 and not _runs_in_loop(origin.where)
                use = own[node].use if node in own else None
                found.append(Carried(tensor, passed.call.site, use, passed.call is call, made_once))
        return found

    @staticmethod
    def _last_shared(trace: Trace, own: dict[int, _Passed]) -> list[int]:
        """For two losses that were both computed before either's backward."""
        shared = [e.tensor for e in trace.edges if trace.tensors[e.tensor].node in own and e.consumer not in own]
        return shared or [root for root in trace.roots if trace.tensors[root].node in own]

    def _accumulators(self, snapshot: Snapshot) -> list[Accumulator]:
        trace = snapshot.trace
        holders: dict[str, list[int]] = defaultdict(list)
        for name, index in {**trace.names.parameters, **trace.names.variables}.items():
            if trace.tensors[index].node is None or name.endswith("]"):
                holders[re.sub(r"\[-?\d+\]((\[[^\]]*\])*)$", "", name)].append(index)
        found = []
        for name, indices in holders.items():
            line, count = self._steps_behind([snapshot.objects.get(index) for index in indices])
            is_early = line is not None and 0 < self._calls_by_line[line] < _CERTAIN_FROM  # a short script has no more
            if count >= (2 if is_early else _CERTAIN_FROM):
                location = trace.site_of(indices[-1]).location
                if name not in trace.names.variables and name not in trace.names.parameters:
                    word = re.escape(re.findall(r"\w+", name)[-1])
                    filling = rf"\b{word}\b['\"\]]*(\.(append|extend|insert)\(|\s*\+=|\[.*\]\s*=)"
                    location = next(self.forward.positions.source_lines(filling), location)
                found.append(Accumulator(name, count, count >= _CERTAIN_FROM, location))
        return found

    def _steps_behind(self, tensors: list[Tensor | None]) -> tuple[CodePosition | None, int]:
        """The line that recurs in most steps of some tensors' history, and in how many."""
        heads = [grad_fn_of(tensor) for tensor in tensors if tensor is not None]
        steps: dict[CodePosition, set[int]] = defaultdict(set)
        for node, _ in walk_back(heads, lambda node: PASSED_KEY not in node.metadata):
            passed, origin = node.metadata.get(PASSED_KEY), origin_of(node.metadata)
            if passed is not None:
                line, step = passed.call, passed.number
            elif origin is not None and type(node) is not AccumulateGrad:
                line, step = origin.where, bisect.bisect_left(self._training_calls, origin.backward_calls)
            else:
                continue
            steps[line].add(step)
            if len(steps[line]) > _CERTAIN_FROM:  # a long run would otherwise walk ever more
                break
        return max(((line, len(found)) for line, found in steps.items()), key=lambda pair: pair[1], default=(None, 0))


def _marks_of_earlier_calls(built: TraceBuilder) -> tuple[dict[int, _Passed], dict[int, _Passed]]:
    """By node: the mark that it has itself, and the mark that it or any node behind it has."""
    trace = built.trace
    own: dict[int, _Passed] = {}
    behind: dict[int, _Passed] = {}
    for index, node in enumerate(built.graph.nodes):
        if type(node) is not AccumulateGrad and PASSED_KEY in node.metadata:
            own[index] = behind[index] = node.metadata[PASSED_KEY]
        elif behind:
            makers = (trace.tensors[trace.edges[edge].tensor].node for edge in trace.inputs[index])
            if passed := next((behind[maker] for maker in makers if maker in behind), None):
                behind[index] = passed
    return own, behind


def _runs_in_loop(where: CodePosition | None) -> bool:
    while where is not None:
        if where.code is not None and any(first <= where.offset <= last for first, last in where.code.loops):
            return True
        where = where.outer
    return False
