"""How much of a tensor's gradient each path, direct use or path length carries."""

from __future__ import annotations

import fnmatch
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gradtrace_cli.model.corridor import Corridor, corridor, count_paths, count_paths_by_first_edge
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.resolve import Region
from gradtrace_cli.model.spelling import unfold_numbered
from gradtrace_cli.model.trace import Grad, Trace, size_of
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor, describe_use, label_of
from gradtrace_cli.queries.common.labels import ARROW, path_labels
from gradtrace_cli.queries.subject import Subject

By = Literal["path", "edge", "length"]


@dataclass
class Part:
    """Some paths, and the gradient that they carry together."""

    path_count: int
    grad: Grad | None
    share: float | None


@dataclass
class PathRow(Part):
    label: str = ""
    steps: list[TensorInfo] = field(default_factory=list)
    length: int | None = None


@dataclass
class PathQuery:
    between: Corridor
    by: By = "path"
    top: int = 10
    via: Sequence[Region] = ()
    avoid: Sequence[Region] = ()
    counted: Sequence[bool] = ()  # by call
    save: Path | None = None
    name: str | None = None  # of the source, as the user typed it


@dataclass
class Split:
    """A gradient split into parts. A row's key is its length, its first edge, or all its edges and tensors."""

    total: Grad | None
    selected: Part
    rows: list[tuple[int | tuple[list[int], list[int]], Part]]
    remainder: Part | None = None
    adjustment: Grad | None = None
    adjustment_share: float | None = None
    exhaustive: bool = True


@dataclass
class Paths:
    trace: Trace
    source: str
    by: By
    filters: list[str]
    path_count: int
    total: Grad | None
    selected: Part
    rows: list[PathRow]
    remainder: Part | None
    adjustment: Grad | None
    adjustment_share: float | None
    exhaustive: bool
    why_not: str | None = None


def find_paths(
    subject: Subject,
    source: str | int,
    by: By = "path",
    top: int = 10,
    via: Sequence[str | Region] = (),
    avoid: Sequence[str | Region] = (),
    count: Sequence[str] = (),
    save: Path | None = None,
) -> Paths:
    if by not in ("path", "edge", "length"):
        raise GradtraceError(f"Paths are grouped by path, edge or length, and not by {by!r}.")
    if top < 0:
        raise GradtraceError(f"The number of paths to show cannot be negative, and is {top}.")
    if count and by != "length":
        raise GradtraceError("--count picks the modules for --by length. Add that, or leave it out.")
    trace = subject.trace
    tensor = subject.source(source) if isinstance(source, str) else source
    name = source if isinstance(source, str) else label_of(trace, tensor)
    through, around = _regions(subject, via), _regions(subject, avoid)
    filters = [
        f"{word} {item if isinstance(item, str) else item.name}"
        for word, items in (("via", via), ("avoiding", avoid))
        for item in items
    ]
    between = corridor(trace, [tensor], trace.roots)
    if tensor not in between.tensors or trace.tensors[tensor].node is None:
        why_not = describe_absence(trace, tensor, name)
        return Paths(trace, name, by, filters, 0, None, Part(0, None, None), [], None, None, None, True, why_not)

    counted = _counted_calls(trace, count) if by == "length" else ()
    query = PathQuery(between, by, top, through, around, counted, save, name)
    plain = by == "edge" and not (filters or save or tensor in trace.roots)
    split = _recorded_split(subject, between) if plain else None
    # A hook on the source acts after the sum. Only a replay can tell whether it is linear, and so belongs in the rows.
    replayable = subject.live and all(trace.edges[edge].slot >= 0 for edge in trace.uses[tensor])
    if split is None or (split.adjustment is not None and replayable):
        split = subject.split(query)
    return Paths(
        trace, name, by, filters, count_paths(trace, between), split.total, split.selected,
        describe_rows(trace, query, split), split.remainder, split.adjustment, split.adjustment_share, split.exhaustive,
    )  # fmt: skip


