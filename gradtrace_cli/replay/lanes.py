"""Carries a gradient down the corridor in separate lanes, without ever listing the paths.

A node's backward is linear, so it can be called on each lane by itself. The lanes ride along with a real
backward pass: that supplies the true total, shows where a hook changed something, and makes the nodes skip the
weight gradients. How lanes are merged at each tensor decides which table comes out.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from torch import Tensor

from gradtrace_cli.capture.gradients.arithmetic import norm_of
from gradtrace_cli.capture.gradients.editing import apply_edit
from gradtrace_cli.capture.records import next_order
from gradtrace_cli.queries.inquiry import SplitRequest
from gradtrace_cli.replay.batching import batch_size, through_product
from gradtrace_cli.replay.passes import Passes, is_zero, minus, plus, same_values
from gradtrace_cli.replay.waypoints import Waypoints
from gradtrace_cli.torch_compat.nodes import checkpoints_rereadable
from gradtrace_cli.torch_compat.tensors import Gradients

# The way on to the root: an edge, the tensor that its consumer made, and the rest.
Onward = tuple[int, int, "Onward"] | None

_MIXED = (
    "A hook or edit that is not linear changed several paths together. What it changed is in the total, but counts "
    "as selected only where all of those paths are."
)


class Kind(Enum):
    PATH = auto()  # exactly one path
    GROUP = auto()  # all the paths with one key, or those too small for the top
    ADJUSTMENT = auto()  # what something non-linear changed
    EXCLUDED = auto()  # the paths that the filter rejects; carried so that the sum can be checked


@dataclass(slots=True)
class Lane:
    kind: Kind
    gradient: Tensor | None
    count: int
    state: int | None = 0
    key: int = 0
    route: Onward = None


@dataclass
class Bucket:
    """The lanes that have reached one tensor."""

    merged: dict[tuple[Kind, int | None, int], Lane] = field(default_factory=dict)
    # By state. They are measured, and made a heap, only once there are too many.
    paths: dict[int | None, list[tuple[float, int, Lane]]] = field(default_factory=lambda: defaultdict(list))
    ranked: set[int | None] = field(default_factory=set)
    engine_sum: Tensor | None = None

    def __iter__(self) -> Iterator[Lane]:
        for heap in self.paths.values():
            yield from (lane for _, _, lane in sorted(heap, key=lambda entry: entry[:2], reverse=True))
        yield from self.merged.values()


def total_of(lanes: list[Lane]) -> Tensor | None:
    return functools.reduce(plus, (lane.gradient for lane in lanes), None)


def _size_of(lane: Lane) -> float:
    size = -1.0 if lane.gradient is None else norm_of(lane.gradient)
    return math.inf if math.isnan(size) else size


class Lanes:
    def __init__(self, passes: Passes, request: SplitRequest, width: int) -> None:
        """`width` single paths are kept at each tensor, of which `request.top` are given in the end."""
        self._width = width
        self._passes, self._request, self._trace = passes, request, passes.graph.trace
        self._source = request.between.sources[0]
        self._waypoints = Waypoints(self._trace, request)
        self._buckets: dict[int, Bucket] = defaultdict(Bucket)
        self._lock = threading.RLock()
        self._done = 0
        self.tolerance = passes.tolerance(request.between)
        self.exhaustive = True

    def run(self) -> tuple[Tensor | None, list[Lane]]:
        """The gradient that autograd gives the source, and the lanes that reach it."""
        passes, request = self._passes, self._request
        kind = Kind.PATH if request.by == "path" else Kind.GROUP
        for root, seed in zip(self._trace.roots, passes.seeds, strict=True):
            if root in request.between.tensors:
                lane = Lane(kind, seed, 1, self._waypoints.arrive(0, root, None), -1 if request.by == "edge" else 0)
                self._add(root, lane)
                self._buckets[root].engine_sum = plus(self._buckets[root].engine_sum, seed)
        with (
            checkpoints_rereadable() as self._free_saved,
            passes.hooks(request.between.nodes, self._after_node),
        ):
            total = passes.gradients([self._source])[0]
        # The source's own hooks can change the ranking, so the last cut comes after them.
        lanes = self._settle(self._source, total)
        singles = sorted((lane for lane in lanes if lane.kind is Kind.PATH), key=_size_of, reverse=True)
        for lane in singles[request.top :]:
            lane.kind, lane.route = Kind.GROUP, None
        return total, lanes

    def _after_node(self, node: int, results: Gradients, gradients: Gradients) -> Gradients:
        with self._lock:
            passes, between = self._passes, self._request.between
            edited = passes.edited(node, results, report=True)
            outputs = self._trace.outputs[node]
            arrived = deque(
                (slot, lane)
                for slot, tensor in enumerate(outputs)
                if tensor in self._buckets
                for lane in self._settle(tensor, gradients[slot])
            )
            edges = [edge for edge in self._trace.inputs[node] if edge in between.edges]
            self._pass_on(node, arrived, edges, [edited[self._trace.edges[edge].slot] for edge in edges])
            self._free_saved()
            self._done += 1
            passes.progress("Following paths", self._done, len(between.nodes))
        return edited

    def _pass_on(self, node: int, arrived: deque[tuple[int, Lane]], edges: list[int], actual: Gradients) -> None:
        passes, trace = self._passes, self._trace
        outputs = trace.outputs[node]
        # A hook upstream may write to the engine's buffers.
        actual = [None if gradient is None else gradient.clone() for gradient in actual]
        carrying = [lane for _, lane in arrived if lane.gradient is not None]
        doubtful = trace.nodes[node].custom or node in passes.hooked or any(edge in passes.edits for edge in edges)
        # A lone lane is the engine's own gradient, and a lone path owns whatever happens to it.
        alone = len(carrying) == 1 and (not doubtful or carrying[0].count == 1)
        states = [lane.state for lane in carrying]
        sums: list[Tensor | None] = [None] * len(edges)
        sizes = [0.0] * len(edges)
        del carrying
        for slot, lane, results in self._through_node(node, arrived, edges, actual if alone else None):
            for position, (edge, result) in enumerate(zip(edges, results, strict=True)):
                self._cross(edge, outputs[slot], lane, result)
                if doubtful and not alone and result is not None:
                    sums[position], sizes[position] = plus(sums[position], result), sizes[position] + norm_of(result)
        for edge, gradient, summed, size in zip(edges, actual, sums, sizes, strict=True):
            bucket = self._buckets[trace.edges[edge].tensor]
            bucket.engine_sum = plus(bucket.engine_sum, gradient)
            unowned = self._difference(gradient, summed, size) if doubtful and not alone else None
            if unowned is not None:
                self._cross(edge, outputs[0], self._adjustment(unowned, states), unowned)

    def _through_node(
        self, node: int, arrived: deque[tuple[int, Lane]], edges: list[int], known: Gradients | None
    ) -> Iterator[tuple[int, Lane, Gradients]]:
        """Each lane with the gradients that it gives the edges. `arrived` is emptied, which frees them as it goes."""
        live, outputs = self._passes.graph.nodes[node], range(len(self._trace.outputs[node]))
        slots = [self._trace.edges[edge].slot for edge in edges]
        ready: deque[Tensor] = deque()
        while arrived:
            slot, lane = arrived.popleft()
            if lane.gradient is None or known is not None:
                yield slot, lane, [None] * len(edges) if lane.gradient is None or known is None else known
                continue
            if not ready and arrived and (size := batch_size(live, slots, lane.gradient)) > 1:
                following = (other.gradient for _, other in arrived if other.gradient is not None)
                ready.extend(through_product(live, [lane.gradient, *itertools.islice(following, size - 1)]))
            if ready:
                results: Gradients = [ready.popleft()]
            else:
                results = self._passes.call_node(node, [lane.gradient if i == slot else None for i in outputs], edges)
            yield slot, lane, [self._edit_lane(edge, result) for edge, result in zip(edges, results, strict=True)]

    def _edit_lane(self, edge: int, gradient: Tensor | None) -> Tensor | None:
        for edit in self._passes.edits.get(edge, ()):
            # nan_to_num is not linear, but rows of NaN could not be adjusted to anything.
            if gradient is not None and (edit.linear or edit.action == "nan_to_num"):
                gradient = apply_edit(edit, gradient)
        return gradient

    def _cross(self, edge: int, made: int, lane: Lane, gradient: Tensor | None) -> None:
        found, by = self._trace.edges[edge], self._request.by
        kind, key = lane.kind, lane.key
        if kind is Kind.ADJUSTMENT and by == "edge" and found.tensor == self._source:
            kind = Kind.GROUP  # no path owns it, but it arrives by this use
        if kind is Kind.GROUP and by == "length":
            key += self._waypoints.modules_entered(edge)
        elif kind is Kind.GROUP and by == "edge":
            key = edge if found.tensor == self._source else -1
        state = self._waypoints.arrive(lane.state, found.tensor, found.consumer)
        route = (edge, made, lane.route) if lane.kind is Kind.PATH else None
        self._add(found.tensor, Lane(kind, gradient, lane.count, state, key, route))

    def _add(self, tensor: int, lane: Lane) -> None:
        bucket = self._buckets[tensor]
        if lane.state is None:
            lane = Lane(Kind.EXCLUDED, lane.gradient, lane.count, None)
        if lane.kind is Kind.PATH:
            heap = bucket.paths[lane.state]
            if len(heap) < self._width:
                heap.append((0.0, -next_order(), lane))
                return
            if lane.state not in bucket.ranked:
                bucket.ranked.add(lane.state)
                heap[:] = sorted((_size_of(other), age, other) for _, age, other in heap)
            smallest = heapq.heappushpop(heap, (_size_of(lane), -next_order(), lane))[2] if heap else lane
            lane = replace(smallest, kind=Kind.GROUP, route=None)
            # A path dropped on the way could have grown to be among the largest.
            self.exhaustive &= tensor == self._source or lane.gradient is None or not self._request.top
        other = bucket.merged.setdefault((lane.kind, lane.state, lane.key), lane)
        if other is not lane:
            other.gradient, other.count = plus(other.gradient, lane.gradient), other.count + lane.count

    def _settle(self, tensor: int, total: Tensor | None) -> list[Lane]:
        """A tensor's lanes, once the hooks on it have had their say."""
        bucket = self._buckets.pop(tensor)
        lanes = list(bucket)
        carrying = [lane for lane in lanes if lane.gradient is not None]
        # Where branches cancel exactly, a hook leaves no mark on their sum and yet acts on each.
        cancels = len(carrying) > 1 and len(self._trace.uses[tensor]) > 1 and total is not None and is_zero(total)
        if same_values(total, bucket.engine_sum) and not cancels:
            return lanes
        if len(carrying) == 1 and carrying[0].count == 1:
            carrying[0].gradient = None if total is None else total.clone()
            return lanes
        if bucket.engine_sum is not None and self._passes.hooks_are_linear(tensor, bucket.engine_sum, self.tolerance):
            self.exhaustive &= not (bucket.ranked and self._request.top)
            for lane in carrying:
                assert lane.gradient is not None
                lane.gradient = self._passes.through_hooks(tensor, lane.gradient)
        size = sum(norm_of(lane.gradient) for lane in carrying if lane.gradient is not None)
        unowned = self._difference(total, total_of(carrying), size)
        return lanes if unowned is None else [*lanes, self._adjustment(unowned, [lane.state for lane in carrying])]

    def _adjustment(self, gradient: Tensor, states: list[int | None]) -> Lane:
        """It is selected only if all the paths that it changed are."""
        if len(set(states)) > 1:
            self._passes.remarks.add(_MIXED)
        known = [state for state in states if state is not None]
        if len(known) < len(states):
            return Lane(Kind.EXCLUDED, gradient, 0, None)
        return Lane(Kind.ADJUSTMENT, gradient, 0, functools.reduce(int.__and__, known) if known else 0)

    def _difference(self, actual: Tensor | None, summed: Tensor | None, size: float) -> Tensor | None:
        """What the lanes lack of the engine's gradient, unless that is only rounding."""
        difference = minus(actual, summed)
        if difference is None or (
            not math.isfinite(size) and actual is not None and not math.isfinite(norm_of(actual))
        ):
            return None
        return None if norm_of(difference) <= self.tolerance * size < math.inf else difference
