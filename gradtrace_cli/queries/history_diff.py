"""Finds the first step, and the parameter, at which two histories part."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from gradtrace_cli.model.history import History, Step, present
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.common.renaming import renamed
from gradtrace_cli.queries.diff import NotCompared, Verdict
from gradtrace_cli.queries.printing import Hidden, Renamed, Rows
from gradtrace_cli.queries.question import Answer

# With no --rtol, the least change that counts in each series. Rounding enters at the loss and the gradient, where half
# precision or a flipped ReLU moves a norm by several thousandths.
_LEAST = {"weight_norm": 1e-6, "grad_norm": 1e-2, "loss": 1e-2, "clip": 1e-2, "lr": 1e-6, "update_ratio": 1e-3}
_AFTER_EQUAL_STEPS, _EQUAL_STEPS = 1e-4, 20  # runs that agree to the bit for so long round alike
_GROWTH = 10  # how many times larger than all before it a change can be, and still come from those
_APART = 0.5  # at this tolerance nothing can be told any more
_VECTORS = 0.1  # Adam moves a part of a bias whose gradient is mere rounding, such as a key's, by whole steps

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

    verdict: Verdict
    differs: bool
    rtol: float  # or with none given, the least change in a gradient's norm that counted at the last step
    compared: int  # steps
    lengths: Annotated[tuple[int, int], Renamed("steps")]
    only_in: dict[str, str]  # parameter -> "a" or "b"
    first: Parting | None
    differences: Rows[list[Difference]]  # at that step, what came first and then the largest
    not_compared: list[NotCompared]
    has_rtol: Hidden[bool]
    last_alike: Hidden[int]
    last_losses: Hidden[tuple[int, float | None, float | None] | None]  # the last step that both have, and its losses


class _Rounding:
    """Tells rounding from a difference by the run's own past: it grows step by step, and a fault comes at once."""

    def __init__(self, a: History, rtol: float | None) -> None:
        self._rtol = rtol
        self._vectors = {one.name for track in a.tracks for one in track.parameters if not one.is_matrix}
        self._noise: set[str | None] = set()  # the parameters whose gradient has been mere rounding
        self.largest = 0.0  # of the changes so far that were taken for rounding
        self._equal_steps = 0
        self._travelled = 0.0  # the sum of the update ratios

    def beyond(self, step: Step, differences: list[Difference]) -> list[Difference]:
        """Those of the next step that are more than rounding."""
        found, largest = [], self.largest
        for series in _SERIES:
            for one in (one for one in differences if one.series == series):
                if series == "grad_norm" and max(one.a or 0.0, one.b or 0.0) < _NOISE_SHARE * (step.grad_norm or 0.0):
                    self._noise.add(one.parameter)
                if one.change > self._tolerance_for(one):
                    found.append(one)
                elif series in ("grad_norm", "loss") and one.parameter not in self._noise:
                    largest = max(largest, one.change)
            if series == "loss":  # what follows in the step comes from these
                self.largest = largest
        self._equal_steps += not self.largest
        self._travelled += step.update_ratio if step.update_ratio and math.isfinite(step.update_ratio) else 1.0
        return found

    def tolerance(self, series: str) -> float:
        if self._rtol is not None:
            return self._rtol
        least = _LEAST[series]
        if not self.largest and self._equal_steps >= _EQUAL_STEPS:
            least = min(least, _AFTER_EQUAL_STEPS)
        growth = {"lr": 0.0, "weight_norm": _GROWTH * min(self._travelled, 1.0)}.get(series, _GROWTH)
        return max(least, growth * self.largest)

    def _tolerance_for(self, one: Difference) -> float:
        tolerance = self.tolerance(one.series)
        if self._rtol is not None or not self.largest or not math.isfinite(one.change):
            return tolerance
        if one.parameter in self._noise and one.series != "grad_norm":
            return math.inf
        return max(tolerance, _VECTORS) if one.parameter in self._vectors and one.series != "grad_norm" else tolerance


def compare_histories(a: History, b: History, rtol: float | None, live: str) -> HistoryDiff:
    """`live` is the command that runs both programs."""
    of_b = {step.number: step for step in b.steps}
    pairs = [(step, of_b[step.number]) for step in a.steps if step.number in of_b]
    names, rounding = _names_in_a(a, b), _Rounding(a, rtol)
    first, last_alike, compared, is_exact = None, 0, 0, True
    differences: list[Difference] = []
    left_out = [
        NotCompared("the direction of gradients and updates", f"a history holds only norms. `{live}` compares it")
    ]
    for ours, theirs in pairs:
        if rtol is None and rounding.tolerance("grad_norm") > _APART:
            reason = f"by then the runs had drifted {rounding.largest:.1%} apart, gradually, as rounding makes them do"
            left_out.insert(0, NotCompared(f"the steps after {last_alike:,}", reason))
            break
        every, compared = list(_differences(a, ours, b, theirs, names)), compared + 1
        differences = sorted(rounding.beyond(ours, every), key=_rank)
        is_exact &= not any(found.change for found in every)
        if differences:
            first = Parting(ours.number, ours.call, differences[0].series, differences[0].parameter)
            break
        last_alike = ours.number
    remarks = []
    if any(len(history.steps) < history.summary.steps for history in (a, b)):
        remarks.append("Old steps were thinned out, so only those that both histories keep were compared.")
    only_in, lengths = _lone_parameters(a, names), (a.summary.steps, b.summary.steps)
    differs = bool(differences or only_in or lengths[0] != lengths[1])
    return HistoryDiff(
        Trace(),
        remarks,
        verdict="different" if differs else "identical" if is_exact else "rounding",
        differs=differs,
        rtol=rounding.tolerance("grad_norm"),
        has_rtol=rtol is not None,
        compared=len(pairs) if differences else compared,
        lengths=lengths,
        only_in=only_in,
        first=first,
        differences=differences,
        not_compared=left_out,
        last_alike=last_alike,
        last_losses=(pairs[-1][0].number, pairs[-1][0].loss, pairs[-1][1].loss) if pairs else None,
    )


def _names_in_a(a: History, b: History) -> dict[str, str]:
    """For each parameter of B. A history has no shapes, so only as many parameters in the same order can pair."""
    forms = [
        {one.name: (one.is_matrix, one.is_sampled) for track in history.tracks for one in track.parameters}
        for history in (a, b)
    ]
    if list(forms[0].values()) == list(forms[1].values()) and forms[0].keys() != forms[1].keys():
        return dict(zip(forms[1], forms[0], strict=True))
    return {name: name for name in forms[1]} | renamed(*forms)


def _rank(difference: Difference) -> tuple[int, float]:
    """Changes that differ only by rounding keep the order of the model."""
    return _SERIES.index(difference.series), -float(f"{difference.change:.6g}")


def _lone_parameters(a: History, names: dict[str, str]) -> dict[str, str]:
    names_a, names_b = set(a.parameters), set(names.values())
    only_in_a = {name: "a" for name in a.parameters if name not in names_b}
    return only_in_a | {name: "b" for name, in_a in names.items() if in_a not in names_a}


def _differences(a: History, ours: Step, b: History, theirs: Step, names: dict[str, str]) -> Iterator[Difference]:
    for series in ("loss", "clip"):
        first, second = getattr(ours, series), getattr(theirs, series)
        yield Difference(ours.number, series, None, first, second, _change(first, second))
    for first, second in zip(ours.rates, theirs.rates, strict=False):
        yield Difference(ours.number, "lr", None, first, second, _change(first, second))
    places = {names[parameter.name]: at for at, parameter in enumerate(b.tracks[theirs.track].parameters)}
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
