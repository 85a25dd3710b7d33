"""What the weights' own norms say of an event: some were overwritten, or have grown far more than the rest."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradtrace_cli.findings.alerts.detector import MOST_FIRST, Recent, change_norms, figure, growth, listed, multiple
from gradtrace_cli.findings.alerts.movers import Move, Movers, steps_around
from gradtrace_cli.findings.alerts.scales import FAR, HARM, NEW, NOISE
from gradtrace_cli.model.history import MISSING, Step

FIND_THE_WRITE = (
    "Look for code that writes to those parameters: an in-place operation under torch.no_grad(), a write to .data, or "
    "load_state_dict."
)


class _Stretch(NamedTuple):
    """The steps from one at which the weights were measured to the next."""

    steps: Sequence[Step]  # with both of those
    old: Sequence[float]
    new: Sequence[float]
    allowed: list[float]  # by parameter, the most by which those steps can have changed its norm


def rewritten_weights(recent: Recent, onset: Step) -> Movers:
    """Those whose norm has changed by far more than the optimizer's steps can explain, or than it did before."""
    stretches = list(_stretches(steps_around(recent, onset), onset))
    moves = [move for at in range(len(recent.parameters)) if (move := _rewriting(stretches, at))]
    if not moves:
        return Movers()
    moves.sort(key=lambda move: (move.step.number, -move.factor))
    names = recent.names(move.parameter for move in moves if move.step is moves[0].step)
    others = f" The same happened to {listed(names[1:], 1)}." if names[1:] else ""
    text = f"Something other than the optimizer changed {names[0]}, whose {moves[0].words}.{others}"
    return Movers(names[:MOST_FIRST], moves[0], f"{text} The optimizer's updates were too small to explain this.")


def _stretches(steps: Sequence[Step], onset: Step) -> Iterator[_Stretch]:
    start = None
    for end, step in enumerate(steps):
        if not (step.weight_norms and step.update_ratios) or MISSING in step.weight_norms:
            continue
        if start is not None:
            own = steps[start : end + 1]
            yield _Stretch(own, own[0].weight_norms or (), step.weight_norms, _allowed(own))
            if own[0].number >= onset.number:
                return
        start = end


def _allowed(steps: Sequence[Step]) -> list[float]:
    """An update that was not measured is taken to be like those at either end, but for a larger gradient."""
    first, *between, last = steps
    if not between:
        return change_norms(first)
    ends = max(first.grad_norm or 0, last.grad_norm or 0)
    count = 1 + sum(max(growth(ends, step.grad_norm), 1) for step in between)
    return [count * max(pair) for pair in zip(change_norms(first), change_norms(last), strict=True)]


def _rewriting(stretches: Sequence[_Stretch], at: int) -> Move | None:
    """A sample of an embedding's elements can miss the rows that move, so it must be new, and add up to much."""
    habit = 0.0
    for stretch in stretches:
        old, latest, allowed = stretch.old[at], stretches[-1].new[at], stretch.allowed[at]
        change = abs(stretch.new[at] - old)
        is_unexplained = change - allowed > max(allowed, NEW * habit, NOISE * old)
        is_large = max(old, latest) > (1 + HARM) * min(old, latest)
        if is_unexplained and is_large and stretch is not stretches[0]:
            first, *_, last = stretch.steps
            return Move(last, first.number + 1, growth(allowed, change), at, "weight", _words(stretch, at, latest))
        habit = max(habit, change - allowed)
    return None


def _words(stretch: _Stretch, at: int, latest: float) -> str:
    (first, *between, last), old, new = stretch.steps, stretch.old[at], stretch.new[at]
    when = f"between steps {first.number:,} and {last.number:,}" if between else f"just before step {last.number:,}"
    has_gone_on = NEW * abs(new - old) < abs(latest - old)
    course = f"{figure(latest)}, beginning" if has_gone_on else figure(new)
    return f"norm went from {figure(old)} to {course} {when}"


def grown_weights(recent: Recent, until: Step) -> tuple[list[str], str]:
    """The weights that have grown far more than the rest, and sentences about them and about the activations."""
    factors = _outstanding_growth(recent, until)
    names, sentences = recent.names(factors)[:MOST_FIRST], []
    if names and recent.first is not None:
        size = f"{multiple(max(factors.values()))} what it was at step {recent.first.number:,}"
        sentences.append(f"By step {until.number:,}, the norm of {names[0]} had grown to {size}.")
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
    least = 2 * max(1, statistics.median(factors.values()))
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
    least = max(FAR, max(grew.values()) / 2)
    path = next((path for path, factor in grew.items() if factor >= least), None)
    if path is None:
        return ""
    return (
        f"The output of module {path} had grown to {multiple(grew[path])} its first size by step {samples[-1].step:,}."
    )
