"""The lanes that have reached one tensor. The largest single paths are kept apart, and the other lanes are merged."""

from __future__ import annotations

import functools
import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum, auto

from torch import Tensor

from gradtrace_cli.capture.records import next_order
from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.numerics.arithmetic import Pending, pending_norm, read
from gradtrace_cli.replay.elements import picked
from gradtrace_cli.replay.passes import plus
from gradtrace_cli.replay.ranking import Onward, Ranked, Ranking, can_rank_on_device, largest_and_rest, order_by_size


class LaneKind(Enum):
    """Which paths a lane stands for."""

    PATH = auto()  # exactly one path
    GROUP = auto()  # all the paths with one key, or those too small for the top
    ADJUSTMENT = auto()  # what something non-linear changed
    EXCLUDED = auto()  # the paths that the filter rejects; carried so that the sum can be checked


@dataclass(slots=True)
class Lane:
    """One part of a gradient that is carried down the corridor by itself."""

    kind: LaneKind
    gradient: Tensor | None
    count: int  # of paths
    state: int | None = 0  # see Waypoints
    key: int = 0  # of a group: its length, or its edge at the source, which is -1 until it gets there
    route: Onward = None
    columns: range | None = None  # if the gradient has only some of them, and the others are zero


class Bucket:
    """The lanes that have reached one tensor."""

    def __init__(self, width: int, counted: Selection | None, rankings: list[Ranking]) -> None:
        """It keeps `width` single paths for each state, by the size of the elements that are `counted`, or of all.
        What it ranks on a device is added to `rankings`."""
        self._width, self._counted, self._rankings = width, counted, rankings
        self._merged: dict[tuple[LaneKind, int | None, int, range | None], Lane] = {}
        # Single paths by state. Measuring costs time, so a list is sorted into a heap only once it is full.
        self._paths: dict[int | None, list[tuple[float, int, Lane]]] = defaultdict(list)
        self._heaps: set[int | None] = set()
        self._on_device: dict[int | None, list[Lane]] = defaultdict(list)  # these are ranked many at a time
        self.has_dropped = False  # a single path, for its size
        self.has_dropped_gradient = False  # such a path that carried something
        self.engine_sum: Tensor | None = None  # what autograd brought here, before the tensor's hooks

    def add(self, lane: Lane) -> None:
        if lane.state is None:
            self._merge(Lane(LaneKind.EXCLUDED, lane.gradient, lane.count, None, columns=lane.columns))
        elif lane.kind is not LaneKind.PATH:
            self._merge(lane)
        elif can_rank_on_device(lane.gradient, self._width):
            waiting = self._on_device[lane.state]
            waiting.append(lane)
            if len(waiting) == 2 * self._width:
                waiting[:] = self._largest_on_device(waiting)
        else:
            self._add_path(lane)

    def lanes(self) -> list[Lane]:
        """Call this once all have arrived."""
        for waiting in self._on_device.values():
            for lane in self._largest_on_device(waiting):
                self._add_path(lane)
        self._on_device.clear()
        heaps = (sorted(heap, key=lambda entry: entry[:2], reverse=True) for heap in self._paths.values())
        return [*(lane for heap in heaps for _, _, lane in heap), *self._merged.values()]

    def _add_path(self, lane: Lane) -> None:
        heap = self._paths[lane.state]
        if len(heap) < self._width:
            heap.append((0.0, -next_order(), lane))
            return
        if lane.state not in self._heaps:
            self._heaps.add(lane.state)
            sizes = self._sizes([other for _, _, other in heap])
            heap[:] = sorted((size, age, other) for size, (_, age, other) in zip(sizes, heap, strict=True))
        self._drop(heapq.heappushpop(heap, (self._sizes([lane])[0], -next_order(), lane))[2] if heap else lane)

    def _largest_on_device(self, lanes: list[Lane]) -> list[Lane]:
        """As many of some single paths as are kept. The others are dropped."""
        if len(lanes) <= self._width:
            return lanes
        gradients = [lane.gradient for lane in lanes if lane.gradient is not None]
        order = order_by_size(list(map(self._counted_part, gradients)))
        self._rankings.append(ranking := Ranking([lane.route for lane in lanes], order))
        *kept, rest = largest_and_rest(gradients, order, self._width)
        self._drop(replace(lanes[0], gradient=rest, count=len(lanes) - len(kept)))
        return [replace(lanes[0], gradient=own, route=Ranked(ranking, place)) for place, own in enumerate(kept)]

    def _drop(self, lane: Lane) -> None:
        self.has_dropped = True
        self.has_dropped_gradient |= lane.gradient is not None
        self._merge(replace(lane, kind=LaneKind.GROUP, route=None))

    def _merge(self, lane: Lane) -> None:
        other = self._merged.setdefault((lane.kind, lane.state, lane.key, lane.columns), lane)
        if other is not lane:
            other.gradient = plus(other.gradient, lane.gradient)
            other.count += lane.count

    def _sizes(self, lanes: list[Lane]) -> list[float]:
        return sizes_of([None if lane.gradient is None else self._counted_part(lane.gradient) for lane in lanes])

    def _counted_part(self, gradient: Tensor) -> Tensor:
        return gradient if self._counted is None else picked(gradient, self._counted)


def total_of(lanes: list[Lane]) -> Tensor | None:
    return functools.reduce(plus, (lane.gradient for lane in lanes), None)


def norms_of(lanes: list[Lane]) -> list[Pending]:
    """Their sum is the scale against which an error in the lanes' total is judged."""
    return [pending_norm(lane.gradient) for lane in lanes if lane.gradient is not None]


def sizes_of(gradients: list[Tensor | None]) -> list[float]:
    sizes = read(-1.0 if gradient is None else pending_norm(gradient) for gradient in gradients)
    return [math.inf if math.isnan(size) else size for size in sizes]
