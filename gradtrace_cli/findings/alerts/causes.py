"""Says what came before a rise: a write to the weights, a higher learning rate, larger updates, one batch, or none."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradtrace_cli.findings.alerts.detector import Recent, figure, growth, median_of, multiple
from gradtrace_cli.findings.alerts.movers import Move, Movers, first_movers, movers_of
from gradtrace_cli.findings.alerts.rises import Rise
from gradtrace_cli.findings.alerts.scales import BLOCK, FAR, LASTING, NEW, WINDOW
from gradtrace_cli.findings.alerts.weights import FIND_THE_WRITE, grown_weights, rewritten_weights
from gradtrace_cli.model.history import Cause, Step

_BY_SAMPLE = ("split", "--by", "sample", "--step")
_CALM_UPDATES = "the optimizer's updates had not grown beforehand"


@dataclass
class Explanation:
    """What came before an event: its cause, the parameters that moved first, and the words for both."""

    cause: Cause | None
    onset: Step
    movers: Movers
    text: str
    advice: str
    command: Sequence[str]  # that looks at the onset in full
    is_forced: bool = False  # something was done to the model that had never been done before
    is_restart: bool = False  # the learning rate had risen, but no higher than it once was
    is_at_new_peak: bool = False  # the learning rate was rising, beyond any that it had been
    new_term: str = ""  # that had just entered the loss

    @property
    def is_planned(self) -> bool:
        return self.is_restart or bool(self.new_term)


class _RateRise(NamedTuple):
    group: int
    step: Step  # at which it jumped, or the onset
    before: float
    after: float
    highest_before: float
    is_jump: bool

    @property
    def is_return(self) -> bool:
        return self.after <= (1 + 1 / FAR) * self.highest_before


def explain(recent: Recent, rises: Sequence[Rise]) -> Explanation:
    lead = min(rises, key=lambda rise: (rise.sort != "loss", bool(rise.subject), rise.onset.number))
    # A jump is dated only from other jumps: a slow rise before it may be the run's own.
    leading_up = [rise for rise in rises if rise.last_high.number >= lead.onset.number - 1]
    first = min(
        (lead, *(rise for rise in leading_up if rise.is_sudden or not lead.is_sudden)),
        key=lambda rise: rise.onset.number,
    )
    onset = first.onset
    before = [step for step in recent.steps if step.number < onset.number]
    after = [step for step in recent.steps if step.number > onset.number]
    rate = _rate_rise(recent, [*before[-WINDOW * BLOCK :], onset, *after[: 0 if first.is_sudden else BLOCK]])
    if rate is not None and rate.is_jump:
        return _after_a_jump_of_the_rate(recent, rate)
    if (rewritten := rewritten_weights(recent, onset)).lead is not None:
        began = rewritten.lead.step if rewritten.lead.step.number < onset.number - BLOCK else onset
        return Explanation("weights", began, rewritten, "", FIND_THE_WRITE, ("leaves", "--step"), is_forced=True)
    movers = _movers(recent, first, lead)
    known = {name for step in before for name in step.terms}
    if before and (new := [name for name in onset.terms if name not in known]):
        text = f"The term {new[-1]} was added to the loss at this step."
        advice = "Multiply the new term by a smaller factor, or ramp that factor up slowly."
        return Explanation("change", onset, movers, text, advice, ("split", "--by", "term", "--step"), new_term=new[-1])
    is_lone = lead.is_sudden and _stands_alone(lead, [step for step in recent.steps if step.number > lead.onset.number])
    has_update_led = lead.sort == "update" or (first.sort == "update" and first is not lead)
    is_burst = not is_lone and (has_update_led or (movers.lead is not None and movers.lead.series == "update"))
    # While the rate rises the updates do too, so that alone blames nothing: a bad batch can come during the warm-up.
    if is_burst or (rate is not None and not lead.is_sudden):
        return _after_larger_updates(onset, movers, rate)
    if is_lone:
        factor = growth(median_of(step.grad_norm for step in before[-BLOCK:]), onset.grad_norm)
        is_telling = factor >= 2 and lead.sort == "loss"
        gradient = f"its gradient norm was {multiple(factor)} the recent median, and " if is_telling else ""
        text = f"It began with a single batch: {gradient}{_CALM_UPDATES}."
        return Explanation("batch", onset, movers, text, "Check the inputs and labels of that batch.", _BY_SAMPLE)
    if lead.is_sudden:
        text = f"The rise was sudden and lasted for more than one batch, and {_CALM_UPDATES}."
        advice = "Look for something in the data, the loss or the model that changes at this step."
        return Explanation("change", onset, movers, text, advice, _BY_SAMPLE)
    text = f"The rise was gradual, and {_CALM_UPDATES}. {grown_weights(recent, onset)[1]}".strip()
    advice = "Limit the growth with a normalisation layer, weight decay or a lower learning rate."
    return Explanation(None, onset, movers, text, advice, ("grads", "--step"))


def _movers(recent: Recent, first: Rise, lead: Rise) -> Movers:
    """A parameter whose own rise began the event moved first, though it took long to leave its range."""
    movers = first_movers(recent, first.onset if first.is_sudden else lead.peak[1])
    if movers.lead is None and first is not lead:
        movers = first_movers(recent, lead.onset)
    is_earlier = movers.lead is None or first.onset.number < movers.lead.earliest - NEW
    if first.sort == "loss" or not first.subject or not is_earlier:
        return movers
    at = [parameter.name for parameter in recent.parameters].index(first.subject)
    words = f"{'norm' if first.sort == 'weight' else first.sort} began to rise at step {first.onset.number:,}"
    move = Move(first.onset, first.onset.number, growth(first.base, first.peak[0]), at, first.sort, words)
    return movers_of([first.subject], move)


def _after_a_jump_of_the_rate(recent: Recent, rate: _RateRise) -> Explanation:
    members = [at for at, parameter in enumerate(recent.parameters) if parameter.group == rate.group]
    is_whole = len(members) == len(recent.parameters)
    whose = "" if is_whole else f" of param_groups[{rate.group}]"
    change = f"from {figure(rate.before)} to {figure(rate.after)} at step {rate.step.number:,}"
    text = f"The learning rate{whose} jumped {change}."
    movers = first_movers(recent, rate.step, members)
    is_restart = rate.is_return
    advice, command = "Check the scheduler, and any other code that sets the learning rate.", ("leaves", "--step")
    return Explanation("updates", rate.step, movers, text, advice, command, not is_restart, is_restart)


def _after_larger_updates(onset: Step, movers: Movers, rate: _RateRise | None) -> Explanation:
    if rate is None:
        text = "The optimizer's updates grew first, although the learning rate had not risen."
        advice = "Lower the learning rate or clip the gradient. With Adam, try a lower beta2 or a larger eps."
    else:
        change = f"from {figure(rate.before)} to {figure(rate.after)} by step {rate.step.number:,}"
        text = f"The learning rate had risen {change}, and was still rising."
        advice = "Lower the peak learning rate, or end the warm-up earlier."
    is_restart = rate is not None and rate.is_return
    return Explanation(
        "updates",
        onset,
        movers,
        text,
        advice,
        ("leaves", "--step"),
        is_restart=is_restart,
        is_at_new_peak=rate is not None and not is_restart,
    )


def _rate_rise(recent: Recent, steps: Sequence[Step]) -> _RateRise | None:
    """A group's rate that jumped shortly before the last of the steps, or was still going up there."""
    steps = [step for step in steps if len(step.rates) == len(steps[-1].rates)]
    found = []
    for group, rates in enumerate(zip(*(step.rates for step in steps), strict=True)):
        pairs = list(enumerate(itertools.pairwise(rates), start=1))[-LASTING * BLOCK :]
        at = next(
            (at for at, (old, new) in reversed(pairs) if new >= NEW * old > 0 and steps[at - 1] is not recent.first),
            None,
        )
        if at is not None:
            found.append(
                _RateRise(group, steps[at], rates[at - 1], rates[at], recent.highest_rate(group, steps[at]), True)
            )
        elif rates[-1] > rates[-BLOCK:][0] and rates[-1] > (1 + 1 / FAR) * min(rates):
            lowest = steps[max(at for at, rate in enumerate(rates) if rate == min(rates))]
            found.append(_RateRise(group, steps[-1], min(rates), rates[-1], recent.highest_rate(group, lowest), False))
    return max(found, key=lambda rise: (rise.is_jump, growth(rise.before, rise.after)), default=None)


def _stands_alone(rise: Rise, after: Sequence[Step]) -> bool:
    """The next batch was far better. Where this one's own update did damage, the next one's gradient is far smaller."""
    if not after:
        return True
    if rise.sort == "update":
        return False
    if growth(after[0].grad_norm, rise.onset.grad_norm) >= NEW and rise.peak[1].number <= after[0].number:
        return True
    if rise.sort != "loss":
        return False
    own, following = (step.terms.get(rise.subject) if rise.subject else step.loss for step in (rise.onset, after[0]))
    return own is not None and following is not None and NEW * (following - rise.base) < own - rise.base
