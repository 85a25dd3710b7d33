"""The loss rises far above its noise and gives back a good part of what was learned, at once or little by little."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass

from gradtrace_cli.findings.alerts.causes import Explanation, explain, has_training_surged
from gradtrace_cli.findings.alerts.detector import Detector, Recent, figure
from gradtrace_cli.model.history import Alert, Step

_LEVEL_STEPS = 16  # the level is their median
_NOISE_STEPS = 64
_MEMORY = 256  # a bump that was seen within this many steps is no news
_FEW_SAMPLES = 16
_STEPS_BETWEEN_LOOKS = 4
_STEPS_TO_EXPLAIN = 4  # what comes after the jump tells a bad batch from a lasting change
_STEPS_TO_ACCEPT = 64  # a level at which the loss has stayed for reasons of its own


@dataclass(frozen=True)
class _Calm:
    """The loss when nothing is wrong."""

    level: float
    noise: float  # its standard deviation from step to step
    material: float  # the least rise that matters


@dataclass
class _Spike:
    calm: _Calm
    onset: Step
    is_sudden: bool
    peak: Step
    last_high: Step
    steps_seen: int = 0
    explanation: Explanation | None = None
    outcome: str = ""  # empty while it lasts
    end: int | None = None


class SpikeDetector(Detector):
    """The detector of a loss that rises far above its noise, suddenly or slowly."""

    def __init__(self, recent: Recent) -> None:
        super().__init__(recent)
        self._spikes: list[_Spike] = []
        self._open: _Spike | None = None
        self._losses: deque[float] = deque(maxlen=_NOISE_STEPS)
        self._bumps: deque[float] = deque([0.0], maxlen=_MEMORY)  # how far each loss was above the level
        self._batch_sizes: deque[int] = deque(maxlen=_LEVEL_STEPS)
        self._small_batch = 0.0
        self._count = 0
        self._start: float | None = None
        self._now: _Calm | None = None
        self._best: _Calm | None = None
        self._ceiling = math.inf
        self._left_best: Step | None = None  # since when the level has been clearly above its best

    def see(self, step: Step) -> None:
        loss = step.loss
        if loss is None or not math.isfinite(loss):
            return
        self._count += 1
        if step.batch_size is not None:
            self._batch_sizes.append(step.batch_size)
        if self._count % _LEVEL_STEPS == 1 and self._batch_sizes:
            self._small_batch = statistics.median(self._batch_sizes) / 2
        if step.batch_size is not None and step.batch_size < self._small_batch:  # the few that an epoch leaves over
            return
        self._losses.append(loss)
        if self._open is not None:
            self._follow(self._open, step, loss)
        elif loss > self._ceiling and self._now is not None:
            jump = self._rise_to(step, self._now, (loss - self._now.level) / 10)
            self._begin(self._creep_before(jump) or jump)
        else:
            self._bumps.append(0.0 if self._now is None else loss - self._now.level)
            if self._count % _STEPS_BETWEEN_LOOKS == 0 and len(self._losses) >= _LEVEL_STEPS:
                self._look(step)

    def finish(self) -> None:
        if self._open is not None:
            self._explain(self._open)

    def alerts(self) -> list[Alert]:
        return [self._alert(spike, spike.explanation) for spike in self._spikes if spike.explanation is not None]

    def _level(self) -> float:
        return statistics.median(itertools.islice(reversed(self._losses), _LEVEL_STEPS))

    def _look(self, step: Step) -> None:
        losses, level = list(self._losses), self._level()
        if self._start is None:
            self._start = statistics.median(losses[:3])
            self._bumps.append(max(losses[len(losses) // 2 :]) - level)
        # From successive differences, which a trend leaves alone.
        noise = 1.05 * statistics.median([abs(b - a) for a, b in itertools.pairwise(losses)])
        self._now = now = _Calm(level, noise, _material_rise(self._start, level))
        self._ceiling = level + self._least_jump(now, self._start)
        if self._best is None or level <= self._best.level + 2 * self._best.noise:
            self._left_best = None
        elif self._left_best is None:
            latest = list(self.recent.steps)[-_LEVEL_STEPS:]  # a median lags behind them
            self._left_best = next((one for one in latest if (one.loss or 0) >= level), step)
        if self._best is None or level <= self._best.level:
            self._best = now
        elif level - self._best.level > self._least_creep(self._best, now, self._start):
            rise = self._rise_to(step, self._best, (level - self._best.level) / 5)
            # A curriculum or a moving target raises the loss too, with the updates as calm as ever.
            if not rise.is_sudden and has_training_surged(list(self.recent.steps), rise.onset):
                self._begin(rise)

    def _creep_before(self, jump: _Spike) -> _Spike | None:
        """A jump may only end a slow rise that was too small for an alert. The event then began with that rise."""
        best, onset, steps = self._best, self._left_best, list(self.recent.steps)
        if best is None or onset is None or not steps[0].number < onset.number < jump.onset.number:
            return None
        if jump.calm.level - best.level < max(3 * best.noise, best.material / 2):
            return None
        if self._spikes and self._spikes[-1].last_high.number >= onset.number:  # that rise has its own alert
            return None
        return _Spike(best, onset, False, jump.peak, jump.last_high) if has_training_surged(steps, jump.onset) else None

    def _least_jump(self, now: _Calm, start: float) -> float:
        # Where few samples make the noise as large as the loss, its tail is long: rare classes, rewards.
        has_long_tail = now.noise > abs(now.level) / 4 and 2 * self._small_batch < _FEW_SAMPLES
        beyond_bumps = (8 if has_long_tail else 2.5) * max(self._bumps)
        # A loss that is worse than the untrained model's need not stand out quite so far.
        beyond_noise = min(15 * now.noise, max(7 * now.noise, 1.5 * (start - now.level)))
        return max(beyond_bumps, beyond_noise, now.material, self._rivalry(start))

    def _least_creep(self, best: _Calm, now: _Calm, start: float) -> float:
        return max(best.material, 4 * best.noise, 3 * now.noise, self._rivalry(start))

    def _rivalry(self, start: float) -> float:
        return 20 * abs(start) if self.recent.has_rival else 0.0

    def _rise_to(self, step: Step, calm: _Calm, slack: float) -> _Spike:
        high = calm.level + max(3 * calm.noise, min(slack, calm.material))
        earlier = (before for before in reversed(self.recent.steps) if before.loss is not None)
        rising = list(itertools.takewhile(lambda before: (before.loss or 0) > high, earlier)) or [step]
        peak = max(rising, key=lambda found: found.loss or 0)
        return _Spike(calm, rising[-1], rising[-1] is step, peak, step)

    def _begin(self, spike: _Spike) -> None:
        self._open = spike
        self._spikes.append(spike)

    def _follow(self, spike: _Spike, step: Step, loss: float) -> None:
        calm = spike.calm
        spike.steps_seen += 1
        back = calm.level + max(3 * calm.noise, calm.material / 2)
        if loss > (spike.peak.loss or 0):
            spike.peak = spike.last_high = step
        elif loss > back + 2 * calm.noise:
            spike.last_high = step
        if spike.steps_seen == _STEPS_TO_EXPLAIN:
            self._explain(spike)
        if spike.steps_seen < _LEVEL_STEPS or spike.steps_seen % _STEPS_BETWEEN_LOOKS or spike.explanation is None:
            return
        if self._level() <= back and loss <= back:
            steps = spike.last_high.number - spike.onset.number + 1
            self._close(
                spike, " for one step" if steps == 1 else f", and was back by step {spike.last_high.number + 1:,}"
            )
            spike.end = spike.last_high.number
        elif spike.explanation.cause == "change" and spike.steps_seen >= _STEPS_TO_ACCEPT:
            self._close(spike, f", and settled near {figure(self._level())}")
            spike.end, self._best = step.number, None

    def _close(self, spike: _Spike, outcome: str) -> None:
        spike.outcome, self._open = outcome, None
        self._look(spike.last_high)

    def _explain(self, spike: _Spike) -> None:
        if spike.explanation is None:
            spike.explanation = explain(self.recent, spike.onset, spike.calm.level, spike.is_sudden)

    def _alert(self, spike: _Spike, explanation: Explanation) -> Alert:
        onset, peak, last = spike.onset, spike.peak, self.recent.steps[-1]
        when = "" if peak is onset else f" at step {peak.number:,}"
        outcome = spike.outcome or (", and has not come back" if spike.last_high.number > last.number - 4 else "")
        rise = f"The loss rose from {figure(spike.calm.level)} to {figure(peak.loss or 0)}{when}"
        message = f"{rise}{outcome}. {explanation.text}"
        return Alert(
            "spike", onset.number, onset.call, explanation.first, message, explanation.fix, spike.end, explanation.cause
        )


def _material_rise(start: float, level: float) -> float:
    """A fifth of the progress so far. Near a loss of 0, twenty times the loss will do, if it is not a mere flicker."""
    progress = max(start - level, 0.0)
    return max(min(progress / 5, max(20 * abs(level), progress / 20)), abs(level) / 10)
