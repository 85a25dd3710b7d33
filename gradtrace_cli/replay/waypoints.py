"""Tracks which `--via` and `--avoid` regions a path has passed, and how many counted modules."""

from __future__ import annotations

from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.inquiry import SplitRequest


class Waypoints:
    """Follows a path's progress through the regions of `--via` and `--avoid`, as a state.

    A state has one bit for each `--via` passed. None stands for a path that can no longer be selected.
    """

    def __init__(self, trace: Trace, request: SplitRequest) -> None:
        self._trace, self._request = trace, request
        self._source = request.between.sources[0]
        self._filtered = bool(request.via or request.avoid)
        self._complete = (1 << len(request.via)) - 1
        # For each tensor, the states that the rest of the way to the source can supply, the tensor included.
        self._supplies: dict[int, set[int]] = {}
        if self._filtered:
            self._look_ahead()
        self._counted_around: list[frozenset[int]] = []
        for index, counted in enumerate(request.counted):
            parent = trace.calls[index].parent
            outer = frozenset() if parent is None else self._counted_around[parent]
            self._counted_around.append(outer | {index} if counted else outer)

    def arrive(self, state: int | None, tensor: int, from_node: int | None) -> int | None:
        """The state of a path, followed backward, once it has gone through a node to one of its inputs."""
        if state is None or not self._filtered:
            return state
        passed = self._passed(tensor, from_node)
        if passed is None:
            return None
        state |= passed
        return state if any(state | rest == self._complete for rest in self._supplies[tensor]) else None

    def modules_entered(self, edge: int) -> int:
        trace, found = self._trace, self._trace.edges[edge]
        maker = None if found.tensor == self._source else trace.tensors[found.tensor].node
        after, before = (None if node is None else trace.nodes[node].call for node in (found.consumer, maker))
        if after is None or after == before:
            return 0
        return len(self._counted_around[after] - (frozenset() if before is None else self._counted_around[before]))

    def _passed(self, tensor: int | None, node: int | None) -> int | None:
        if any(tensor in region.tensors or node in region.nodes for region in self._request.avoid):
            return None
        via = enumerate(self._request.via)
        return sum(1 << bit for bit, region in via if tensor in region.tensors or node in region.nodes)

    def _look_ahead(self) -> None:
        trace, between = self._trace, self._request.between
        at_source = self._passed(self._source, None)
        self._supplies[self._source] = set() if at_source is None else {at_source}
        for node in between.nodes:
            inputs = (trace.edges[edge].tensor for edge in trace.inputs[node] if edge in between.edges)
            before = {state for tensor in inputs for state in self._supplies[tensor]}
            for tensor in trace.outputs[node]:
                passed = self._passed(tensor, node)
                self._supplies[tensor] = set() if passed is None else {state | passed for state in before}
