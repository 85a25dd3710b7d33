"""Gets the numbers that a picture shows, while the graph is still alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gradtrace_cli.findings.ignoring import apply_ignores
from gradtrace_cli.findings.kinds import Ignore
from gradtrace_cli.model.corridor import Corridor, corridor, count_paths
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.model.sharing import shareable_trace
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.pictures.folding import filters
from gradtrace_cli.pictures.folding.selection import PictureSelection, select
from gradtrace_cli.pictures.options import PictureOptions
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.inquiry import Inquiry, SplitRequest
from gradtrace_cli.queries.paths import PathRow, describe_rows

_PATHS_LISTED = 10
_PATHS_HIGHLIGHTED = 3


@dataclass
class Measured:
    """The numbers that a picture shows, taken while the graph was alive."""

    selection: PictureSelection
    run_remarks: list[str]
    remarks: list[str]  # about the picture
    path_count: int | None = None
    paths: list[tuple[PathRow, list[int]]] = field(default_factory=list)  # the largest, each with its edges
    silenced: int = 0  # the findings that the user has accepted, which the selection lacks

    @property
    def highlighted(self) -> list[set[int]]:
        return [set(edges) for _, edges in self.paths[:_PATHS_HIGHLIGHTED]]


def measure(inquiry: Inquiry, options: PictureOptions, ignores: Sequence[Ignore]) -> Measured:
    kept, silenced = apply_ignores(inquiry.trace.findings, ignores, inquiry.trace.names)
    return replace(_measure(inquiry, options, kept), silenced=len(silenced))


def _measure(inquiry: Inquiry, options: PictureOptions, findings: list[Finding]) -> Measured:
    trace = inquiry.trace
    source = None if options.source is None else inquiry.source(options.source)
    for flag, globs in (("--focus", options.focus), ("--hide", options.hide)):
        filters.match(trace, globs, flag)  # a mistyped pattern should not wait for the backward passes
    inquiry.measure(all_cosines=True)
    trace = shareable_trace(replace(trace, findings=findings))
    if source is None:
        return Measured(select(trace), inquiry.remarks, [])
    between = corridor(trace, [source], trace.roots)
    if trace.tensors[source].node is None or not between.tensors:
        absence = describe_absence(trace, source, options.source or "")
        return Measured(select(trace), inquiry.remarks, [f"{absence} So the whole graph is drawn."])
    measured = Measured(select(trace, between), inquiry.remarks, [], count_paths(trace, between))
    if source in inquiry.indexed:
        measured.remarks.append(f"Shares and paths are those of {options.source}. Norms are those of whole tensors.")
    if between.edges and (obstacle := _add_shares_and_paths(measured, inquiry, between, options.source)):
        measured.remarks.append(f"{obstacle}, so widths show the size of each gradient, and no path is highlighted.")
    return measured


def _add_shares_and_paths(measured: Measured, inquiry: Inquiry, between: Corridor, name: str | None) -> str | None:
    """If there are none to add, gives the reason."""
    if not inquiry.live:
        return "A saved trace has no shares or paths"
    request = SplitRequest(between, top=_PATHS_LISTED)
    try:
        found = inquiry.edge_shares(between.sources)
        if not found.shares:
            return f"A gradient whose norm is {found.norm:g} has no shares"
        split = inquiry.split(request)
    except TargetError:
        raise
    except GradtraceError as error:
        return f"{error} There are no shares"
    if not split.exhaustive:
        measured.remarks.append(
            "The top paths come from a search: each number is exact, but a larger path may be missing."
        )
    edges = [key[0] for key, _ in split.rows if not isinstance(key, int)]
    measured.selection.shares, measured.selection.source_name = found.shares, name or ""
    measured.paths = list(zip(describe_rows(measured.selection.trace, request, split, name), edges, strict=True))
    return None
