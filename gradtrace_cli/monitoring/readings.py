"""One step, from what the gauge was asked to the row that the history keeps."""

from __future__ import annotations

import math
import operator
from array import array
from dataclasses import dataclass, field

from msgspec import Struct

from gradtrace_cli.model.history import MISSING, Step, Track, badness, whole_norm
from gradtrace_cli.numerics.gauge import Numbers
from gradtrace_cli.numerics.updates import Update

Shards = tuple[tuple[int, ...], ...]  # for each parameter, which part of it this rank holds


@dataclass(slots=True)
class Loss:
    """The loss of one backward call."""

    call: int
    roots: list[Numbers]  # one for each that is a scalar
    scale: Numbers | None  # GradScaler's
    batch_size: int | None
    terms: dict[str, Numbers] = field(default_factory=dict)
    is_sum: bool = False  # or else its one term is all of it

    @property
    def value(self) -> float | None:
        if not self.roots:
            return None
        total = sum([root[0] for root in self.roots])
        return total if self.scale is None else _divided(total, self.scale[0])


@dataclass(slots=True)
class Gradient:
    """The norm of each parameter's gradient at one moment, with GradScaler's factor if that is still in them."""

    norms: Numbers
    scale: Numbers | None

    @property
    def unscaled(self) -> Numbers:
        if self.scale is None:
            return self.norms
        return [norm if norm == MISSING else _divided(norm, self.scale[0]) for norm in self.norms]


@dataclass(slots=True)
class Reading:
    """All that was measured of one step. Its numbers are there once the gauge has fetched them."""

    track: Track
    losses: list[Loss]
    gradient: Gradient  # before clipping
    used: Gradient | None = None  # by the step
    update: Update | None = None
    rates: list[float | Numbers] = field(default_factory=list)
    shards: Shards = ()
    is_first: bool = False
    is_by_hand: bool = False  # then it is a step only if the weights changed
    tracked: dict[str, Numbers] = field(default_factory=dict)
    frozen: list[int] = field(default_factory=list)


class StepNumbers(Struct, array_like=True, gc=False):
    """One rank's numbers for one step. Each list but `rates` has a norm for each parameter, or is empty."""

    track: int
    call: int | None
    loss: float | None
    rates: Numbers
    grads: Numbers
    used: Numbers
    weights: Numbers
    changes: Numbers
    is_scaled: bool
    is_first: bool
    batch_size: int | None
    call_loss: float | None
    terms: dict[str, float] = {}
    tracked: dict[str, float] = {}
    frozen: list[int] = []


def numbers_from(reading: Reading, track: int) -> StepNumbers:
    losses, update = reading.losses, reading.update
    values = [value for loss in losses if (value := loss.value) is not None]
    worst = losses[0] if len(losses) == 1 else _worst_of(losses)
    return StepNumbers(
        track=track,
        call=worst.call if worst else None,
        loss=sum(values) if values else None,
        rates=[rate[0] if isinstance(rate, list) else rate for rate in reading.rates],
        grads=reading.gradient.unscaled,
        used=reading.used.unscaled if reading.used else [],
        weights=update.weight_norms if update else [],
        changes=list(map(operator.mul, update.changes, update.factors)) if update else [],
        is_scaled=reading.gradient.scale is not None,
        is_first=reading.is_first,
        batch_size=worst.batch_size if worst else None,
        call_loss=worst.value if worst else None,
        terms=_terms_of(losses),
        tracked={name: value[0] for name, value in reading.tracked.items()},
        frozen=reading.frozen,
    )


def _terms_of(losses: list[Loss]) -> dict[str, float]:
    if len(losses) == 1 and not losses[0].is_sum:
        return {}
    terms = means_by_name([{name: value[0] for name, value in loss.terms.items()} for loss in losses])
    return terms if len(terms) > 1 or any(loss.is_sum for loss in losses) else {}


def means_by_name(parts: list[dict[str, float]]) -> dict[str, float]:
    """Over the calls of a step, or over the ranks: each name's mean over those that have it."""
    if len(parts) == 1:
        return parts[0]
    values: dict[str, list[float]] = {}
    for part in parts:
        for name, value in part.items():
            values.setdefault(name, []).append(value)
    return {name: sum(found) / len(found) for name, found in values.items()}


def _worst_of(losses: list[Loss]) -> Loss | None:
    """Of the backward calls in one step, the one that an alert should lead to."""
    return max(losses, key=lambda loss: badness(loss.value), default=None)


def step_from(numbers: StepNumbers, number: int) -> Step:
    grad_norm, weights, changes = whole_norm(numbers.grads), numbers.weights, numbers.changes
    ratios = array("d", map(_ratio, changes, weights)) if changes else None
    whole_ratio = _ratio(whole_norm(changes) or 0.0, whole_norm(weights) or 0.0) if changes else MISSING
    return Step(
        number=number,
        track=numbers.track,
        call=numbers.call,
        loss=numbers.loss,
        rates=numbers.rates,
        grad_norm=grad_norm,
        clip=_clip_factor(numbers, grad_norm),
        update_ratio=None if whole_ratio == MISSING else whole_ratio,
        grad_norms=array("d", numbers.grads),
        weight_norms=array("d", weights) if weights else None,
        update_ratios=ratios,
        skipped=numbers.is_scaled and grad_norm is not None and not math.isfinite(grad_norm),
        is_first=numbers.is_first,
        batch_size=numbers.batch_size,
        call_loss=numbers.call_loss,
        terms=numbers.terms,
        tracked=numbers.tracked,
        frozen=numbers.frozen,
    )


def _clip_factor(numbers: StepNumbers, before: float | None) -> float | None:
    if not numbers.used or before is None or not math.isfinite(before):
        return None
    if before == 0 or numbers.used == numbers.grads:
        return 1.0
    return (whole_norm(numbers.used) or 0.0) / before


def _ratio(change: float, weight: float) -> float:
    return MISSING if weight == 0 or weight == MISSING or change == MISSING else change / weight


def _divided(value: float, scale: float) -> float:
    """GradScaler halves its scale for as long as the gradient is NaN, down to 0."""
    return value / scale if scale else math.nan
