"""Turns the lanes that reach the source into rows, and checks that they add up."""

from __future__ import annotations

import math

from torch import Tensor

from gradtrace_cli.model.trace import share, size_of
from gradtrace_cli.numerics.arithmetic import clean_cosine, pending_cosine, pending_norm, read
from gradtrace_cli.numerics.statistics import Meter, measure
from gradtrace_cli.queries.inquiry import Part, Route, Split, SplitRequest
from gradtrace_cli.replay.buckets import Lane, LaneKind, norms_of, total_of
from gradtrace_cli.replay.lanes import Lanes
from gradtrace_cli.replay.memory import check_top_fits, search_width
from gradtrace_cli.replay.passes import CHECK_MARGIN, Passes, minus
from gradtrace_cli.replay.ranking import steps_of

_MOST_ERROR = 0.05  # even in bfloat16


class _Whole:
    """The gradient that autograd gives the source, against which each part is measured."""

    def __init__(self, total: Tensor | None, scale: float) -> None:
        self._total, self._scale = total, scale
        self.grad = measure(total, scale)

    def parts(self, carried: list[tuple[Tensor | None, list[Lane]]]) -> list[Part]:
        """For each gradient, with the lanes that carry it together. They are measured with the same few waits."""
        meter, total, gradients = Meter(self._scale), self._total, [gradient for gradient, _ in carried]
        grads = [None if own is None else meter.measure(own.detach())[0] for own in gradients]
        cosines = read(math.nan if own is None or total is None else pending_cosine(own, total) for own in gradients)
        meter.finish()
        return [
            Part(sum(lane.count for lane in lanes), grad, share(grad, self.grad, clean_cosine(cosine)))
            for (_, lanes), grad, cosine in zip(carried, grads, cosines, strict=True)
        ]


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
    chosen, remainder, adjustment = whole.parts(
        [(sums["selected"], selected), (sums["remainder"], rest), (sums["adjustment"], adjustments)]
    )
    return Split(
        total=whole.grad,
        selected=chosen,
        rows=[(_unroll(lane, request) if lane.kind is LaneKind.PATH else lane.key, part) for lane, part in rows],
        remainder=remainder if rest else None,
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
    shown = _of_kind(lanes, kind)
    rows = zip(shown, whole.parts([(lane.gradient, [lane]) for lane in shown]), strict=True)
    return sorted(rows, key=lambda row: row[0].key if request.by == "length" else -size_of(row[1].grad))


def _unroll(lane: Lane, request: SplitRequest) -> Route:
    steps = steps_of(lane.route)
    return [edge for edge, _ in steps], [request.between.sources[0], *(tensor for _, tensor in steps)]


def _check_sum(passes: Passes, total: Tensor | None, lanes: list[Lane], tolerance: float) -> None:
    """The total comes from autograd and not from the lanes, so this is an independent check."""
    tolerance = min(tolerance, _MOST_ERROR)
    difference = minus(total, total_of(lanes))
    error, *norms = read([0.0 if difference is None else pending_norm(difference), *norms_of(lanes)])
    size = sum(norms)
    if math.isfinite(size) and error > tolerance * size:
        passes.remarks.add(
            f"Warning: the rows differ from autograd's total by a norm of {error / passes.scale:.3g}, against "
            f"{size / passes.scale:.3g} for all rows. Trust the total. Either nearly all of the gradient cancels on "
            "the way, or some backward rounds coarsely or is not repeatable."
        )
