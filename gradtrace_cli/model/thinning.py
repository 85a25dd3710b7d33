"""Keeps a history small, however long the run is."""

from __future__ import annotations

from collections import defaultdict

from gradtrace_cli.model.history import History, Step, badness

MOST_STEPS = 4096
RECENT_STEPS = 1024
NEAR_AN_ALERT = 32  # steps on either side of its beginning

_STRETCHES = 200  # at most, and each keeps up to five steps
_MOST_ACTIVITY = 256


def thin(history: History) -> None:
    if len(history.steps) > MOST_STEPS:
        history.steps = _thinned(history)
    if len(history.activity) > _MOST_ACTIVITY:
        *older, latest = history.activity
        width = _width(latest.step, _MOST_ACTIVITY // 2)
        first_of_stretch = {sample.step // width: sample for sample in reversed(older)}
        history.activity = [*reversed(first_of_stretch.values()), latest]


def _thinned(history: History) -> list[Step]:
    old, recent = history.steps[:-RECENT_STEPS], history.steps[-RECENT_STEPS:]
    near = range(-NEAR_AN_ALERT, NEAR_AN_ALERT + 1)
    kept = {alert.step + offset for alert in history.summary.alerts for offset in near}
    tracks = len({step.track for step in old})
    width = _width(old[-1].number, max(_STRETCHES // tracks, 1))
    stretches: dict[tuple[int, int], list[Step]] = defaultdict(list)
    for step in old:
        stretches[step.track % _STRETCHES, step.number // width].append(step)
    for steps in stretches.values():
        kept.update(step.number for step in _landmarks(steps))
    return [step for step in old if step.number in kept] + recent


def _width(steps: int, stretches: int) -> int:
    """A power of two, so that a wider stretch is made of whole earlier ones, and their extremes include its own."""
    return 1 << (steps // stretches).bit_length()


def _landmarks(steps: list[Step]) -> list[Step]:
    """The first, which is a fair sample, and the extremes."""
    found = [steps[0]]
    for series in ("loss", "grad_norm"):
        measured = [step for step in steps if getattr(step, series) is not None]
        ordered = sorted(measured, key=lambda step: badness(getattr(step, series)))
        found += ordered[:1] + ordered[-1:]
    return found
