"""The gradient grows far beyond any size that it has had, and the loss is none the better for it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from gradtrace_cli.findings.alerts.detector import Detector, Recent, figure, growth, median_of
from gradtrace_cli.findings.alerts.movers import first_movers, grown_weights
from gradtrace_cli.model.history import Alert, Step

_BLOCK = 16
_GROWTH = 30  # of the level over its lowest
_BURST = 100  # of one step over the largest so far


@dataclass
class _Level:
    gradient: float
    loss: float | None


@dataclass
class _Explosion:
    calm: float
    onset: Step
    peak: Step
    first: list[str]
    text: str
    last_high: Step
    is_over: bool = False


class ExplodingDetector(Detector):
    """The detector of a gradient that grows far beyond any size that it has had."""

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._events: list[_Explosion] = []
        self._block: list[Step] = []
        self._start: float | None = None
        self._lowest: _Level | None = None
        self._latest: _Level | None = None
        self._largest = 0.0

    def see(self, step: Step) -> None:
        norm = step.grad_norm
        if not norm or not math.isfinite(norm):
            return
        if self._start is None:
            self._start, self._lowest = norm, _Level(norm, step.loss)
        if self._events and not (event := self._events[-1]).is_over:
            event.peak = step if norm > (event.peak.grad_norm or 0) else event.peak
            event.last_high = step if norm > 10 * event.calm else event.last_high
        elif self._latest is not None and norm > _BURST * self._largest:
            self._begin(step, self._latest.gradient)
        else:
            self._largest = max(self._largest, norm)
        self._block.append(step)
        if len(self._block) == _BLOCK:
            self.finish()

    def finish(self) -> None:
        block, self._block = self._block, []
        if len(block) < 3 or self._lowest is None or self._start is None:
            return
        # The later half, because a healthy run may overshoot in its first steps and come back.
        half = block[len(block) // 2 :]
        now = _Level(median_of(step.grad_norm for step in half) or 0, median_of(step.loss for step in half))
        lowest, self._latest = self._lowest, now
        if self._events and not (event := self._events[-1]).is_over:
            event.is_over = event.last_high.number < block[0].number
        elif (
            now.gradient < 2 * lowest.gradient
        ):  # it has not begun to grow, so what the loss gains is counted from here
            self._lowest = _Level(min(now.gradient, lowest.gradient), now.loss)
        elif self._has_exploded(lowest, now, self._start):
            self._begin(block[-1], lowest.gradient)

    def alerts(self) -> list[Alert]:
        return list(map(self._alert, self._events))

    def _has_exploded(self, lowest: _Level, now: _Level, start: float) -> bool:
        """The gradient also grows as a model leaves a plateau, but then the loss falls."""
        least = _GROWTH * (10 if self.recent.has_rival else 1)
        has_gained = now.loss is not None and lowest.loss is not None and now.loss < lowest.loss - abs(lowest.loss) / 10
        return growth(lowest.gradient, now.gradient) >= least and now.gradient >= least / 3 * start and not has_gained

    def _begin(self, step: Step, calm: float) -> None:
        measured = (before for before in reversed(self.recent.steps) if 0 < (before.grad_norm or 0) < math.inf)
        high = list(itertools.takewhile(lambda before: (before.grad_norm or 0) > 3 * calm, measured)) or [step]
        first, movers = first_movers(self.recent, high[-1])
        grown, how_grown = grown_weights(self.recent, step)
        peak = max(high, key=lambda found: found.grad_norm or 0)
        self._events.append(_Explosion(calm, high[-1], peak, grown or first, f"{how_grown} {movers}".strip(), step))

    def _alert(self, event: _Explosion) -> Alert:
        onset, peak = event.onset, event.peak
        when = "" if peak is onset else f" at step {peak.number:,}"
        end = event.last_high.number if event.is_over else None
        outcome = "" if end is None else f", and was back by step {end + 1:,}"
        rise = f"The gradient's norm rose from {figure(event.calm)} to {figure(peak.grad_norm or 0)}{when}{outcome}."
        advice = "Lower the learning rate, clip the gradient, or normalise where it grows."
        fix = self.recent.fix(advice, peak, "grads", "--step")
        return Alert("exploding", onset.number, onset.call, event.first, f"{rise} {event.text}".strip(), fix, end)
