"""Carries a gradient down the corridor in separate lanes, without ever listing the paths.

A node's backward is linear, so it can be called on each lane by itself. The lanes ride along with a real
backward pass: that supplies the true total, shows where a hook changed something, and makes the nodes skip the
weight gradients. How lanes are merged at each tensor decides which table comes out.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Iterator

from torch import Tensor

from gradtrace_cli.capture.gradients.editing import apply_edit
from gradtrace_cli.capture.gradients.interrupts import interruptible
from gradtrace_cli.numerics.arithmetic import Pending, norm_of, pending_norm, read
from gradtrace_cli.queries.inquiry import SplitRequest
from gradtrace_cli.replay.batching import batch_size, through_product
from gradtrace_cli.replay.buckets import Bucket, Lane, LaneKind, norms_of, sizes_of, total_of
from gradtrace_cli.replay.columns import Columns
from gradtrace_cli.replay.passes import Passes, is_zero, minus, plus, same_values
from gradtrace_cli.replay.ranking import Ranking, fetch_orders
from gradtrace_cli.replay.waypoints import Waypoints
from gradtrace_cli.torch_compat.nodes import checkpoints_rereadable
from gradtrace_cli.torch_compat.tensors import Gradients

_MIXED = (
    "A hook or edit that is not linear changed several paths together. What it changed is in the total, but counts "
    "as selected only where all of those paths are."
)


class Lanes:
    """One backward pass that splits the gradient of a source into lanes."""

    def __init__(self, passes: Passes, request: SplitRequest, width: int) -> None:
        """`width` single paths are kept at each tensor, of which `request.top` are given in the end."""
        self._width = width
        self._passes, self._request, self._trace = passes, request, passes.graph.trace
        self._source = request.between.sources[0]
        self._waypoints = Waypoints(self._trace, request)
        self._columns = Columns(passes, request.between)
        self._buckets: dict[int, Bucket] = {}
        self._lock = threading.RLock()
        self._done = 0
        self._rankings: list[Ranking] = []
        # Without hooks or custom backwards, each tensor's gradient is just the sum of its edges.
        self._user_code_runs = passes.graph.runs_user_code()
        self.tolerance = passes.tolerance(request.between)
        self.exhaustive = True

    def run(self) -> tuple[Tensor | None, list[Lane]]:
        """The gradient that autograd gives the source, and the lanes that reach it."""
        passes, request = self._passes, self._request
        kind = LaneKind.PATH if request.by == "path" else LaneKind.GROUP
        for root, seed in zip(self._trace.roots, passes.seeds, strict=True):
            if root in request.between.tensors:
                lane = Lane(kind, seed, 1, self._waypoints.arrive(0, root, None), -1 if request.by == "edge" else 0)
                bucket = self._bucket(root)
                bucket.add(lane)
                bucket.engine_sum = plus(bucket.engine_sum, seed)
        with (
            interruptible(self._trace) as self._check_interrupt,
            checkpoints_rereadable() as self._free_saved,
            passes.hooks(request.between.nodes, self._after_node),
        ):
            total = passes.gradients([self._source])[0]
        # The source's own hooks can change the ranking, so the top paths are picked only after those have run.
        lanes = self._settle(self._source, total)
        for lane in lanes:
            lane.gradient = passes.picked(self._source, lane.gradient)
        singles = [lane for lane in lanes if lane.kind is LaneKind.PATH]
        sized = zip(sizes_of([lane.gradient for lane in singles]), singles, strict=True)
        for _, lane in sorted(sized, key=lambda pair: pair[0], reverse=True)[request.top :]:
            lane.kind, lane.route = LaneKind.GROUP, None
        fetch_orders(self._rankings)
        return passes.picked(self._source, total), lanes

    def _after_node(self, node: int, results: Gradients, gradients: Gradients) -> Gradients:
        self._check_interrupt()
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
            actual: Gradients = [edited[self._trace.edges[edge].slot] for edge in edges]
            if self._user_code_runs:
                actual = self._keep_engine_results(edges, actual)
            self._pass_on(node, arrived, edges, actual)
            self._free_saved()
            self._done += 1
            passes.progress("Following paths", self._done, len(between.nodes))
        return edited

    def _keep_engine_results(self, edges: list[int], actual: Gradients) -> Gradients:
        """Adds copies of them to `engine_sum`, and gives those: a later hook may write to the engine's own."""
        copies = [None if gradient is None else gradient.clone() for gradient in actual]
        for edge, gradient in zip(edges, copies, strict=True):
            bucket = self._bucket(self._trace.edges[edge].tensor)
            bucket.engine_sum = plus(bucket.engine_sum, gradient)
        return copies

    def _pass_on(self, node: int, arrived: deque[tuple[int, Lane]], edges: list[int], actual: Gradients) -> None:
        """Takes the lanes through a node to its inputs. `actual` is what the engine gave the edges."""
        passes, trace = self._passes, self._trace
        carrying = [lane for _, lane in arrived if lane.gradient is not None]
        maybe_nonlinear = trace.nodes[node].custom or node in passes.hooked or not passes.edits.keys().isdisjoint(edges)
        # A lone lane needs no call, as the engine's result is its own. After a non-linear node that holds only if
        # the lane is a single path.
        alone = len(carrying) == 1 and (not maybe_nonlinear or carrying[0].count == 1)
        del carrying  # so that each lane's gradient is freed once it has passed
        if maybe_nonlinear and not alone:
            self._pass_on_and_adjust(node, arrived, edges, actual)
            return
        for slot, lane, results in self._through_node(node, arrived, edges, actual if alone else None):
            for edge, result in zip(edges, results, strict=True):
                self._cross(edge, trace.outputs[node][slot], lane, result)

    def _pass_on_and_adjust(
        self, node: int, arrived: deque[tuple[int, Lane]], edges: list[int], actual: Gradients
    ) -> None:
        """For a node that may not be linear: what the lanes lack of the engine's result goes on as an adjustment."""
        outputs = self._trace.outputs[node]
        states = [lane.state for _, lane in arrived if lane.gradient is not None]
        sums: list[Tensor | None] = [None] * len(edges)
        norms: list[list[Pending]] = [[] for _ in edges]
        for slot, lane, results in self._through_node(node, arrived, edges, None):
            for position, (edge, result) in enumerate(zip(edges, results, strict=True)):
                self._cross(edge, outputs[slot], lane, result)
                if result is not None:
                    sums[position] = plus(sums[position], result)
                    norms[position].append(pending_norm(result))
        for edge, gradient, summed, own in zip(edges, actual, sums, norms, strict=True):
            if (unowned := self._difference(gradient, summed, sum(read(own)))) is not None:
                self._cross(edge, outputs[0], self._adjustment(unowned, states), unowned)

    def _through_node(
        self, node: int, arrived: deque[tuple[int, Lane]], edges: list[int], known: Gradients | None
    ) -> Iterator[tuple[int, Lane, Gradients]]:
        """Each lane with the gradients that it gives the edges. `arrived` is emptied, which frees them as it goes.

        A lane's `columns` become those of these gradients.
        """
        ready: deque[Tensor] = deque()
        while arrived:
            slot, lane = arrived.popleft()
            if lane.gradient is None:
                yield slot, lane, [None] * len(edges)
            elif known is not None:
                lane.columns = None
                yield slot, lane, known
            else:
                ready = ready or self._through_product(node, edges, lane, arrived)
                if ready:
                    results: Gradients = [ready.popleft()]
                    lane.columns = None
                else:
                    results = self._call_node(node, slot, lane, edges)
                yield slot, lane, [self._edit_lane(edge, result) for edge, result in zip(edges, results, strict=True)]

    def _through_product(self, node: int, edges: list[int], lane: Lane, rest: deque[tuple[int, Lane]]) -> deque[Tensor]:
        """The results of a lane and of some that follow it. Empty if the node is no product, or nothing is gained."""
        assert lane.gradient is not None
        live = self._passes.graph.nodes[node]
        size = batch_size(live, [self._trace.edges[edge].slot for edge in edges], lane.gradient)
        if not size or (lane.columns is None and (size == 1 or not rest)):
            return deque()
        following = ((other.gradient, other.columns) for _, other in rest if other.gradient is not None)
        return deque(through_product(live, [(lane.gradient, lane.columns), *itertools.islice(following, size - 1)]))

    def _call_node(self, node: int, slot: int, lane: Lane, edges: list[int]) -> Gradients:
        outputs, gradient = self._trace.outputs[node], lane.gradient
        assert gradient is not None
        if lane.columns is not None and node in self._columns.reshapes:
            return [self._columns.reshaped(node, gradient)]
        if lane.columns is not None:
            gradient = self._columns.widened(outputs[slot], gradient, lane.columns)
        lane.columns = self._columns.of_pieces.get(outputs[slot])
        if lane.columns is not None:
            return [gradient]
        return self._passes.call_node(node, [gradient if at == slot else None for at in range(len(outputs))], edges)

    def _edit_lane(self, edge: int, gradient: Tensor | None) -> Tensor | None:
        for edit in self._passes.edits.get(edge, ()):
            # nan_to_num is not linear, but is applied all the same: no adjustment could make up for a row of NaN.
            if gradient is not None and (edit.linear or edit.action == "nan_to_num"):
                gradient = apply_edit(edit, gradient)
        return gradient

    def _cross(self, edge: int, made: int, lane: Lane, gradient: Tensor | None) -> None:
        found, by = self._trace.edges[edge], self._request.by
        kind, key = lane.kind, lane.key
        if kind is LaneKind.ADJUSTMENT and by == "edge" and found.tensor == self._source:
            kind = LaneKind.GROUP  # no path owns it, but it arrives by this use
        if kind is LaneKind.GROUP and by == "length":
            key += self._waypoints.modules_entered(edge)
        elif kind is LaneKind.GROUP and by == "edge":
            key = edge if found.tensor == self._source else -1
        state = self._waypoints.arrive(lane.state, found.tensor, found.consumer)
        route = (edge, made, lane.route) if lane.kind is LaneKind.PATH else None
        self._bucket(found.tensor).add(Lane(kind, gradient, lane.count, state, key, route, lane.columns))

    def _bucket(self, tensor: int) -> Bucket:
        if tensor not in self._buckets:
            self._buckets[tensor] = Bucket(self._width, self._passes.indexed.get(tensor), self._rankings)
        return self._buckets[tensor]

    def _settle(self, tensor: int, total: Tensor | None) -> list[Lane]:
        """A tensor's lanes, changed as the hooks on that tensor changed its gradient."""
        bucket = self._bucket(tensor)  # empty if no lane came
        del self._buckets[tensor]
        lanes = bucket.lanes()
        # A path dropped on the way could have grown to be among the largest.
        if bucket.has_dropped_gradient and tensor != self._source and self._request.top:
            self.exhaustive = False
        if not self._user_code_runs:
            return lanes
        carrying = [lane for lane in lanes if lane.gradient is not None]
        # If branches cancel to zero, a hook that scales them leaves the sum as it was, so it has to be probed.
        cancels = len(carrying) > 1 and len(self._trace.uses[tensor]) > 1 and total is not None and is_zero(total)
        if same_values(total, bucket.engine_sum) and not cancels:
            return lanes
        unowned = self._apply_hooks(tensor, bucket, carrying, total)
        return lanes if unowned is None else [*lanes, self._adjustment(unowned, [lane.state for lane in carrying])]

    def _apply_hooks(self, tensor: int, bucket: Bucket, carrying: list[Lane], total: Tensor | None) -> Tensor | None:
        """Changes each lane as far as a tensor's hooks allow that, and gives what no lane then owns of `total`."""
        if len(carrying) == 1 and carrying[0].count == 1:
            carrying[0].gradient = None if total is None else total.clone()
            return None
        if bucket.engine_sum is not None and self._passes.hooks_are_linear(tensor, bucket.engine_sum, self.tolerance):
            if bucket.has_dropped and self._request.top:  # paths were dropped by their size before the hooks
                self.exhaustive = False
            for lane in carrying:
                assert lane.gradient is not None
                lane.gradient = self._passes.through_hooks(tensor, lane.gradient)
        return self._difference(total, total_of(carrying), sum(read(norms_of(carrying))))

    def _adjustment(self, gradient: Tensor, states: list[int | None]) -> Lane:
        """An adjustment passes --via and --avoid only if all the paths that it changed do."""
        if len(set(states)) > 1:
            self._passes.remarks.add(_MIXED)
        known = [state for state in states if state is not None]
        if len(known) < len(states):
            return Lane(LaneKind.EXCLUDED, gradient, 0, None)
        return Lane(LaneKind.ADJUSTMENT, gradient, 0, functools.reduce(int.__and__, known) if known else 0)

    def _difference(self, actual: Tensor | None, summed: Tensor | None, size: float) -> Tensor | None:
        """What the lanes lack of the engine's gradient, unless that is only rounding."""
        difference = minus(actual, summed)
        both_nonfinite = not math.isfinite(size) and actual is not None and not math.isfinite(norm_of(actual))
        if difference is None or both_nonfinite:
            return None
        return None if norm_of(difference) <= self.tolerance * size < math.inf else difference
