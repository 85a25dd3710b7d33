"""The one way of finding a change in a series of numbers: it rises by much more than it ever has.

Nothing here says whether a rise matters. That is for `verdicts.py`.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Literal, NamedTuple

from gradtrace_cli.findings.alerts.scales import FAR, LASTING, MEMORY, NEW, WINDOW
from gradtrace_cli.model.history import Step

Sort = Literal["loss", "gradient", "update", "weight"]
Point = tuple[float, Step]

_FADING = 0.5 ** (1 / MEMORY)
_value_of: Callable[[Point], float] = itemgetter(0)
_level_of = attrgetter("level")


class Past(NamedTuple):
    """What a series had done by some step."""

    blocks: int
    start: float
    top: float  # its highest value
    top_level: float
    lowest_level: float
    bump: float  # the most that one value has been above the level before it. It fades with time.
    swing: float  # likewise, the most that a level has been


class _Block(NamedTuple):
    points: Sequence[Point]
    level: float
    peak: float
    past: Past  # including this block


@dataclass
class Rise:
    """One time that a series rose by much more than before, and what became of it."""

    sort: Sort
    subject: str  # a term of the loss or a parameter; empty for the whole
    past: Past  # before it
    base: float  # the level that it rose from
    usual_bump: float  # as `past.bump`, but of an ordinary block
    onset: Step
    is_sudden: bool
    peak: Point
    highest: Point  # as `peak`, but also of the later rises that came before it was over
    high_level: float
    level: float  # the latest
    last_high: Step
    first_height: float = 0.0  # as `height`, but only of its first blocks
    first_level: float = -math.inf  # the highest level of those
    blocks: int = 0  # for which it has been followed
    blocks_high: int = 0
    is_mending: bool = False  # within its first blocks, half of it was gone again
    echoes: int = 0  # the later times that the series rose nearly as much, or more
    is_echoing: bool = True  # in the latest block
    is_overtaken: bool = False  # by a later rise, whose values are not its own
    outcome: Literal["", "recovered", "settled"] = ""  # empty while it is followed

    @property
    def is_at_start(self) -> bool:
        """The run had next to no past to compare with."""
        return self.past.blocks < NEW

    @property
    def height(self) -> float:
        return self.peak[0] - self.base

    @property
    def shift(self) -> float:
        return self.high_level - self.base


class Series:
    """One series of a run, given block by block. It finds each rise, and follows it to its end."""

    def __init__(self, sort: Sort, subject: str = "", least_factor: float = 0) -> None:
        """A rise counts only if it reaches `least_factor` times the highest level so far."""
        self._sort, self._subject, self._least_factor = sort, subject, least_factor
        self._blocks: deque[_Block] = deque(maxlen=WINDOW)
        self._open: list[Rise] = []
        self._latest: deque[Rise] = deque(maxlen=WINDOW)

    @property
    def level(self) -> float | None:
        return self._blocks[-1].level if self._blocks else None

    def before(self, step: Step) -> tuple[float, Past] | None:
        """The level and the past that it had before a recent step."""
        earlier = [block for block in self._blocks if block.points[-1][1].number < step.number] or list(self._blocks)[
            :1
        ]
        return (earlier[-1].level, earlier[-1].past) if earlier else None

    def add(self, points: Sequence[Point]) -> Rise | None:
        """Gives the rise that these show, if it is a new one."""
        if not points:
            return None
        if not self._blocks:  # a run can go wrong from its first step
            first = points[0][0]
            top = 0 if self._sort == "update" else first  # Adam's first step is far above its later ones
            self._blocks.append(_Block(points[:1], first, first, Past(0, first, top, top, first, 0, 0)))
        values = sorted(map(_value_of, points))
        level, peak, past = values[(len(values) - 1) // 2], values[-1], self._blocks[-1].past
        lowest = min(self._blocks, key=_level_of)
        # A level that falls would hide the noise around it.
        bump = peak - lowest.level if level >= lowest.level else max(peak - lowest.level, _largest_climb(points) / 2)
        past = Past(
            past.blocks + 1,
            past.start,
            max(past.top, peak),
            max(past.top_level, level),
            min(past.lowest_level, level),
            max(past.bump * _FADING, bump),
            max(past.swing * _FADING, level - lowest.level),
        )
        block = _Block(points, level, peak, past)
        rise = self._rise_in(block, lowest)
        for earlier in self._latest:
            _count_echo(earlier, block, self._blocks[-1])
        if rise is not None:
            self._latest.append(rise)
            for earlier in self._open:
                earlier.is_overtaken = True
            self._open.append(rise)
        self._blocks.append(block)
        if self._open:
            self._open = [one for one in self._open if self._follow(one, block)]
        return rise

    def _rise_in(self, block: _Block, lowest: _Block) -> Rise | None:
        """At once, or else little by little."""
        latest = self._blocks[-1]
        if self._is_new(block.peak - latest.level, latest.past.bump, block, latest.past):
            rise = self._begin(latest, block)
            return None if self._open and self._goes_on(self._open[-1], rise) else rise
        since = max(lowest.past.blocks, self._open[-1].past.blocks + LASTING if self._open else 0)
        if block.level <= latest.level or block.peak < self._least_factor * lowest.past.top_level:
            return None
        for calm in reversed(self._blocks):
            habit = max(calm.past.swing, calm.past.bump / NEW)
            if calm.past.blocks >= since and self._is_new(block.level - calm.level, habit, block, calm.past):
                return self._begin(calm, block)
        return None

    def _goes_on(self, earlier: Rise, later: Rise) -> bool:
        """Whether the earlier one was still climbing when the later began."""
        steps = [step for _, step in self._blocks[-1].points[-NEW:]]
        is_at_once = later.onset.number - steps[-1].number <= steps[-1].number - steps[0].number
        is_climbing = earlier.blocks < LASTING and earlier.peak[1].number >= steps[0].number
        return is_climbing and (not later.is_sudden or (is_at_once and earlier.blocks == 1))

    def _is_new(self, height: float, habit: float, block: _Block, past: Past) -> bool:
        return height > NEW * habit and (not self._least_factor or block.peak > self._least_factor * past.top_level > 0)

    def _begin(self, calm: _Block, block: _Block) -> Rise:
        peak = max(block.points, key=_value_of)
        since = [point for one in (*self._blocks, block) if one.past.blocks >= calm.past.blocks for point in one.points]
        to_peak = [point for point in since if point[1].number <= peak[1].number]
        height = peak[0] - calm.level
        at = _start_of_run(to_peak, calm.level + min(height / 2, max(calm.past.bump, height / FAR**2)))
        bumps = [one.peak - one.level for one in self._blocks if one.past.blocks <= calm.past.blocks]
        jump = max(map(_value_of, to_peak[at : at + 2])) - calm.level
        is_sudden = jump > max(NEW * calm.past.bump, (block.level - calm.level) / NEW)
        return Rise(
            self._sort,
            self._subject,
            calm.past,
            base=calm.level,
            usual_bump=statistics.median(bumps),
            onset=to_peak[at][1],
            is_sudden=is_sudden,
            peak=peak,
            highest=max(to_peak[at:], key=_value_of),
            high_level=calm.level,
            level=block.level,
            last_high=peak[1],
        )

    def _follow(self, rise: Rise, block: _Block) -> bool:
        """Gives whether it goes on."""
        rise.blocks, rise.level = rise.blocks + 1, block.level
        rise.highest = max(rise.highest, *block.points, key=_value_of)
        if not rise.is_overtaken:
            rise.peak = max(rise.peak, *block.points, key=_value_of)
            rise.high_level = max(rise.high_level, block.level)
        if rise.blocks <= LASTING:
            rise.first_height, rise.first_level = rise.height, rise.high_level
            rise.is_mending |= block.level - rise.base < rise.shift / 2 and rise.blocks > 1
        is_high = block.level - rise.base > max(rise.past.swing, rise.past.bump / NEW, rise.shift / FAR)
        rise.blocks_high += is_high
        limit = block.level if is_high else rise.base + max(rise.past.bump, rise.height / FAR)
        last_high = next((step for value, step in reversed(block.points) if value >= limit), None)
        if last_high is None:
            rise.outcome = "recovered"
            self._forget_if_wild(rise)
        else:
            rise.last_high, rise.outcome = last_high, "settled" if rise.blocks >= MEMORY else ""
        return not rise.outcome

    def _forget_if_wild(self, rise: Rise) -> None:
        """A wild rise that is over does not set the standard, or nothing after it could be seen."""
        if not rise.is_at_start and rise.height > FAR * (rise.past.top - rise.base):
            latest = self._blocks[-1]
            self._blocks.clear()
            self._blocks.append(latest._replace(past=rise.past._replace(blocks=latest.past.blocks)))


def _count_echo(rise: Rise, block: _Block, before: _Block) -> None:
    """A rise of the level is echoed by the level, as the noise around it may have grown with it."""
    if rise.blocks_high:
        is_echo = NEW * (block.level - before.level) > rise.first_level - rise.base
    else:
        is_echo = NEW * (block.peak - before.level) > rise.first_height
    rise.echoes += is_echo and not rise.is_echoing
    rise.is_echoing = is_echo


def _largest_climb(points: Sequence[Point]) -> float:
    least, climb = points[0][0], 0.0
    for value, _ in points:
        if value < least:
            least = value
        elif value - least > climb:
            climb = value - least
    return climb


def _start_of_run(points: Sequence[Point], limit: float) -> int:
    """The place from which on the most values are above the limit, and the fewest below it."""
    best, most, balance = len(points) - 1, 0, 0
    for at in reversed(range(len(points))):
        balance += 1 if points[at][0] > limit else -1
        if balance > most:
            best, most = at, balance
    return best
