"""Decides which rises are alerts: those that stand far outside all that the run has done, or do lasting harm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradtrace_cli.findings.alerts.causes import Explanation
from gradtrace_cli.findings.alerts.rises import Past, Rise
from gradtrace_cli.findings.alerts.scales import FAR, HARM, LASTING, NEW, RECURS, WINDOW
from gradtrace_cli.model.history import Step


class Upset:
    """Rises of one optimizer's series that came together, and so are one event."""

    def __init__(self, rise: Rise, loss_before: tuple[float, Past] | None) -> None:
        self.rises = [rise]
        self.explanation: Explanation | None = None
        self.has_gained = False  # the loss was soon lower than ever
        self._loss_before = loss_before
        self._blocks, self._is_last = 0, False

    @property
    def is_settled(self) -> bool:
        """There has been time to see what it does to the loss."""
        return self._is_last or self._blocks > LASTING

    @property
    def range_of_loss(self) -> float:
        return 0 if self._loss_before is None else _span(self._loss_before[1])

    def takes(self, rise: Rise) -> bool:
        """Each series is in it once. Growing updates can take long to show in the loss."""
        if any((own.sort, own.subject) == (rise.sort, rise.subject) for own in self.rises):
            return False
        if rise.is_at_start != self.rises[0].is_at_start:
            return False
        is_driven = self.explanation is not None and self.explanation.cause == "updates"
        is_going_on = any(own.last_high.number >= rise.onset.number - 1 for own in self.rises)
        return is_going_on and self._blocks < (WINDOW if is_driven else NEW)

    def add(self, rise: Rise) -> None:
        self.rises.append(rise)
        if rise.sort == "loss" and not rise.subject:
            self.explanation = None

    def follow(self, loss: float | None, is_last: bool) -> None:
        self._blocks, self._is_last = self._blocks + 1, is_last
        if loss is not None and self._loss_before is not None and self._blocks <= WINDOW:
            level, past = self._loss_before
            # A loss that has climbed as the run got better, as a critic's does, falls when it collapses.
            had_climbed = level - past.lowest_level > max(_span(past) / 2, abs(level) / FAR)
            self.has_gained = not had_climbed and loss < min(level - past.swing, past.lowest_level)

    def awaits_explanation(self, latest: Step) -> bool:
        """The few steps after a jump tell a bad batch from a lasting change."""
        if self._blocks > WINDOW or not any(map(is_notable, self.rises)):
            return False
        if self.explanation is not None:  # once more, as the weights may not have been measured since
            return self._blocks == NEW and not self.explanation.is_forced
        return self._is_last or latest.number - self.rises[-1].onset.number >= NEW


class Verdict(NamedTuple):
    """Whether an upset is an alert. If it is neither that nor excused, it is too early to say."""

    rise: Rise  # that shows it best
    is_alert: bool = False
    excuse: str = ""  # it completes "This is not an alert, because ..."


def judge(upsets: Sequence[Upset], has_rival: bool) -> list[tuple[Upset, Verdict]]:
    """Those that are worth a word. Later ones can show an earlier one to have been the first of a habit."""
    explained = [upset for upset in upsets if upset.explanation is not None]
    return [(upset, _in_hindsight(upset, _verdict(upset, has_rival), upsets)) for upset in explained]


def is_notable(rise: Rise) -> bool:
    """Much of a loss's own size, or of its range. A flicker near 0 is neither."""
    if rise.sort != "loss":
        return True
    return rise.height > _span(rise.past) / FAR**2 and rise.height > min(abs(rise.base), _span(rise.past)) / FAR


def _verdict(upset: Upset, has_rival: bool) -> Verdict:
    assert upset.explanation is not None
    # The whole loss says more than a term of it, and either says more than the gradient.
    rises = sorted(filter(is_notable, upset.rises), key=lambda rise: (rise.sort != "loss", bool(rise.subject)))
    for rise in rises:
        if _is_alarming(rise, upset, upset.explanation, has_rival):
            whole = next((one for one in rises if one.sort == "loss" and _gives_back(one, one.height)), rise)
            return Verdict(rise if rise.sort == "loss" else whole, is_alert=True)
    return Verdict(rises[0], excuse=_excuse(rises[0], upset, upset.explanation, has_rival))


def _is_alarming(rise: Rise, upset: Upset, explanation: Explanation, has_rival: bool) -> bool:
    if rise.is_at_start:
        return not (rise.subject or upset.has_gained) and _is_wrong_from_the_start(rise, upset, has_rival)
    if rise.sort == "loss":
        return _is_loss_alarming(rise, upset, explanation, has_rival)
    if rise.sort == "weight":
        return explanation.cause == "weights"
    if rise.sort == "gradient" and rise.is_sudden and _is_far_larger(rise) and not explanation.new_term:
        return True
    # The gradient also grows as a model leaves a plateau, and the updates as a warm-up ends. But then the loss falls.
    if not upset.is_settled or (upset.has_gained and not has_rival) or explanation.is_planned:
        return False
    return _is_far_larger(rise) or (explanation.is_forced and _is_larger(rise))


def _is_wrong_from_the_start(rise: Rise, upset: Upset, has_rival: bool) -> bool:
    """Much moves in the first steps, and a first loss can be near 0 by chance. So the gradient must agree."""
    if rise.sort == "gradient":
        return rise.high_level > FAR**3 * rise.past.top
    if rise.sort != "loss" or has_rival or not rise.is_sudden:
        return False
    gradients = (one for one in upset.rises if one.sort == "gradient" and not one.subject)
    has_gradient_grown = any(one.first_height > FAR * one.past.top for one in gradients)
    size = max(abs(rise.past.top), abs(rise.past.lowest_level))
    return has_gradient_grown and (rise.first_level > FAR * size or rise.first_height > FAR**2 * size)


