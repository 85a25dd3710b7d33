"""Gets the numbers that a picture shows, while the graph is still alive."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradtrace_cli.model.corridor import Corridor, corridor, count_paths
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.inquiry import Inquiry, SplitRequest
from gradtrace_cli.queries.paths import PathRow, describe_rows
from gradtrace_cli.report.pictures.folding import filters
from gradtrace_cli.report.pictures.folding.selection import Selection, select
from gradtrace_cli.report.pictures.options import PictureOptions

_PATHS_LISTED = 10
_PATHS_HIGHLIGHTED = 3


@dataclass
class Measured:
    selection: Selection
    run_remarks: list[str]
    remarks: list[str]  # about the picture
    path_count: int | None = None
    paths: list[tuple[PathRow, list[int]]] = field(default_factory=list)  # the largest, each with its edges

    @property
    def highlighted(self) -> list[set[int]]:
        return [set(edges) for _, edges in self.paths[:_PATHS_HIGHLIGHTED]]


def measure(inquiry: Inquiry, options: PictureOptions) -> Measured:
    trace = inquiry.trace
    source = None if options.source is None else inquiry.source(options.source)
    for flag, globs in (("--focus", options.focus), ("--hide", options.hide)):
        filters.match(trace, globs, flag)  # a mistyped pattern should not wait for the backward passes
    inquiry.measure(all_cosines=True)
    between = None if source is None else corridor(trace, [source], trace.roots)
    remarks: list[str] = []
    if source is not None and between is not None and (trace.tensors[source].node is None or not between.tensors):
        remarks.append(f"{describe_absence(trace, source, options.source or '')} So the whole graph is drawn.")
        between = None
    shares, paths = ({}, []) if between is None else _shares_and_paths(inquiry, between, options.source, remarks)
    selection = select(trace, between)
    selection.shares = shares
    return Measured(
        selection, inquiry.remarks, remarks, None if between is None else count_paths(trace, between), paths
    )


def _shares_and_paths(
    inquiry: Inquiry, between: Corridor, name: str | None, remarks: list[str]
) -> tuple[dict[int, float], list[tuple[PathRow, list[int]]]]:
    instead = "so widths show the size of each gradient, and no path is highlighted."
    if not between.edges:
        return {}, []
    if not inquiry.live:
        remarks.append(f"A saved trace has no shares or paths, {instead}")
        return {}, []
    request = SplitRequest(between, top=_PATHS_LISTED)
    try:
        found = inquiry.edge_shares(between.sources)
        split = inquiry.split(request) if found.shares else None
    except TargetError:
        raise
    except GradtraceError as error:
        remarks.append(f"{error} There are no shares, {instead}")
        return {}, []
    if split is None:
        remarks.append(f"A gradient whose norm is {found.norm:g} has no shares, {instead}")
        return {}, []
    if not split.exhaustive:
        remarks.append("The top paths come from a search: each number is exact, but a larger path may be missing.")
    edges = [key[0] for key, _ in split.rows if not isinstance(key, int)]
    return found.shares, list(zip(describe_rows(inquiry.trace, request, split, name), edges, strict=True))
