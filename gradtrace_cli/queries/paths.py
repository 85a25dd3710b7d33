"""How much of a tensor's gradient each path, direct use or path length carries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, partial
from typing import Annotated, NamedTuple

from gradtrace_cli.model.corridor import Corridor, corridor, count_paths, count_paths_by_first_edge
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.modules import calls_within
from gradtrace_cli.model.trace import Grad, Trace, size_of
from gradtrace_cli.names.matching import calls_matching
from gradtrace_cli.names.resolve import Region
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor, describe_use, names_of_roots
from gradtrace_cli.queries.common.labels import ARROW, path_labels
from gradtrace_cli.queries.inquiry import By, Inquiry, Part, Split, SplitRequest, Sums
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, PathCount, Renamed, Rows
from gradtrace_cli.queries.question import Answer, Flag, Question, Save

_DO_NOT_ADD_UP = "Warning: the rows do not add up to the total. A hook on the node may have changed the sum."


@dataclass
class PathRow(Part):
    """One row of `paths`: a path, a direct use or a length, with the gradient that it carries."""

    label: str = ""
    steps: list[TensorInfo] = field(default_factory=list)
    length: int | None = None


class PathLine(NamedTuple):
    """A line of the CSV: a row, or one of the sums below the rows."""

    row: str
    label: str | None
    length: int | None
    part: Flat[Part]


@dataclass(kw_only=True)
class Paths(Answer, Sums):
    """The answer of `paths`."""

    source: Annotated[str, Renamed("from")]
    to: str
    by: By
    path_count: PathCount = 0
    total: Grad | None = None
    selected: Part
    rows: list[PathRow] = field(default_factory=list)
    filters: Hidden[list[str]]
    why_not: Hidden[str | None] = None

    def sums(self) -> Iterator[tuple[str, Part]]:
        """What is printed below the rows, by name."""
        if self.remainder is not None:
            yield "remainder", self.remainder
        if self.adjustment is not None:
            yield "adjustment", Part(0, self.adjustment, self.adjustment_share)
        if self.filters:
            yield "selected", self.selected
        yield "total", Part.whole(self.path_count, self.total)

    @property
    def rows_and_sums(self) -> CsvOnly[Rows[list[PathLine]]]:
        rows = [PathLine(self.by, row.label, row.length, row) for row in self.rows]
        return rows + [PathLine(name, None, None, part) for name, part in self.sums()]


@dataclass
class PathsQuestion(Question[Paths]):
    """Split a tensor's gradient by the paths that carry it.

    Exits with 1 if there is no such path.
    """

    source: Annotated[str, Flag("--from", "NAME", "The tensor whose gradient is split.")]
    by: Annotated[By, Flag("--by", None, "A row for each path, direct use, or number of modules crossed.")] = "path"
    top: Annotated[int, Flag("--top", "K", "Rows for this many of the largest paths; 0 for only the sums.", 0)] = 10
    via: Annotated[list[str] | None, Flag("--via", "NAME", "Only paths through this tensor, module or line.")] = None
    avoid: Annotated[
        list[str] | None, Flag("--avoid", "NAME", "Only paths that avoid this tensor, module or line.")
    ] = None
    count: Annotated[list[str] | None, Flag("--count", "GLOB", "The modules that --by length counts.")] = None
    save: Save = None
    needs_graph = False

    def __post_init__(self) -> None:
        if self.by not in ("path", "edge", "length"):
            raise GradtraceError(f"Paths are grouped by path, edge or length, and not by {self.by!r}.")
        if self.top < 0:
            raise GradtraceError(f"The number of paths to show cannot be negative, and is {self.top}.")
        if self.count and self.by != "length":
            raise GradtraceError("--count picks the modules for --by length. Add that, or leave it out.")

    @property
    def sources(self) -> Sequence[str]:
        return [self.source]

    def answer(self, inquiry: Inquiry) -> Paths:
        trace = inquiry.trace
        tensor = inquiry.source(self.source)
        via, avoid = _regions(inquiry, self.via or ()), _regions(inquiry, self.avoid or ())
        filters = [f"via {name}" for name in self.via or ()] + [f"avoiding {name}" for name in self.avoid or ()]
        make_answer = partial(
            Paths, trace, inquiry.remarks, source=self.source, to=names_of_roots(trace), by=self.by, filters=filters
        )
        between = corridor(trace, [tensor], trace.roots)
        if tensor not in between.tensors or trace.tensors[tensor].node is None:
            return make_answer(selected=Part(0, None, None), why_not=describe_absence(trace, tensor, self.source))
        counted = _counted_calls(inquiry, self.count or ()) if self.by == "length" else ()
        request = SplitRequest(between, self.by, self.top, via, avoid, counted)
        split = self._split(inquiry, request)
        rows = describe_rows(trace, request, split, self.source)
        if self.save:
            labels = [f"{number}: {row.label}" for number, row in enumerate(rows, 1)]
            inquiry.save(self.save, {**dict(zip(labels, split.whole_rows, strict=True)), **split.whole_sums})
        sums = {one.name: getattr(split, one.name) for one in fields(Sums)}
        return make_answer(path_count=count_paths(trace, between), rows=rows, **sums)

    def _split(self, inquiry: Inquiry, request: SplitRequest) -> Split:
        trace, tensor = inquiry.trace, request.between.sources[0]
        if tensor in inquiry.indexed and not inquiry.live:
            raise inquiry.needs_graph("An index in --from")
        if self.by != "edge" or self.via or self.avoid or self.save or tensor in (*trace.roots, *inquiry.indexed):
            return inquiry.split(request)
        split = _recorded_split(inquiry, request.between)
        # A hook on the source acts after the sum. Only another pass can tell if it is linear, and belongs in the rows.
        replayable = inquiry.live and all(trace.edges[edge].slot >= 0 for edge in trace.uses[tensor])
        return inquiry.split(request) if split.adjustment is not None and replayable else split


def _regions(inquiry: Inquiry, names: Sequence[str]) -> list[Region]:
    return [region for name in names for region in inquiry.resolver.regions(name)]


def _recorded_split(inquiry: Inquiry, between: Corridor) -> Split:
    """The direct uses of a tensor are its edges, which every trace has."""
    inquiry.measure(all_cosines=True)
    trace, source = inquiry.trace, between.sources[0]
    tensor = trace.tensors[source]
    counts = count_paths_by_first_edge(trace, between)
    parts = {edge: Part(count, trace.edges[edge].grad, trace.share_of(edge)) for edge, count in counts.items()}
    shares = [part.share for part in parts.values()]
    unowned = None if None in shares else 1 - sum(share or 0.0 for share in shares)
    if unowned is not None and abs(unowned) > 0.02 and tensor.adjustment is None:
        inquiry.remarks.add(_DO_NOT_ADD_UP)
    rows = sorted(parts.items(), key=lambda row: -size_of(row[1].grad))
    selected = Part.whole(sum(counts.values()), tensor.grad)
    share = unowned if tensor.adjustment else None
    return Split([*rows], total=tensor.grad, selected=selected, adjustment=tensor.adjustment, adjustment_share=share)


def describe_rows(trace: Trace, request: SplitRequest, split: Split, name: str | None) -> list[PathRow]:
    routes = [key for key, _ in split.rows if not isinstance(key, int)]
    labels = iter(path_labels(trace, request.between, routes, name))
    describe = cache(partial(describe_tensor, trace))  # paths share most of their tensors
    rows = []
    for key, part in split.rows:
        row = PathRow(part.path_count, part.grad, part.share)
        if not isinstance(key, int):
            edges, tensors = key
            row.label = next(labels)
            row.steps = list(map(describe, tensors))
            row.length = len(edges)
        elif request.by == "length":
            row.label = f"length {key}"
            row.length = key
        else:
            row.steps = [describe(request.between.sources[0])]
            row.label = name or row.steps[0].label
            if key >= 0:  # -1 stands for no edge: the source is itself a root
                row.steps.append(describe_use(trace, key))
                row.label += ARROW + row.steps[1].description
        rows.append(row)
    repeats = Counter(row.label for row in rows)
    for row, (key, _) in zip(rows, split.rows, strict=True):
        if repeats[row.label] > 1 and request.by == "edge" and isinstance(key, int) and key >= 0:
            row.label += f" (input {trace.edges[key].slot + 1} of {trace.nodes[trace.edges[key].consumer].id})"
    return rows


def _counted_calls(inquiry: Inquiry, globs: Sequence[str]) -> list[bool]:
    """`*` crosses dots, so of modules that match inside one another only the outermost counts."""
    trace = inquiry.trace
    if not globs:
        owners = {tensor.facts.module for tensor in trace.tensors if tensor.facts and tensor.facts.parameter}
        owners.update(name.rpartition(".")[0] for name in trace.names.parameters)
        counted = [call.module is not None and call.module in owners for call in trace.calls]
        if not any(counted):
            inquiry.remarks.add("No module with parameters ran, so every path has length 0. Pick modules with --count.")
        return counted
    matching: set[int] = set()
    for glob in globs:
        found = calls_matching(trace, glob)
        if not found:
            some = ", ".join(list(dict.fromkeys(call.module for call in trace.calls if call.module))[:6])
            raise GradtraceError(f"--count '{glob}' matches no module that ran. Some that did: {some or 'none'}.")
        matching |= found
    within = calls_within(trace, matching)
    return [index in matching and call.parent not in within for index, call in enumerate(trace.calls)]