def _is_loss_alarming(rise: Rise, upset: Upset, explanation: Explanation, has_rival: bool) -> bool:
    """A rival's gain or another term's is this one's loss, so those may rise much further."""
    is_abrupt = rise.is_sudden or explanation.cause == "updates"
    may_rise = has_rival or bool(rise.subject) or explanation.is_planned or not is_abrupt
    is_outside = _is_outside(rise, FAR if may_rise else NEW)
    if has_rival and rise.subject:  # the terms of such a loss trade places, and one may have begun near 0
        is_outside = is_outside and rise.first_height > upset.range_of_loss
    if is_outside and (is_abrupt or not rise.subject):
        return True
    had_learned = rise.past.start - rise.base > NEW * rise.past.bump
    if explanation.is_forced and had_learned and _gives_back(rise, rise.first_height):
        return True
    if not upset.is_settled or explanation.is_planned or (upset.has_gained and not has_rival):
        return False
    if explanation.is_forced:
        return rise.blocks_high > 1 or _gives_back(rise, rise.first_height)
    if is_outside:
        return True
    if explanation.is_at_new_peak and not rise.subject and rise.outcome != "recovered":
        return rise.blocks_high > 1 and _gives_back(rise, rise.first_height) and rise.past.start > rise.base
    return not has_rival and _does_lasting_harm(rise) and (not rise.subject or rise.first_level > NEW * abs(rise.base))


def _is_outside(rise: Rise, factor: float) -> bool:
    """Worse than the loss has ever been, by that factor, and at once. A loss may climb as its targets grow."""
    past = rise.past
    least = max(factor * (past.top - rise.base), _beyond_the_tail(rise) * past.bump)
    # A loss that has gained little has a small range. Against that, a passing rise must at least double it.
    return rise.first_height > (least if rise.blocks_high > 1 else max(least, abs(rise.base)))


def _beyond_the_tail(rise: Rise) -> float:
    """Where the largest bumps are far above the usual ones, as with rewards or rare classes, a larger one is due."""
    return min(max(NEW, rise.past.bump / rise.usual_bump), FAR) if rise.usual_bump else NEW


def _is_far_larger(rise: Rise) -> bool:
    past = rise.past
    if rise.sort == "update":  # they are at their largest in the first steps, and would hide much
        return rise.first_level > max(FAR * (rise.base + past.swing), NEW * past.top_level)
    if not rise.is_sudden:  # as episodes get longer, or values larger
        return rise.first_level > FAR * past.top
    is_burst = rise.base + rise.first_height > FAR * _beyond_the_tail(rise) * past.top
    return is_burst or rise.first_level > FAR * past.top_level


def _is_larger(rise: Rise) -> bool:
    return rise.first_level > max(NEW * (rise.base + rise.past.swing), rise.past.top_level)


def _does_lasting_harm(rise: Rise) -> bool:
    """Only a loss that has shown itself to measure progress can lose any."""
    past = rise.past
    # A policy gradient's loss dips within its noise, and drifts back to 0 as the policy gets sure of itself.
    noise = past.swing if rise.is_sudden else max(past.swing, past.bump)
    had_learned = past.start - rise.base > max(NEW * noise, _span(past) / 2)
    is_new = rise.first_level - rise.base > NEW * past.swing and not rise.is_mending
    return had_learned and is_new and rise.blocks_high >= LASTING and _gives_back(rise, rise.first_level - rise.base)


def _gives_back(rise: Rise, amount: float) -> bool:
    return amount > HARM * _span(rise.past)


def _span(past: Past) -> float:
    return past.top_level - past.lowest_level


def _excuse(rise: Rise, upset: Upset, explanation: Explanation, has_rival: bool) -> str:
    is_slight = rise.sort != "loss" and rise.peak[0] < NEW * rise.base
    if rise.is_at_start or is_slight or not (upset.is_settled or rise.outcome):
        return ""
    if explanation.is_restart:
        return "the learning rate had just gone back to an earlier value, as in a warm restart"
    if explanation.new_term:
        return f"the term {explanation.new_term} had just been added to the loss"
    if upset.has_gained:
        return "the loss soon fell to a new low"
    if rise.outcome == "recovered":
        return "the run recovered"
    if has_rival:
        return "another optimizer minimises a different loss, which can push this one up"
    return "it is not far outside the range that the run had already covered"


def _in_hindsight(upset: Upset, verdict: Verdict, upsets: Sequence[Upset]) -> Verdict:
    """A refresh of a target, a new rollout or a harder lesson comes again and again."""
    rise = verdict.rise
    if not verdict.is_alert or upset.explanation is None or upset.explanation.cause == "updates":
        return verdict
    alike = [one for other in upsets for one in other.rises if _is_alike(rise, one)]
    times = 1 + max(one.echoes for one in (rise, *alike))
    is_wild = rise.first_height > FAR * (rise.past.top - rise.base)
    if upset.explanation.is_forced:  # the wreck that it leaves can echo too
        times = sum(other.explanation is not None and other.explanation.cause == "weights" for other in upsets)
    if times < RECURS or (is_wild and alike[0] is rise):
        return verdict
    return Verdict(rise, excuse=f"the run has had {times:,} rises like it")


def _is_alike(rise: Rise, other: Rise) -> bool:
    if (rise.sort, rise.subject) != (other.sort, other.subject):
        return False
    return other.first_height / NEW <= rise.first_height <= other.first_height * NEW