def _regions(subject: Subject, items: Sequence[str | Region]) -> list[Region]:
    regions: list[Region] = []
    for item in items:
        regions += map(subject.resolver.region, unfold_numbered(item)) if isinstance(item, str) else [item]
    return regions


def _recorded_split(subject: Subject, between: Corridor) -> Split:
    """The direct uses of a tensor are its edges, which every trace has."""
    subject.record(all_cosines=True)
    trace, source = subject.trace, between.sources[0]
    tensor, counts = trace.tensors[source], count_paths_by_first_edge(trace, between)
    parts = {edge: Part(count, trace.edges[edge].grad, trace.share_of(edge)) for edge, count in counts.items()}
    shares = [part.share for part in parts.values()]
    unowned = None if None in shares else 1 - sum(share or 0.0 for share in shares)
    if unowned is not None and abs(unowned) > 0.02 and tensor.adjustment is None:
        trace.note("Warning: the rows do not add up to the total. A hook on the node may have changed the sum.")
    whole = 1.0 if tensor.grad and tensor.grad.finite and tensor.grad.norm else None
    rows = sorted(parts.items(), key=lambda row: -size_of(row[1].grad))
    selected = Part(sum(counts.values()), tensor.grad, whole)
    return Split(tensor.grad, selected, [*rows], None, tensor.adjustment, unowned if tensor.adjustment else None)


def describe_rows(trace: Trace, query: PathQuery, split: Split) -> list[PathRow]:
    source = query.between.sources[0]
    routes = [key for key, _ in split.rows if not isinstance(key, int)]
    labels = iter(path_labels(trace, query.between, [r[1] for r in routes], [r[0] for r in routes], query.name))
    steps_by_tensor = {
        tensor: describe_tensor(trace, tensor) for tensor in {t for _, tensors in routes for t in tensors}
    }
    rows = []
    for key, part in split.rows:
        length: int | None
        if not isinstance(key, int):
            label, steps, length = next(labels), [steps_by_tensor[tensor] for tensor in key[1]], len(key[0])
        elif query.by == "length":
            label, steps, length = f"length {key}", [], key
        else:
            steps = [describe_tensor(trace, source), *([describe_use(trace, key)] if key >= 0 else [])]
            label, length = ARROW.join([query.name or steps[0].label, *(step.description for step in steps[1:])]), None
        rows.append(PathRow(part.path_count, part.grad, part.share, label, steps, length))
    repeats = Counter(row.label for row in rows)
    for row, (key, _) in zip(rows, split.rows, strict=True):
        if repeats[row.label] > 1 and query.by == "edge" and isinstance(key, int) and key >= 0:
            row.label += f" (input {trace.edges[key].slot + 1} of {trace.nodes[trace.edges[key].consumer].id})"
    return rows


def _counted_calls(trace: Trace, globs: Sequence[str]) -> list[bool]:
    """`*` crosses dots, so of modules that match inside one another only the outermost counts."""
    if not globs:
        owners = {tensor.facts.module for tensor in trace.tensors if tensor.facts and tensor.facts.parameter}
        owners.update(name.rpartition(".")[0] for name in trace.names.parameters)
        counted = [call.module is not None and call.module in owners for call in trace.calls]
        if not any(counted):
            trace.note("No module with parameters ran, so every path has length 0. Pick modules with --count.")
        return counted
    for glob in globs:
        if not any(call.module and fnmatch.fnmatchcase(call.module, glob) for call in trace.calls):
            some = ", ".join(list(dict.fromkeys(call.module for call in trace.calls if call.module))[:6])
            raise GradtraceError(f"--count '{glob}' matches no module that ran. Some that did: {some or 'none'}.")
    counted, inside = [], list[bool]()
    for call in trace.calls:
        outer = call.parent is not None and inside[call.parent]
        counted.append(not outer and any(call.module and fnmatch.fnmatchcase(call.module, glob) for glob in globs))
        inside.append(outer or counted[-1])
    return counted
