"""Writes a path as the user would say it: `x → b1 → loss`, or when long, `ids → h.0.attn (v) → h.{1-9}.mlp → loss`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gradtrace_cli.model.corridor import Corridor, count_paths
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.rolling import fold_numbered, split_at_number
from gradtrace_cli.queries.common.choices import Choices, LabelStop
from gradtrace_cli.queries.common.describe import describe_tensor, label_of
from gradtrace_cli.queries.inquiry import Route

ARROW = " → "
_MOST_NAMES = 7
_MOST_FOLDED_NAMES = 16
_MOST_ROUNDS = 40
_ATTENTION_INPUTS = ("q", "k", "v", "mask")


@dataclass
class _Row:
    route: Sequence[int]
    edges: Sequence[int]
    stops: list[LabelStop]
    most_names: int = _MOST_NAMES

    def stop_at(self, position: int) -> LabelStop | None:
        return next((stop for stop in self.stops if stop.first <= position <= stop.last), None)

    def __str__(self) -> str:
        stops = sorted(self.stops, key=lambda stop: stop.first)
        return ARROW.join(_elided(_folded(stops), self.most_names))


def route_label(trace: Trace, route: Sequence[int]) -> str:
    return str(_Row(route, (), _named_stops(trace, route)))


def path_labels(trace: Trace, between: Corridor, routes: Sequence[Route], source: str | None) -> list[str]:
    """A different label for each path. Long paths show only their choices."""
    rows = [_Row(tensors, edges, _named_stops(trace, tensors)) for edges, tensors in routes]
    if any(len(row.stops) > _MOST_NAMES for row in rows) and count_paths(trace, between) > 1:
        choices = Choices(trace, between)
        for row in rows:
            _keep_only_choices(trace, row, choices)
    for row in rows:
        row.stops[0].name = source or row.stops[0].name
    labels: list[str] = []
    for _ in range(_MOST_ROUNDS):
        before, labels = labels, [str(row) for row in rows]
        alike = defaultdict(list)
        for label, row in zip(labels, rows, strict=True):
            alike[label].append(row)
        if len(alike) == len(rows) or labels == before:
            break
        for group in alike.values():
            _tell_apart(trace, group)
    return labels


def _named_stops(trace: Trace, route: Sequence[int]) -> list[LabelStop]:
    ends = (0, len(route) - 1)
    return [LabelStop(label_of(trace, t), at, at) for at, t in enumerate(route) if at in ends or trace.tensors[t].name]


def _keep_only_choices(trace: Trace, row: _Row, choices: Choices) -> None:
    row.stops[1:-1] = choices.along(row.route)
    row.most_names = _MOST_FOLDED_NAMES
    for stop in row.stops:
        if stop.call is not None:
            for at in range(stop.first, stop.last + 1):
                if which := _attention_input(trace, row.edges[at - 1]):
                    stop.details[at] = which


def _attention_input(trace: Trace, edge: int) -> str | None:
    found = trace.edges[edge]
    node = trace.nodes[found.consumer]
    return _ATTENTION_INPUTS[found.slot] if node.op == "attention" and not node.custom else None


def _folded(stops: list[LabelStop]) -> list[tuple[str, bool]]:
    """The text of each run of stops that differ only in a number, and whether it is needed."""

    def family(stop: LabelStop) -> object:
        parts = split_at_number(stop.name)
        if parts is None or stop is stops[0] or stop is stops[-1]:
            return id(stop)  # in a family of its own
        return parts[0], parts[2], _details(stop)

    texts = []
    for _, group in itertools.groupby(stops, family):
        run = list(group)
        # Three layers in a row read better in full, as long as the path is short.
        fold = len(stops) > _MOST_NAMES or run[0].call is not None
        parts = [run] if fold else [[stop] for stop in run]
        for part in parts:
            texts.append((fold_numbered([s.name for s in part]) + _details(part[0]), any(s.needed for s in part)))
    return texts


def _details(stop: LabelStop) -> str:
    return f" ({', '.join(text for _, text in sorted(stop.details.items()))})" if stop.details else ""


def _elided(texts: list[tuple[str, bool]], most: int) -> list[str]:
    """Replaces the middle of a long path with a count, except for the texts that are needed."""
    middle = range(most // 2, len(texts) - most // 2) if len(texts) > most else range(0)
    marked = [(text, at in middle and not needed) for at, (text, needed) in enumerate(texts)]
    shown: list[str] = []
    for hidden, group in itertools.groupby(marked, lambda item: item[1]):
        run = [text for text, _ in group]
        shown += [f"({len(run):,} more)"] if hidden and len(run) > 1 else run
    return shown


def _tell_apart(trace: Trace, rows: list[_Row]) -> None:
    """Mark the first place where the rows part."""
    moves = zip(*(zip((None, *row.edges), row.route, strict=True) for row in rows), strict=False)
    at = next((at for at, taken in enumerate(moves) if len(set(taken)) > 1), None)
    if at is None:
        return
    tensors = {row.route[at] for row in rows}
    parallel = len(tensors) == 1  # as in x * x
    on_every_row = tensors.intersection(*(row.route for row in rows))
    for row in rows:
        tensor, edge = row.route[at], row.edges[at - 1]
        if tensor in on_every_row and not parallel:  # this row takes the short cut, and the others get the mark
            continue
        stop = row.stop_at(at)
        if stop is None:
            stop = LabelStop(describe_tensor(trace, tensor).description, at, at)
            row.stops.append(stop)
        stop.needed = True
        if parallel:
            stop.details[at] = _attention_input(trace, edge) or f"input {trace.edges[edge].slot + 1}"
        elif stop.call is not None:
            stop.details[at] = _way_inside(trace, trace.calls[stop.call].module, tensor, tensors - on_every_row)


def _way_inside(trace: Trace, module: str | None, tensor: int, rivals: set[int]) -> str:
    """The first of a tensor's name, submodule, operation and id that none of its rivals shares."""

    def words(tensor: int) -> list[str | None]:
        node = trace.tensors[tensor].node or 0
        inner = trace.module_of(node) or ""
        below = inner.removeprefix(f"{module}.") if inner.startswith(f"{module}.") else None
        name = trace.tensors[tensor].name or ""
        return [name.removeprefix(f"{module}."), below, trace.nodes[node].op]

    others = [words(rival) for rival in rivals - {tensor}]
    own = (word for at, word in enumerate(words(tensor)) if word and all(word != other[at] for other in others))
    return next(own, label_of(trace, tensor))
