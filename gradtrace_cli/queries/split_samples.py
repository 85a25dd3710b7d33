"""Which sample, or which token, made this step."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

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
from gradtrace_cli.queries.printing import Flat, Hidden, Renamed, Rows
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.queries.split_terms import REST


@dataclass(kw_only=True)
class SamplePart(SampleShare):
    """One sample or position, with its part in the gradient."""

    label: str
    tensor: str  # the first of those that it is a position of
    index: tuple[int, ...]  # on each axis that is split


@dataclass(kw_only=True)
class RestPart(SampleShare):
    """The part of the gradient that passes through no sample, with the same keys as a sample."""

    label: str = REST
    tensor: None = None
    index: None = None


@dataclass
class SplitPlace:
    """A tensor at which the gradient is split."""

    step: Flat[TensorInfo]
    axes: tuple[int, ...]
    positions: Hidden[Shape]  # how many there are on each of those axes


@dataclass(kw_only=True)
class SampleSplit(Answer):
    """The answer of `split --by sample`."""

    by: str = "sample"
    total: Grad | None
    rows: Annotated[Rows[list[SampleShare]], Renamed("parts")]  # the parts, and then the rest
    places: Annotated[list[SplitPlace], Renamed("at")]
    of: Hidden[str]
    parts: Hidden[list[SamplePart]]  # the largest first, whatever its sign
    rest: Hidden[float | None]  # the share of what passes through no sample, if anything does
    are_samples: Hidden[bool]  # the positions are those of the batch, and not the user's choice
    top: Hidden[int]  # rows in the table

    columns = ("label", "tensor", "index", "share", "loss", "finite", "norm", "cosine")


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
    return SampleSplit(
        trace,
        inquiry.remarks,
        total=found.total,
        rows=[*parts] if found.rest is None else [*parts, RestPart(found.rest)],
        places=[_place(trace, name, stop) for name, stop in stops.items()],
        of=whose,
        parts=parts,
        rest=found.rest,
        are_samples=are_samples,
        top=top,
    )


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


def _place(trace: Trace, name: str, stop: Stop) -> SplitPlace:
    is_own = name == label_of(trace, stop.selection.tensor)
    step = describe_tensor(trace, stop.selection.tensor, None if is_own else name)
    return SplitPlace(replace(step, shape=stop.selection.shape(stop.whole)), stop.axes, stop.positions)
