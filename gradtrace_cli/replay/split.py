"""Turns the lanes that reach the source into rows, and checks that they add up."""

from __future__ import annotations

import math

from torch import Tensor

from gradtrace_cli.model.trace import share, size_of
from gradtrace_cli.numerics.arithmetic import cosine_of, norm_of
from gradtrace_cli.numerics.statistics import measure
from gradtrace_cli.queries.inquiry import Part, Route, Split, SplitRequest
from gradtrace_cli.replay.lanes import Lane, LaneKind, Lanes, summed_norms, total_of
from gradtrace_cli.replay.memory import check_top_fits, search_width
from gradtrace_cli.replay.passes import CHECK_MARGIN, Passes, minus

_MOST_ERROR = 0.05  # even in bfloat16


class _Whole:
    """The gradient that autograd gives the source, against which each part is measured."""

    def __init__(self, total: Tensor | None, scale: float) -> None:
        self._total, self._scale = total, scale
        self.grad = measure(total, scale)

    def part(self, gradient: Tensor | None, lanes: list[Lane]) -> Part:
        """`gradient` is what those lanes carry together."""
        grad = measure(gradient, self._scale)
        cosine = None if gradient is None or self._total is None else cosine_of(gradient, self._total)
        return Part(sum(lane.count for lane in lanes), grad, share(grad, self.grad, cosine))


def split_gradient(passes: Passes, request: SplitRequest) -> Split:
    passes.check_replayable(request.between)
    walker = Lanes(passes, request, _width(passes, request))
    total, lanes = walker.run()
    _check_sum(passes, total, lanes, CHECK_MARGIN * walker.tolerance)
    whole = _Whole(total, passes.scale)
    selected = [lane for lane in lanes if lane.kind is not LaneKind.EXCLUDED]
    rows = _rows(request, whole, selected)
    # Where the rows are single paths, the groups are the paths that are too small for a row.
    rest = _of_kind(selected, LaneKind.GROUP) if request.by == "path" else []
    adjustments = _of_kind(selected, LaneKind.ADJUSTMENT)
    sums = {
        "total": total,
        "selected": total_of(selected) if len(selected) < len(lanes) else total,
        "remainder": total_of(rest),
        "adjustment": total_of(adjustments),
    }
    adjustment = whole.part(sums["adjustment"], adjustments)
    return Split(
        total=whole.grad,
        selected=whole.part(sums["selected"], selected),
        rows=[(_unroll(lane, request) if lane.kind is LaneKind.PATH else lane.key, part) for lane, part in rows],
        remainder=whole.part(sums["remainder"], rest) if rest else None,
        adjustment=adjustment.grad,
        adjustment_share=adjustment.share if adjustments else None,
        exhaustive=walker.exhaustive,
        whole_rows=[lane.gradient for lane, _ in rows],
        whole_sums=sums,
    )


def _width(passes: Passes, request: SplitRequest) -> int:
    """How many single paths are kept at each tensor."""
    if request.by != "path":
        return 0
    check_top_fits(passes.graph.trace, request)
    return search_width(passes.graph.trace, request)


def _of_kind(lanes: list[Lane], kind: LaneKind) -> list[Lane]:
    return [lane for lane in lanes if lane.kind is kind]


def _rows(request: SplitRequest, whole: _Whole, lanes: list[Lane]) -> list[tuple[Lane, Part]]:
    """The lanes that get a row: lengths in rising order, and anything else with the largest first."""
    kind = LaneKind.PATH if request.by == "path" else LaneKind.GROUP
    rows = [(lane, whole.part(lane.gradient, [lane])) for lane in _of_kind(lanes, kind)]
    return sorted(rows, key=lambda row: row[0].key if request.by == "length" else -size_of(row[1].grad))


def _unroll(lane: Lane, request: SplitRequest) -> Route:
    edges, tensors, route = [], [request.between.sources[0]], lane.route
    while route is not None:
        edge, tensor, route = route
        edges.append(edge)
        tensors.append(tensor)
    return edges, tensors


def _check_sum(passes: Passes, total: Tensor | None, lanes: list[Lane], tolerance: float) -> None:
    """The total comes from autograd and not from the lanes, so this is an independent check."""
    tolerance = min(tolerance, _MOST_ERROR)
    error = minus(total, total_of(lanes))
    size = summed_norms(lanes)
    if error is not None and math.isfinite(size) and norm_of(error) > tolerance * size:
        passes.remarks.add(
            f"Warning: the rows differ from autograd's total by a norm of {norm_of(error) / passes.scale:.3g}, against "
            f"{size / passes.scale:.3g} for all rows. Trust the total. Either nearly all of the gradient cancels on "
            "the way, or some backward rounds coarsely or is not repeatable."
        )
