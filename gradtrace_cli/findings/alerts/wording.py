"""The words for a rise, as an alert or as something that was let pass."""

from __future__ import annotations

from collections.abc import Sequence

from gradtrace_cli.findings.alerts.detector import Recent, figure
from gradtrace_cli.findings.alerts.rises import Point, Rise
from gradtrace_cli.findings.alerts.verdicts import Upset, is_notable
from gradtrace_cli.model.history import Alert, AlertKind, LetPass

_WHOLES = {"loss": "The loss", "gradient": "The total gradient norm", "update": "The update ratio ‖Δw‖/‖w‖"}
_PARTS = {
    "loss": "The loss term {}",
    "gradient": "The gradient norm of {}",
    "update": "The norm of the update to {}",
    "weight": "The norm of {}",
}


def alert_of(upset: Upset, rise: Rise, recent: Recent) -> Alert:
    explanation = upset.explanation
    assert explanation is not None
    onset, movers, term = explanation.onset, explanation.movers, _first_term(upset.rises)
    # An alert stands for the later rises within it too. For a weight, the words on the movers have its course.
    course = "" if rise.sort == "weight" else _course(rise, rise.highest)
    sentences = [course, _about_term(term) if term and term is not rise else "", explanation.text, movers.text]
    own = [one.subject for one in upset.rises if one.subject and one.sort != "loss"][:1]
    return Alert(
        _kind(rise),
        onset.number,
        onset.call,
        list(movers.names) or own,
        " ".join(filter(None, sentences)),
        recent.fix(explanation.advice, onset, *explanation.command),
        _end(rise),
        explanation.cause,
        onset.track,
        term.subject if term else None,
        movers.lead.step.number if movers.lead else None,
        moved_in=movers.lead.series if movers.lead else None,
    )


def let_pass_of(rise: Rise, excuse: str) -> LetPass:
    message = f"{_course(rise, rise.peak)} This is not an alert, because {excuse}."
    return LetPass(_kind(rise), rise.onset.number, _end(rise), rise.onset.track, message)


def _kind(rise: Rise) -> AlertKind:
    return "spike" if rise.sort == "loss" else "exploding"


def _end(rise: Rise) -> int | None:
    return rise.last_high.number if rise.outcome else None


def _course(rise: Rise, top: Point) -> str:
    what = _PARTS[rise.sort].format(rise.subject) if rise.subject else _WHOLES[rise.sort]
    peak, at = top
    when = "" if at is rise.onset else f" at step {at.number:,}"
    if rise.outcome == "settled":
        outcome = f", and was still near {figure(rise.level)} at step {rise.last_high.number:,}"
    elif not rise.outcome:
        outcome = ", and has not returned to its earlier level" if rise.level - rise.base > rise.past.bump else ""
    elif rise.last_high is rise.onset:
        outcome = " for one step"
    else:
        outcome = f", and was back down by step {rise.last_high.number + 1:,}"
    return f"{what} rose from {figure(rise.base)} to {figure(peak)}{when}{outcome}."


def _first_term(rises: Sequence[Rise]) -> Rise | None:
    """Of those that rose at the same step, the one that went furthest beyond its own habit."""
    terms = [rise for rise in rises if rise.sort == "loss" and rise.subject and is_notable(rise)]
    return min(terms, key=lambda rise: (rise.onset.number, rise.past.bump / rise.first_height), default=None)


def _about_term(term: Rise) -> str:
    course = f"from {figure(term.base)} to {figure(term.highest[0])}, beginning at step {term.onset.number:,}"
    return f"The first loss term to rise was {term.subject}, which went {course}."
