"""Turns the lanes that reach the source into rows, and checks that they add up."""

from __future__ import annotations

import math

from torch import Tensor

from gradtrace_cli.capture.gradients.arithmetic import cosine_of, norm_of
from gradtrace_cli.capture.gradients.statistics import measure
from gradtrace_cli.model.trace import share, size_of
from gradtrace_cli.queries.paths import Part, PathQuery, Split, describe_rows
from gradtrace_cli.replay.lanes import Kind, Lane, Lanes, total_of
from gradtrace_cli.replay.memory import check_top_fits, search_width
from gradtrace_cli.replay.passes import CHECK_MARGIN, Passes, minus
from gradtrace_cli.replay.saving import save_gradients

_MOST_ERROR = 0.05  # even in bfloat16


def split_gradient(passes: Passes, query: PathQuery) -> Split:
    trace = passes.graph.trace
    passes.check_replayable(query.between)
    if query.by == "path":
        check_top_fits(trace, query)
    walker = Lanes(passes, query, search_width(trace, query) if query.by == "path" else 0)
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
    row_kind = Kind.PATH if query.by == "path" else Kind.GROUP
    rows = [(lane, together([lane])) for lane in selected if lane.kind is row_kind]
    rows.sort(key=lambda row: row[0].key if query.by == "length" else -size_of(row[1].grad))
    rest = [lane for lane in selected if lane.kind is Kind.GROUP and row_kind is Kind.PATH]
    adjustments = [lane for lane in selected if lane.kind is Kind.ADJUSTMENT]
    adjustment = together(adjustments)
    chosen = total_of(selected) if len(selected) < len(lanes) else total
    split = Split(
        whole,
        part(chosen, sum(lane.count for lane in selected)),
        [(_unroll(lane, query) if lane.kind is Kind.PATH else lane.key, found) for lane, found in rows],
        together(rest) if rest else None,
        adjustment.grad,
        adjustment.share if adjustments else None,
        walker.exhaustive,
    )
    if query.save:
        labels = [row.label for row in describe_rows(trace, query, split)]
        named = {
            f"{at}: {label}": lane.gradient for at, (label, (lane, _)) in enumerate(zip(labels, rows, strict=True), 1)
        }
        named.update(total=total, selected=chosen, remainder=total_of(rest), adjustment=total_of(adjustments))
        save_gradients(query.save, {key: g / passes.scale for key, g in named.items() if g is not None}, trace)
    return split


def _unroll(lane: Lane, query: PathQuery) -> tuple[list[int], list[int]]:
    edges, tensors, route = [], [query.between.sources[0]], lane.route
    while route is not None:
        edge, tensor, route = route
        edges.append(edge)
        tensors.append(tensor)
    return edges, tensors


def _check_sum(passes: Passes, total: Tensor | None, lanes: list[Lane], tolerance: float) -> None:
    """The lanes and the total were computed separately, so this can fail."""
    tolerance = min(tolerance, _MOST_ERROR)
    error = minus(total, total_of(lanes))
    size = sum(norm_of(lane.gradient) for lane in lanes if lane.gradient is not None)
    if error is not None and math.isfinite(size) and norm_of(error) > tolerance * size:
        passes.graph.trace.note(
            f"Warning: the rows differ from autograd's total by a norm of {norm_of(error) / passes.scale:.3g}, against "
            f"{size / passes.scale:.3g} for all rows. Trust the total. Either nearly all of the gradient cancels on "
            "the way, or some backward is not repeatable."
        )
