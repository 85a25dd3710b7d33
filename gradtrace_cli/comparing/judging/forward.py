"""Finds the first value of a forward pass that has no match and never leads back to one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradtrace_cli.comparing.judging.floors import MARGIN
from gradtrace_cli.comparing.judging.matching import Alignment, Graph
from gradtrace_cli.comparing.judging.partings import Doubt, Parting, Spot
from gradtrace_cli.comparing.judging.results import loss_in
from gradtrace_cli.comparing.records import Value
from gradtrace_cli.queries.live_diff import Phase
from gradtrace_cli.report.text import number, shape_text

_PHASES: dict[str, Phase] = {"data": "data", "buffer": "weights"}
_NEAR = 0.7  # a smaller change is between two versions of one tensor; unrelated ones are about 1.4 apart


class Gap(NamedTuple):
    """How far a value of B is from one of A."""

    change: float
    floor: float
    is_lower_bound: bool
    in_a: int
    in_b: int


def frontiers(alignment: Alignment) -> tuple[int, int] | None:
    """The first value of A and of B that goes astray, if the passes end differently."""
    a, b, agree = alignment.a, alignment.b, _do_losses_agree(alignment)
    ours, theirs = (_first_astray(graph, [] if agree else graph.step.roots) for graph in (a, b))
    if ours is not None and theirs is not None:
        return ours, theirs
    if agree or not a.step.roots or not b.step.roots:
        return None
    # One side has all that the other computes, and goes on from there.
    return a.step.roots[-1] if ours is None else ours, b.step.roots[-1] if theirs is None else theirs


def forward_parting(alignment: Alignment, ours: int, theirs: int) -> Parting:
    """From the first learned values that go astray. The cause may lie in what these were given."""
    a, b = alignment.a, alignment.b
    doubt = _doubt_at(alignment, ours, theirs)
    given = _unequal_inputs(alignment, ours, theirs) or _reordered_input(alignment, ours, theirs)
    if given is not None:
        ours, theirs = given
        doubt = _doubt_at(alignment, ours, theirs)
    gap = gap_near(alignment, ours, theirs)
    if gap is not None and gap.in_b == theirs:
        # If B has an operation more, A's first value without a match is one further on.
        is_twin = a.values[gap.in_a].op == b.values[theirs].op and _side_with_more(alignment, ours, theirs) is not a
        ours = gap.in_a if is_twin or _side_with_more(alignment, ours, theirs) is b else ours
    evidence = [
        *_arguments_of(a.values[ours], b.values[theirs]),
        *_shapes_of(a.values[ours], b.values[theirs], alignment),
    ]
    blamed = _before_missing_operation(alignment, ours, theirs)
    if blamed is not None:
        evidence = [f"A applies {a.values[ours].op} here, and B does not."]
    if gap is not None and b.values[theirs].kind == "compiled":
        ours = gap.in_a
    value = b.values[theirs if blamed is None else blamed]
    phase = _PHASES.get(value.kind, "forward")
    parting = Parting(
        phase, alignment.number, Spot.of_value(a.values[ours]), Spot.of_value(value), math.nan, math.nan, ""
    )
    parting.evidence, parting.doubt, parting.is_learned = evidence, doubt, value.is_learned
    if gap is not None:
        later = b.values[gap.in_b]
        parting.change, parting.floor, parting.is_lower_bound = gap[:3]
        parting.measured = (
            "This value" if gap.in_b == theirs else f"The next value that both compute ({later.name or later.op})"
        )
    return parting


def _side_with_more(alignment: Alignment, ours: int, theirs: int) -> Graph | None:
    """The side that has an operation more here: the one that soon goes on with the other's."""
    a, b = alignment.a, alignment.b
    in_a, in_b = (
        next((count for count, at in enumerate(_unmatched_after(graph, index)) if graph.values[at].op == op), math.inf)
        for graph, index, op in ((a, ours, b.values[theirs].op), (b, theirs, a.values[ours].op))
    )
    return None if in_a == in_b else a if in_a < in_b else b


def gap_near(alignment: Alignment, ours: int, theirs: int) -> Gap | None:
    """Of the two values themselves if they correspond, or else of the next value of B that has a near miss in A."""
    a, b = alignment.a, alignment.b
    own = _gap(alignment, ours, theirs)
    is_same_operation = own is not None and a.values[ours].op == b.values[theirs].op
    near = sorted((at for at in a.singles if a.values[at].is_learned), key=lambda at: abs(at - ours))
    for index in _unmatched_after(b, theirs)[:50]:
        gaps = [gap for other in near[:2000] if (gap := _gap(alignment, other, index)) is not None]
        # An unrelated tensor may happen to have about the same sums, but not the same elements.
        gaps = [gap for gap in gaps if not gap.is_lower_bound and gap.change < _NEAR] or gaps
        nearest = min(gaps, key=lambda gap: (gap.change, a.values[gap.in_a].op != b.values[index].op), default=None)
        if own is not None and is_same_operation:  # unless it is another use of that operation
            return nearest if nearest is not None and nearest.change < min(own.change / 2, _NEAR) else own
        if nearest is not None and nearest.change < _NEAR:
            return nearest
    return own


