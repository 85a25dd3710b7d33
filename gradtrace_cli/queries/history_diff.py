"""Finds the first step, and the parameter, at which two histories part."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradtrace_cli.model.history import History, Step, present
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.question import Answer

USUAL_RTOL = 1e-6  # two runs of one program on one machine agree to the bit

_NOISE_SHARE = 1e-4  # of the whole gradient. One below it is rounding noise, and is compared on that scale.
# In the order in which they come about within a step.
_SERIES = ("weight_norm", "grad_norm", "loss", "clip", "lr", "update_ratio")


@dataclass
class Difference:
    series: str
    parameter: str | None
    a: float | None
    b: float | None
    change: float


@dataclass
class HistoryDiff(Answer):
    rtol: float
    compared: int  # steps
    lengths: tuple[int, int]
    only_in: dict[str, str]  # parameter -> "a" or "b"
    step: Step | None  # of A, at which they part
    last_alike: int
    differences: list[Difference]  # at that step, what came first and then the largest
    last_losses: tuple[int, float | None, float | None] | None

    @property
    def differs(self) -> bool:
        return bool(self.differences or self.only_in or self.lengths[0] != self.lengths[1])


def compare_histories(a: History, b: History, rtol: float | None) -> HistoryDiff:
    rtol = USUAL_RTOL if rtol is None else rtol
    of_b = {step.number: step for step in b.steps}
    pairs = [(step, of_b[step.number]) for step in a.steps if step.number in of_b]
    names_a, names_b = set(a.parameters), set(b.parameters)
    only_in = {name: "a" for name in a.parameters if name not in names_b}
    only_in |= {name: "b" for name in b.parameters if name not in names_a}
    parted, last_alike, differences = None, 0, []
    for ours, theirs in pairs:
        differences = [found for found in _differences(a, ours, b, theirs) if found.change > rtol]
        if differences:
            parted = ours
            break
        last_alike = ours.number
    # Changes that differ only by rounding keep the order of the model.
    differences.sort(key=lambda found: (_SERIES.index(found.series), -float(f"{found.change:.6g}")))
    remarks = []
    if any(len(history.steps) < history.summary.steps for history in (a, b)):
        remarks.append("Old steps were thinned out, so only those that both histories keep were compared.")
    last_losses = (pairs[-1][0].number, pairs[-1][0].loss, pairs[-1][1].loss) if pairs else None
    lengths = a.summary.steps, b.summary.steps
    return HistoryDiff(
        Trace(), remarks, rtol, len(pairs), lengths, only_in, parted, last_alike, differences, last_losses
    )


def _differences(a: History, ours: Step, b: History, theirs: Step) -> Iterator[Difference]:
    for series in ("loss", "clip"):
        first, second = getattr(ours, series), getattr(theirs, series)
        yield Difference(series, None, first, second, _change(first, second))
    for first, second in zip(ours.rates, theirs.rates, strict=False):
        yield Difference("lr", None, first, second, _change(first, second))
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
                yield Difference(series, parameter.name, first, second, _change(first, second, least_scale))


def _change(first: float | None, second: float | None, least_scale: float = 0.0) -> float:
    if first is None or second is None or not (math.isfinite(first) and math.isfinite(second)):
        return 0.0 if str(first) == str(second) else math.inf
    return 0.0 if first == second else abs(first - second) / max(abs(first), abs(second), least_scale)
