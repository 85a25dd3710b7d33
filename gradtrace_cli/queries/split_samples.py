"""Which sample, or which token, made this step."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gradtrace_cli.model.corridor import downstream, in_history
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Grad, Shape, Trace
from gradtrace_cli.names.indexing import Selection, checked_axis
from gradtrace_cli.queries.causes import Batch, SampleRequest, SampleShare, Stop
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.batches import sample_tensors
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor, label_of
from gradtrace_cli.queries.common.picking import pick_many
from gradtrace_cli.queries.common.targets import pick_targets, remark_if_no_shares
from gradtrace_cli.queries.common.terms import LossSum
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.question import Answer


@dataclass(kw_only=True)
class SamplePart(SampleShare):
    label: str
    tensor: str  # the first of those that it is a position of
    index: tuple[int, ...]  # on each axis that is split


@dataclass
class Place:
    """A tensor at which the gradient is split."""

    step: TensorInfo
    axes: tuple[int, ...]
    positions: Shape  # how many there are on each of those axes


@dataclass
class SampleSplit(Answer):
    of: str
    total: Grad | None
    parts: list[SamplePart]  # the largest first, whatever its sign
    rest: float | None  # the share of what passes through no sample, if anything does
    places: list[Place]
    are_samples: bool  # the positions are those of the batch, and not the user's choice
    top: int  # rows in the table


def split_by_sample(
    inquiry: Inquiry, of: Sequence[str], at: Sequence[str], axes: Sequence[int], top: int, with_norms: bool
) -> SampleSplit:
    """`with_norms` gives the `top` largest samples a gradient of their own, which takes a pass each."""
    trace = inquiry.trace
    targets, whose = pick_targets(inquiry, of)
    stops = _named_stops(inquiry, at, axes or [0], targets) if at else _found_stops(inquiry, axes, targets)
    by_positions: dict[Shape, Batch] = defaultdict(list)
    for stop in stops.values():
        by_positions[stop.positions].append(stop)
    batches, loss = list(by_positions.values()), LossSum(trace)
    unscaled = loss.unscaled(downstream(trace, [stop.selection.tensor for stop in stops.values()]))
    found = inquiry.sample_shares(
        SampleRequest(batches, targets, loss.reductions(), unscaled, top if with_norms else 0)
    )
    remark_if_no_shares(inquiry, found.total)
    are_samples, parts = not (at or axes), []
    for batch, shares in zip(batches, found.batches, strict=True):
        name = label_of(trace, batch[0].selection.tensor)
        stem = f"{name}#1" if inquiry.resolver.is_container(name) else name  # or an index would pick a layer
        for (index, spelled), share in zip(_positions(batch[0], stem), shares, strict=True):
            label = f"sample {index[0]}" if are_samples and len(batches) == 1 else spelled
            parts.append(SamplePart(label=label, tensor=name, index=index, **vars(share)))
    parts.sort(key=SampleShare.rank)
    places = [_place(trace, name, stop) for name, stop in stops.items()]
    return SampleSplit(trace, inquiry.remarks, whose, found.total, parts, found.rest, places, are_samples, top)


def _found_stops(inquiry: Inquiry, axes: Sequence[int], targets: Sequence[int]) -> dict[str, Stop]:
    trace, found = inquiry.trace, sample_tensors(inquiry, targets)
    if not found:
        raise GradtraceError(
            "No tensor on the way from the loss looks like a batch. Name one with --at NAME; `gradtrace grads` "
            "lists every name."
        )
    names = {tensor: label_of(trace, tensor) for tensor in found}
    return {names[t]: _stop(trace, Selection(t), axes or [axis], names[t]) for t, axis in found.items()}


def _named_stops(
    inquiry: Inquiry, names: Sequence[str], axes: Sequence[int], targets: Sequence[int]
) -> dict[str, Stop]:
    trace, selections = inquiry.trace, {}
    for name in names:
        many = pick_many(inquiry, name) or {}
        reached = {each: Selection(tensor) for each, tensor in many.items() if in_history(trace, tensor)}
        selections.update(reached or {each: inquiry.selection(each) for each in many or [name]})
    for name, selection in selections.items():
        if not in_history(trace, selection.tensor):
            raise GradtraceError(f"No gradient passes {name}. {describe_absence(trace, selection.tensor, name)}")
        if selection.axes is not None and len(selections) > 1:
            raise GradtraceError(f"--at {name} has an index, so it must be the only --at.")
    if downstream(trace, targets).isdisjoint(selection.tensor for selection in selections.values()):
        raise GradtraceError(
            f"None of the gradient that is split passes {', '.join(names)}: no parameter, or nothing in --of, lies "
            "before it. Name a later tensor, such as the model's output."
        )
    once = {selection: name for name, selection in selections.items()}
    return {name: _stop(trace, selection, axes, name) for selection, name in once.items()}


def _stop(trace: Trace, selection: Selection, axes: Sequence[int], name: str) -> Stop:
    whole = trace.tensors[selection.tensor].shape
    checked = {checked_axis(axis, selection.shape(whole), name, "--axis") for axis in axes}
    return Stop(selection, whole or (), tuple(sorted(checked)))


def _positions(stop: Stop, name: str) -> Iterator[tuple[tuple[int, ...], str]]:
    """Each one's index, as the whole tensor counts, and a name for it that can be typed back in."""
    indices = itertools.product(*(stop.selection.positions(stop.whole, axis) for axis in stop.axes))
    for number, index in enumerate(indices):
        yield index, stop.at(number).spelled(name, stop.whole)


def _place(trace: Trace, name: str, stop: Stop) -> Place:
    is_own = name == label_of(trace, stop.selection.tensor)
    step = describe_tensor(trace, stop.selection.tensor, None if is_own else name)
    return Place(replace(step, shape=stop.selection.shape(stop.whole)), stop.axes, stop.positions)
