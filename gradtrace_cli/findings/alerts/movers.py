"""Finds where in the model an event began."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Recent, growth, listed, times
from gradtrace_cli.model.history import MISSING, Step

_LEAD = 16  # steps by which a parameter may move before the event
_USUAL_STEPS = 48
_STRETCH, _SLOW_FACTOR = 8, 3  # a slow move is one whose median over each such stretch stays that far above the usual
_NOISE_SHARE = 1e-4  # of the whole gradient. A gradient below it, such as that of a key's bias, is rounding noise.
_SERIES = {"grad_norms": "gradient", "update_ratios": "update"}


class _Move(NamedTuple):
    step: int
    factor: float  # over its usual size
    parameter: int
    series: str


def first_movers(recent: Recent, onset: Step, is_gradual: bool = False) -> tuple[list[str], str]:
    """The parameters whose gradient or update first left its usual range, and a sentence that says so."""
    steps = [step for step in recent.steps if not step.skipped]
    at = sum(step.number < onset.number for step in steps)
    start = max(at - _LEAD, (at + 1) // 2)
    usual, later = steps[max(start - _USUAL_STEPS, 0) : start], steps[start:]
    whole = onset.grad_norm or 0
    judged = [p for p, norm in enumerate(onset.grad_norms) if not norm < _NOISE_SHARE * whole]
    moves = [move for p in judged for series in _SERIES if (move := _move(usual, later, onset, p, series))]
    if is_gradual:
        moves += [move for p in judged if (move := _slow_move(steps[:at], p))]
    if not moves:
        return [], ""
    moves.sort(key=lambda move: (move.step, -move.factor))
    # Of those that moved together, only the ones that moved about as far. A weight says more than its bias.
    leaders = [move for move in moves if move.step == moves[0].step and move.factor >= moves[0].factor / 3]
    leaders.sort(key=lambda move: not recent.parameters[move.parameter].is_matrix)
    lead, names = leaders[0], recent.names(dict.fromkeys(move.parameter for move in leaders))
    how = f"{_SERIES[lead.series]} {times(lead.factor)} the usual at step {lead.step:,}"
    others = f", with {listed(names[1:], 1)}" if names[1:] else ""
    return names[:MOST_FIRST], f"First to move: {names[0]} ({how}){others}."


def _move(usual: Sequence[Step], later: Sequence[Step], onset: Step, parameter: int, series: str) -> _Move | None:
    values = [value for _, value in _values(usual, parameter, series)]
    if not values or not (level := statistics.median(values)) > 0:
        return None
    band = max(1.5 * max(values), 2 * level)
    # A run of steps outside the band that ended before the event was a flicker.
    for is_outside, group in itertools.groupby(_values(later, parameter, series), key=lambda pair: pair[1] > band):
        run = list(group)
        if is_outside and run[-1][0] >= onset.number - 1:
            return _Move(run[0][0], run[0][1] / level, parameter, series)
    return None


def _slow_move(before: Sequence[Step], parameter: int) -> _Move | None:
    """A gradient that has crept up for long never leaves the range of the steps just before it."""
    pairs = _values(before, parameter, "grad_norms")
    if not pairs or not (usual := statistics.median(value for _, value in pairs)) > 0:
        return None
    found = None
    for end in range(len(pairs), _STRETCH - 1, -_STRETCH):
        level = statistics.median(value for _, value in pairs[end - _STRETCH : end])
        if level < _SLOW_FACTOR * usual:
            break
        found = _Move(pairs[end - _STRETCH // 2][0], level / usual, parameter, "grad_norms")
    return found


def _values(steps: Sequence[Step], parameter: int, series: str) -> list[tuple[int, float]]:
    arrays = ((step.number, getattr(step, series)) for step in steps)
    return [(number, found[parameter]) for number, found in arrays if found and found[parameter] != MISSING]


def grown_weights(recent: Recent, until: Step) -> tuple[list[str], str]:
    """The weights that have grown far more than the rest, and sentences about them and about the activations."""
    factors = _outstanding_growth(recent, until)
    names, sentences = recent.names(factors)[:MOST_FIRST], []
    if names and recent.first is not None:
        sentences.append(f"{names[0]} had grown {times(max(factors.values()))} since step {recent.first.number:,}.")
    if of_outputs := _describe_grown_output(recent, until):
        sentences.append(of_outputs)
    return names, " ".join(sentences)


def _outstanding_growth(recent: Recent, until: Step) -> dict[int, float]:
    """By parameter, the largest first: the factor of each matrix that has grown twice as much as most have."""
    before = recent.first.weight_norms if recent.first else None
    after = _weight_norms_at(recent, until)
    matrices = [at for at, parameter in enumerate(recent.parameters) if parameter.is_matrix]
    if not (before and after and matrices):
        return {}
    factors = {at: growth(before[at], after[at]) for at in matrices}
    least = max(2.0, 2 * statistics.median(factors.values()))
    grown = sorted((at for at in factors if factors[at] >= least), key=lambda at: -factors[at])
    return {at: factors[at] for at in grown}


def _weight_norms_at(recent: Recent, until: Step) -> Sequence[float] | None:
    """They are not measured at every step, so they may be those of an earlier one."""
    earlier = (step for step in reversed(recent.steps) if step.number <= until.number)
    return until.weight_norms or next((step.weight_norms for step in earlier if step.weight_norms), None)


def _describe_grown_output(recent: Recent, until: Step) -> str:
    samples = [sample for sample in recent.history.activity if sample.step <= until.number]
    if not samples:
        return ""
    grew = {path: growth(samples[0].rms.get(path), rms) for path, rms in samples[-1].rms.items()}
    # Growth is passed on to what comes later, so name the first module to show much of it.
    least = max(10.0, max(grew.values()) / 2)
    path = next((path for path, factor in grew.items() if factor >= least), None)
    return "" if path is None else f"The output of {path} grew {times(grew[path])} by step {samples[-1].step:,}."
