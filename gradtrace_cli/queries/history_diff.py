"""Finds the first step, and the parameter, at which two histories part."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from gradtrace_cli.model.history import History, Step, present
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.printing import Hidden, Renamed, Rows
from gradtrace_cli.queries.question import Answer

USUAL_RTOL = 1e-6  # two runs of one program on one machine agree to the bit

_NOISE_SHARE = 1e-4  # of the whole gradient. One below it is rounding noise, and is compared on that scale.
# In the order in which they come about within a step.
_SERIES = ("weight_norm", "grad_norm", "loss", "clip", "lr", "update_ratio")


@dataclass
class Difference:
    """One number of a step, as each of the two runs has it."""

    step: int
    series: str
    parameter: str | None
    a: float | None
    b: float | None
    change: float


class Parting(NamedTuple):
    """The first step at which two runs differ, and what differs first within it."""

    step: int
    call: int | None
    series: str
    parameter: str | None  # None if the rate or the clipping differs first, which moves every parameter alike


@dataclass(kw_only=True)
class HistoryDiff(Answer):
    """The answer of `diff` on two histories."""

    differs: bool
    rtol: float
    compared: int  # steps
    lengths: Annotated[tuple[int, int], Renamed("steps")]
    only_in: dict[str, str]  # parameter -> "a" or "b"
    first: Parting | None
    differences: Rows[list[Difference]]  # at that step, what came first and then the largest
    last_alike: Hidden[int]
    last_losses: Hidden[tuple[int, float | None, float | None] | None]  # the last step that both have, and its losses


def compare_histories(a: History, b: History, rtol: float | None) -> HistoryDiff:
    rtol = USUAL_RTOL if rtol is None else rtol
    of_b = {step.number: step for step in b.steps}
    pairs = [(step, of_b[step.number]) for step in a.steps if step.number in of_b]
    first, last_alike, differences = None, 0, []
    for ours, theirs in pairs:
        differences = sorted((found for found in _differences(a, ours, b, theirs) if found.change > rtol), key=_rank)
        if differences:
            first = Parting(ours.number, ours.call, differences[0].series, differences[0].parameter)
            break
        last_alike = ours.number
    remarks = []
    if any(len(history.steps) < history.summary.steps for history in (a, b)):
        remarks.append("Old steps were thinned out, so only those that both histories keep were compared.")
    only_in, lengths = _lone_parameters(a, b), (a.summary.steps, b.summary.steps)
    return HistoryDiff(
        Trace(),
        remarks,
        differs=bool(differences or only_in or lengths[0] != lengths[1]),
        rtol=rtol,
        compared=len(pairs),
        lengths=lengths,
        only_in=only_in,
        first=first,
        differences=differences,
        last_alike=last_alike,
        last_losses=(pairs[-1][0].number, pairs[-1][0].loss, pairs[-1][1].loss) if pairs else None,
    )


def _rank(difference: Difference) -> tuple[int, float]:
    """Changes that differ only by rounding keep the order of the model."""
    return _SERIES.index(difference.series), -float(f"{difference.change:.6g}")


def _lone_parameters(a: History, b: History) -> dict[str, str]:
    names_a, names_b = set(a.parameters), set(b.parameters)
    only_in_a = {name: "a" for name in a.parameters if name not in names_b}
    return only_in_a | {name: "b" for name in b.parameters if name not in names_a}


def _differences(a: History, ours: Step, b: History, theirs: Step) -> Iterator[Difference]:
    for series in ("loss", "clip"):
        first, second = getattr(ours, series), getattr(theirs, series)
        yield Difference(ours.number, series, None, first, second, _change(first, second))
    for first, second in zip(ours.rates, theirs.rates, strict=False):
        yield Difference(ours.number, "lr", None, first, second, _change(first, second))
    places = {parameter.name: at for at, parameter in enumerate(b.tracks[theirs.track].parameters)}
    whole = ours.grad_norm if ours.grad_norm and math.isfinite(ours.grad_norm) else 0.0
    for series in ("weight_norm", "grad_norm", "update_ratio"):
        firsts, seconds = getattr(ours, f"{series}s"), getattr(theirs, f"{series}s")
        if firsts is None or seconds is None:  # not measured at this step
            continue
        for at, parameter in enumerate(a.tracks[ours.track].parameters):
            if parameter.name in places:
                first, second = present(firsts[at]), present(seconds[places[parameter.name]])
                least_scale = _NOISE_SHARE * whole if series == "grad_norm" else 0.0
                yield Difference(
                    ours.number, series, parameter.name, first, second, _change(first, second, least_scale)
                )


def _change(first: float | None, second: float | None, least_scale: float = 0.0) -> float:
    if first is None or second is None or not (math.isfinite(first) and math.isfinite(second)):
        return 0.0 if str(first) == str(second) else math.inf
    return 0.0 if first == second else abs(first - second) / max(abs(first), abs(second), least_scale)