def _gap(alignment: Alignment, ours: int, theirs: int) -> Gap | None:
    for one in alignment.a.whole_of(ours)[: 1 if alignment.has_same_batches else None]:
        for other in alignment.b.whole_of(theirs)[: 1 if alignment.has_same_batches else None]:
            if one.numbers.size == other.numbers.size:
                in_order = alignment.is_ordered(one, other, alignment.in_order)
                change = one.numbers.change_from(other.numbers, in_order)
                gap = Gap(change, max(one.floor, other.floor), not in_order and one.numbers.size > 1, ours, theirs)
                # Sums that ignore the order cannot measure the same elements in another order.
                return None if gap.is_lower_bound and gap.change <= gap.floor else gap
    return None


def _do_losses_agree(alignment: Alignment) -> bool:
    """Ranks average their gradients, and so count with the mean of their losses."""
    losses = []
    for graph in (alignment.a, alignment.b):
        each = [loss_in(recording.steps[alignment.number]) for recording in graph.run.ranks]
        if None in each:
            return all(map(alignment.b.is_matched, alignment.b.step.roots))
        losses.append(sum(loss or 0.0 for loss in each) / len(each))
    floor = max(graph.singles[index].floor for graph in (alignment.a, alignment.b) for index in graph.step.roots)
    return abs(losses[0] - losses[1]) <= MARGIN * floor * max(map(abs, losses))


def _first_astray(graph: Graph, roots: list[int]) -> int | None:
    """A small fault may be lost in the loss, and still show in what the model returns."""
    ends = [*roots, *(index for index, value in enumerate(graph.values) if value.is_output)]
    return min((index for index in _unmatched_before(graph, ends) if graph.values[index].is_learned), default=None)


def _unmatched_before(graph: Graph, ends: list[int]) -> set[int]:
    found = {index for index in ends if not graph.is_matched(index)}
    pending = list(found)
    while pending:
        for index in graph.values[pending.pop()].inputs:
            if index not in found and not graph.is_matched(index):
                found.add(index)
                pending.append(index)
    return found


def _unmatched_after(graph: Graph, start: int) -> list[int]:
    found = {start}
    for index in range(start + 1, len(graph.values)):
        if not graph.is_matched(index) and not found.isdisjoint(graph.values[index].inputs):
            found.add(index)
    return sorted(found)


def _is_borne_out(graph: Graph, index: int) -> bool:
    """Whether a value without a match leads to a learned one that has one, as a mask in another form does."""
    users = (user for later in _unmatched_after(graph, index) for user in graph.users[later])
    matched = [graph.singles[user] for user in users if graph.is_matched(user) and graph.values[user].is_learned]
    return any(item.numbers.size > 1 and item.numbers.norm for item in matched)


def _suspect_inputs(graph: Graph, index: int) -> list[int]:
    inputs = [at for at in graph.values[index].inputs if at in graph.singles and not graph.values[at].is_learned]
    return [at for at in inputs if not graph.is_matched(at) and not _is_borne_out(graph, at)]


def _unequal_inputs(alignment: Alignment, ours: int, theirs: int) -> tuple[int, int] | None:
    """The data, table or mask that the two operations were given, and the first of its sources that differs."""
    a, b = alignment.a, alignment.b
    is_same_operation = a.values[ours].op == b.values[theirs].op
    for one, other in ((x, y) for y in _suspect_inputs(b, theirs) for x in _suspect_inputs(a, ours)):
        first, second = a.values[one].print, b.values[other].print
        assert first is not None and second is not None
        if first.shape == second.shape or (is_same_operation and first.dtype == second.dtype):
            return _first_source(a, one), _first_source(b, other)
    if is_same_operation and len(a.values[ours].inputs) == len(b.values[theirs].inputs):
        # One side's data may be among the other's, as when a batch is repeated.
        for one, other in zip(a.values[ours].inputs, b.values[theirs].inputs, strict=True):
            is_data = a.values[one].kind == b.values[other].kind == "data"
            if is_data and a.is_matched(one) != b.is_matched(other) and alignment.has_same_batches:
                return one, other
    return None


