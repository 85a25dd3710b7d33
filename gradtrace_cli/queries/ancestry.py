"""Whether one tensor is in the history of another, by which route, and whether any gradient really arrives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from gradtrace_cli.model.corridor import carries_gradient, corridor, count_paths, downstream, shortest_route
from gradtrace_cli.model.trace import Grad, Trace
from gradtrace_cli.names.indexing import INDEXED_ROOTS, Selection
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.common.labels import route_label
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.picked import Pick
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, PathCount, Renamed, Rows
from gradtrace_cli.queries.question import Answer, Flag, Question, Save


@dataclass
class Descent:
    """Whether the root descends from one tensor: by how many paths, by which route, and with what gradient."""

    name: str
    is_ancestor: bool
    path_count: PathCount
    witness: list[TensorInfo]  # the tensors on one route
    route: CsvOnly[str]
    grad: Grad | None
    why_not: Annotated[str | None, Renamed("reason")] = None
    in_history_of: CsvOnly[list[str]] = field(default_factory=list)  # other sources of the same question
    is_indexed: Hidden[bool] = False  # it or the root is a part of a tensor, which the graph's edges do not tell apart


class Overlap(NamedTuple):
    """Two sources of which one is in the history of the other, so that their gradients share paths."""

    earlier: str
    later: str


@dataclass
class Ancestry(Answer):
    """The answer of `ancestry`."""

    first: Flat[Descent]  # so that a question with one source can be read without `sources`
    is_ancestor: bool  # every source is
    sources: Rows[list[Descent]]
    overlaps: list[Overlap]

    columns = ("name", "is_ancestor", "path_count", "norm", "value", "route", "in_history_of", "reason")


@dataclass
class AncestryQuestion(Question[Ancestry]):
    """Is one tensor in another's history, and does gradient arrive?

    Exits with 0 for yes and 1 for no.
    """

    names: Annotated[
        list[str],
        Flag(
            "--from",
            "NAME",
            "The earlier tensor. Give several to learn whether adding their gradients counts a path twice.",
        ),
    ]
    save: Save = None
    needs_graph = False
    one_pass = True

    @property
    def sources(self) -> Sequence[str]:
        return self.names

    def answer(self, inquiry: Inquiry) -> Ancestry:
        trace = inquiry.trace
        selections = {name: inquiry.selection(name) for name in self.names}
        found = inquiry.gradients({name: Pick(selection) for name, selection in selections.items()}, self.save)
        sources = [describe_descent(trace, name, selection.tensor) for name, selection in selections.items()]
        overlaps = _overlaps(trace, selections) if len(sources) > 1 else []
        for source in sources:
            source.in_history_of = [later for earlier, later in overlaps if earlier == source.name]
            source.grad = found[source.name].grad if source.is_ancestor else None
            source.is_indexed = selections[source.name].axes is not None or INDEXED_ROOTS in trace.about
        is_ancestor = all(source.is_ancestor for source in sources)
        return Ancestry(trace, inquiry.remarks, sources[0], is_ancestor, sources, overlaps)


def _overlaps(trace: Trace, selections: dict[str, Selection]) -> list[Overlap]:
    overlaps = []
    for position, (name, own) in enumerate(selections.items()):
        later = downstream(trace, [own.tensor]) - {own.tensor}
        for other_position, (other_name, other) in enumerate(selections.items()):
            if other.tensor in later or (other_position > position and own.overlaps(other)):
                overlaps.append(Overlap(name, other_name))
    return overlaps


def describe_descent(trace: Trace, name: str, tensor: int) -> Descent:
    roots = set(trace.roots)
    # A route that carries gradient is the better witness.
    route = shortest_route(trace, tensor, roots, carries_gradient) or shortest_route(trace, tensor, roots)
    if route is None or trace.tensors[tensor].node is None:
        return Descent(name, False, 0, [], "", None, describe_absence(trace, tensor, name))
    count = count_paths(trace, corridor(trace, [tensor], trace.roots))
    witness = [describe_tensor(trace, passed) for passed in route]
    return Descent(name, True, count, witness, route_label(trace, route), trace.tensors[tensor].grad)
