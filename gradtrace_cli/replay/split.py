"""Turns the lanes that reach the source into rows, and checks that they add up."""

from __future__ import annotations

import math

from torch import Tensor

from gradtrace_cli.model.trace import share, size_of
from gradtrace_cli.numerics.arithmetic import cosine_of, norm_of
from gradtrace_cli.numerics.statistics import measure
from gradtrace_cli.queries.inquiry import Part, Route, Split, SplitRequest
from gradtrace_cli.replay.lanes import Kind, Lane, Lanes, summed_norms, total_of
from gradtrace_cli.replay.memory import check_top_fits, search_width
from gradtrace_cli.replay.passes import CHECK_MARGIN, Passes, minus

_MOST_ERROR = 0.05  # even in bfloat16


def split_gradient(passes: Passes, request: SplitRequest) -> Split:
    trace = passes.graph.trace
    passes.check_replayable(request.between)
    width = 0
    if request.by == "path":
        check_top_fits(trace, request)
        width = search_width(trace, request)
    walker = Lanes(passes, request, width)
    total, lanes = walker.run()
    _check_sum(passes, total, lanes, CHECK_MARGIN * walker.tolerance)
    whole = measure(total, passes.scale)

    def part(gradient: Tensor | None, count: int) -> Part:
        grad = measure(gradient, passes.scale)
        cosine = None if gradient is None or total is None else cosine_of(gradient, total)
        return Part(count, grad, share(grad, whole, cosine))

    def together(group: list[Lane]) -> Part:
        return part(total_of(group), sum(lane.count for lane in group))

    selected = [lane for lane in lanes if lane.kind is not Kind.EXCLUDED]
    row_kind = Kind.PATH if request.by == "path" else Kind.GROUP
    rows = [(lane, together([lane])) for lane in selected if lane.kind is row_kind]
    rows.sort(key=lambda row: row[0].key if request.by == "length" else -size_of(row[1].grad))
    rest = [lane for lane in selected if lane.kind is Kind.GROUP and row_kind is Kind.PATH]
    adjustments = [lane for lane in selected if lane.kind is Kind.ADJUSTMENT]
    adjustment = together(adjustments)
    chosen = total_of(selected) if len(selected) < len(lanes) else total
    sums = {"total": total, "selected": chosen, "remainder": total_of(rest), "adjustment": total_of(adjustments)}
    return Split(
        total=whole,
        selected=part(chosen, sum(lane.count for lane in selected)),
        rows=[(_unroll(lane, request) if lane.kind is Kind.PATH else lane.key, found) for lane, found in rows],
        remainder=together(rest) if rest else None,
        adjustment=adjustment.grad,
        adjustment_share=adjustment.share if adjustments else None,
        exhaustive=walker.exhaustive,
        whole_rows=[lane.gradient for lane, _ in rows],
        whole_sums=sums,
    )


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