def _first_source(graph: Graph, index: int) -> int:
    return min(at for at in _unmatched_before(graph, [index]) if at == index or not _is_borne_out(graph, at))


def _reordered_input(alignment: Alignment, ours: int, theirs: int) -> tuple[int, int] | None:
    """An input with the right numbers in the wrong places, as after a view that should have been a transpose."""
    one, other = alignment.a.values[ours], alignment.b.values[theirs]
    if one.op != other.op or len(one.inputs) != len(other.inputs) or not alignment.in_order:
        return None
    for pair in zip(one.inputs, other.inputs, strict=True):
        a, b = alignment.a.singles.get(pair[0]), alignment.b.singles.get(pair[1])
        if a is not None and b is not None and alignment.is_ordered(a, b, True):
            limit = MARGIN * max(a.floor, b.floor)
            if a.numbers.change_from(b.numbers, False) <= limit < a.numbers.change_from(b.numbers, True):
                return pair
    return None


def _before_missing_operation(alignment: Alignment, ours: int, theirs: int) -> int | None:
    """If B leaves out an operation, its first wrong value is the next one. The line to edit made the one before."""
    a, b = alignment.a, alignment.b
    one, other = a.values[ours], b.values[theirs]
    if _side_with_more(alignment, ours, theirs) is not a:
        return None
    for index in other.inputs:
        twins = [at for match in b.matches[index] for at in match.other.indices if at in one.inputs]
        is_on_one_line = any(_line_of(a.values[at]) == _line_of(one) for at in twins)
        if twins and b.values[index].op == one.op:  # a dropout that is switched off
            return index
        if is_on_one_line and b.values[index].is_learned and b.values[index].site.location != other.site.location:
            return index
    return None


def _line_of(value: Value) -> object:
    """A whole model of a library's may be behind one line of the user's."""
    library = value.site.library
    return value.site.location, None if library is None or library.in_torch else library


def _doubt_at(alignment: Alignment, ours: int, theirs: int) -> Doubt | None:
    a, b = alignment.a, alignment.b
    links = b.recording.links
    if set(a.values[ours].weights) - {part.index for link in links for part in link.a}:
        return "pairing"
    if set(b.values[theirs].weights) - {part.index for link in links for part in link.b}:
        return "pairing"
    one, other = _first_draw(a, ours), _first_draw(b, theirs)
    if one is None or other is None or one.draws == other.draws == "data":
        return None
    is_direct = any(_is_drawn_input(graph, at) for graph, at in ((a, ours), (b, theirs)))
    if not is_direct or (one.op == other.op and one.draws == "noise" and one.arguments != other.arguments):
        return None
    if "data" in (one.draws, other.draws) and {one.kind, other.kind} & {"compiled"}:
        return None
    if one.draws == other.draws == "dropout":
        return "dropout" if None in (one.rate, other.rate) or one.rate == other.rate else None
    return "dropout" if "compiled" in (one.kind, other.kind) else "draws"


def _is_drawn_input(graph: Graph, index: int) -> bool:
    return any(graph.values[at].draws in ("dropout", "noise") for at in _unmatched_before(graph, [index]))


def _first_draw(graph: Graph, index: int) -> Value | None:
    """The first random operation without a match, on the way to a value or after it."""
    near = sorted(_unmatched_before(graph, _unmatched_after(graph, index)))
    drawn = [graph.values[at] for at in near if graph.values[at].draws]
    return next((value for value in drawn if value.draws != "data"), drawn[0] if drawn else None)


def _arguments_of(a: Value, b: Value) -> Iterator[str]:
    if a.rate is not None and b.rate is not None and a.rate != b.rate:
        yield f"The dropout rate is {number(a.rate)} in A and {number(b.rate)} in B."
    elif a.op == b.op and a.arguments != b.arguments:
        ours, theirs = ([text for text in x.arguments if text not in y.arguments] for x, y in ((a, b), (b, a)))
        ours, theirs = (ours, theirs) if ours or theirs else (a.arguments, b.arguments)
        calls = [f"with {', '.join(own)}" if own else "without that" for own in (ours, theirs)]
        first, second = ("A", "B") if ours else ("B", "A")
        yield f"{first} calls {a.op} {calls[not ours]}, and {second} {calls[bool(ours)]}."


def _shapes_of(a: Value, b: Value, alignment: Alignment) -> Iterator[str]:
    if a.op == b.op and a.print and b.print and a.print.shape != b.print.shape and alignment.has_same_batches:
        yield f"Its shape is {shape_text(a.print.shape)} in A and {shape_text(b.print.shape)} in B."
