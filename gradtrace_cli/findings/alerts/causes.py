"""Says what came before a rise of the loss: larger updates, one batch, or neither."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradtrace_cli.findings.alerts.detector import Recent, figure, growth, median_of, times
from gradtrace_cli.findings.alerts.movers import first_movers, grown_weights
from gradtrace_cli.model.history import Cause, Step

_BLOCK = 16
_RUN_UP = 8  # steps. A spike tends to come 1 to 8 steps after Adam's second moment falls behind (arXiv 2304.13013).


@dataclass
class Explanation:
    """What came before a rise of the loss: its cause, the parameters that moved first, and the words for both."""

    cause: Cause | None
    first: list[str]
    text: str
    fix: str


def has_training_surged(steps: Sequence[Step], onset: Step) -> bool:
    """Whether the updates had grown by the time that the loss began to rise, or the gradient has grown much since."""
    before = [step for step in steps if step.number < onset.number]
    return _rise(before, "update_ratio")[0] >= 2.5 or _burst(before) is not None or _rise(steps, "grad_norm")[0] >= 10


def explain(recent: Recent, onset: Step, calm_loss: float, is_sudden: bool) -> Explanation:
    before = [step for step in recent.steps if step.number < onset.number]
    after = [step for step in recent.steps if step.number > onset.number]
    first, movers = first_movers(recent, onset, is_gradual=not is_sudden)
    burst, ramp = _burst(before), _rise(before, "update_ratio")
    is_lone = is_sudden and _stands_alone(before, onset, after, calm_loss)
    schedule = _schedule(before, ramp[1])
    if burst is not None or (not is_lone and (schedule or (ramp[0] >= 2.5 and not is_sudden))):
        text = _updates_text(burst or ramp, schedule)
        if schedule:
            advice = "Lower the peak learning rate, or end its rise earlier."
        else:
            advice = "Lower the learning rate or clip the gradient. With Adam, try a lower beta2 or a larger eps."
        return Explanation("updates", first, f"{text} {movers}".strip(), recent.fix(advice, onset, "leaves", "--step"))
    by_sample = ("split", "--by", "sample", "--step")
    if is_lone:
        factor = growth(median_of(step.grad_norm for step in before[-_BLOCK:]), onset.grad_norm)
        gradient = f", and its gradient was {times(factor)} the usual" if factor >= 1.5 else ""
        text = f"One batch stood out: the updates before it were as usual{gradient}. {movers}".strip()
        return Explanation("batch", first, text, recent.fix("Check that batch's inputs and labels.", onset, *by_sample))
    if is_sudden:
        text = f"The updates before it were as usual, and it outlasted one batch. {movers}".strip()
        advice = "Look for what changes at this step: the data, the loss or the model."
        return Explanation("change", first, text, recent.fix(advice, onset, *by_sample))
    grown, how_grown = grown_weights(recent, onset)
    text = " ".join(filter(None, ["The updates did not grow first, and no one batch stood out.", how_grown, movers]))
    advice = "Bound what grows, with a normalisation, weight decay or a lower learning rate."
    return Explanation(None, grown or first, text, recent.fix(advice, onset, "grads", "--step"))


def _rise(steps: Sequence[Step], series: str) -> tuple[float, Step | None]:
    """How far a series has come from its lowest level, and the last step at which it was still near that."""
    blocks = [steps[max(end - _BLOCK, 0) : end] for end in range(len(steps), 0, -_BLOCK)]
    levels = [(median_of(getattr(step, series) for step in block), block[-1]) for block in blocks]
    known = [(level, step) for level, step in levels if level]
    if not known:
        return 1.0, None
    lowest = min(level for level, _ in known)
    return known[0][0] / lowest, next(step for level, step in known if level <= 1.25 * lowest)


def _burst(before: Sequence[Step]) -> tuple[float, Step | None] | None:
    """Updates of the last few steps that are unlike any of those before them."""
    usual = [step.update_ratio for step in before[-4 * _BLOCK : -_RUN_UP] if step.update_ratio]
    if not usual:
        return None
    level = median_of(usual)
    band = max(1.5 * max(usual), 2 * (level or 0))
    large = [step for step in before[-_RUN_UP:] if (step.update_ratio or 0) > band]
    return (growth(level, max(step.update_ratio or 0 for step in large)), large[0]) if large else None


def _stands_alone(before: Sequence[Step], onset: Step, after: Sequence[Step], calm_loss: float) -> bool:
    """The next batch was far better, or this one's own update was large enough to do lasting damage."""
    height = (onset.loss or 0) - calm_loss
    if not after or (after[0].loss is not None and after[0].loss - calm_loss < height / 3):
        return True
    is_outlier = growth(after[0].grad_norm, onset.grad_norm) >= 3
    return is_outlier and growth(median_of(step.update_ratio for step in before[-_BLOCK:]), onset.update_ratio) >= 3


def _schedule(before: Sequence[Step], since: Step | None) -> tuple[float, float] | None:
    """Where a learning rate came from and went to, if it was still going up just before."""
    steps = [step for step in before if step.rates and len(step.rates) == len(before[-1].rates)]
    calm = sum(step.number < since.number for step in steps[:-_BLOCK]) if since else 0
    for rates in zip(*(step.rates for step in steps), strict=True):
        if rates[-1] > 1.02 * min(rates[-2 * _BLOCK :]) and rates[-1] >= 1.5 * min(rates):
            return min(rates[max(calm - 1, 0) :]), rates[-1]
    return None


def _updates_text(rise: tuple[float, Step | None], schedule: tuple[float, float] | None) -> str:
    factor, since = rise
    rates = schedule and f"The learning rate had risen from {figure(schedule[0])} to {figure(schedule[1])}."
    if factor < 1.5 or since is None:
        return rates or ""
    grew = f"The updates grew before the loss did, {times(factor)} from step {since.number:,} on."
    return f"{grew} {rates or 'The learning rate had not risen.'}"
