"""Finds where in the model an event began."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Recent, change_norms, listed, multiple
from gradtrace_cli.findings.alerts.scales import BLOCK, LASTING, NEW, NOISE, WINDOW
from gradtrace_cli.model.history import Step

Values = Sequence[tuple[Step, float]]


class Move(NamedTuple):
    """One parameter leaving its usual range."""

    step: Step
    earliest: int  # the step's number, or an earlier one if those before it were not measured
    factor: float  # over its usual size
    parameter: int
    series: Literal["gradient", "update", "weight"]
    words: str  # they follow "whose"


class Movers(NamedTuple):
    """The parameters that moved first, the move of the first of them, and a sentence that says so."""

    names: Sequence[str] = ()
    lead: Move | None = None
    text: str = ""


def first_movers(recent: Recent, onset: Step, among: Sequence[int] = ()) -> Movers:
    """Those whose gradient or update left its usual range first, and stayed outside it until the event."""
    steps = steps_around(recent, onset)
    whole = onset.grad_norm or 0
    # A gradient far below the whole, such as that of a key's bias, is rounding noise.
    judged = among or [at for at, norm in enumerate(onset.grad_norms) if not norm < NOISE * whole]
    changes = [(step, norms) for step in steps if (norms := change_norms(step))]
    moves: list[Move] = []
    for at in judged:
        moves += _departure([(step, step.grad_norms[at]) for step in steps], onset, at, "gradient")
        moves += _departure([(step, norms[at]) for step, norms in changes], onset, at, "update")
    return _leaders(recent, moves)


def steps_around(recent: Recent, onset: Step) -> list[Step]:
    steps = [step for step in recent.steps if not step.skipped]
    at = sum(step.number < onset.number for step in steps)
    return steps[max(at - WINDOW * BLOCK - LASTING * BLOCK, 0) : at + 2 * BLOCK]


def _departure(values: Values, onset: Step, parameter: int, series: Literal["gradient", "update"]) -> Iterator[Move]:
    """The usual range is taken shortly before the event, and also long before it, for a rise that took long."""
    values = [(step, value) for step, value in values if 0 < value < math.inf]
    at = sum(step.number < onset.number for step, _ in values)
    if not 1 < at < len(values):
        return
    found = None
    for start in sorted({max(at - BLOCK, at // 2), max(at - WINDOW * BLOCK, at // 2)}, reverse=True):
        usual = [value for _, value in values[max(start - LASTING * BLOCK, 0) : start]]
        level = statistics.median(usual)
        outside = _run_outside(values[start:], at - start, max(max(usual), NEW * level))
        if outside and (found is None or outside[0][0].number < found[0][0][0].number):
            found = outside, level
    if found is not None:
        outside, level = found
        (step, value), (_, at_event) = outside[0], outside[-1]
        earliest = max(earlier.number for earlier, _ in values if earlier.number < step.number) + 1
        words = f"{series} was {multiple(value / level)} its usual size at step {step.number:,}"
        factor = max(value, at_event) / level
        yield Move(step, earliest if series == "update" else step.number, factor, parameter, series, words)


def _run_outside(values: Values, onset: int, limit: float) -> Values:
    """The steps above the limit that lead up to the onset, or begin there. Any that ended sooner were a flicker."""
    end = onset + 1 if values[onset][1] > limit else onset
    start, most, balance = end, 0, 0
    for at in reversed(range(end)):
        balance += 1 if values[at][1] > limit else -1
        if balance < 0:
            break
        if balance > most:
            start, most = at, balance
    return values[start:end]


def _leaders(recent: Recent, moves: list[Move]) -> Movers:
    if not moves:
        return Movers()
    # One that has barely left its range says little, if it did so only just before another went far outside.
    strongest = max(moves, key=lambda move: move.factor)
    moves = [m for m in moves if m.factor * NEW >= strongest.factor or m.step.number < strongest.earliest - NEW]
    first = min(move.step.number for move in moves)
    together = sorted((move for move in moves if move.earliest <= first), key=lambda move: -move.factor)
    leaders = [move for move in together if move.factor * NEW >= together[0].factor]
    leaders.sort(key=lambda move: not recent.parameters[move.parameter].is_matrix)  # a weight says more than its bias
    names = recent.names(dict.fromkeys(move.parameter for move in leaders))
    return movers_of(names, leaders[0])


def movers_of(names: Sequence[str], lead: Move) -> Movers:
    others = f" It showed just as early in {listed(names[1:], 1)}." if names[1:] else ""
    return Movers(names[:MOST_FIRST], lead, f"The first sign was in {names[0]}, whose {lead.words}.{others}")
