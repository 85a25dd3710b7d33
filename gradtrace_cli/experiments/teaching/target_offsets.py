"""Compares each position's target with the inputs, and changes one input to see which predictions have read it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtrace_cli.experiments.experiment import Experiment
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.leaks import is_real_change, size_of_change
from gradtrace_cli.experiments.tape import Tape
from gradtrace_cli.experiments.teaching.feeds import Feed, FeedReplaced, other_values
from gradtrace_cli.experiments.teaching.lessons import Lesson, Lessons
from gradtrace_cli.experiments.teaching.sources import last_call_on
from gradtrace_cli.model.teaching import Shift, ShiftTrial
from gradtrace_cli.numerics.transfers import on_host

_OFFSETS = (1, 0, 2, 3, 4)  # the right one first: in a run of equal tokens, several fit
_FEWEST_MATCHES = 6
_MOST_MISMATCHES = 0.02  # as at the borders of packed texts


@dataclass
class Echo:
    """A lesson whose targets are a feed's own tokens, some positions further on."""

    feed: Feed
    lesson: Lesson
    axis: int  # of time
    offset: int
    positions: int


def echoes_of(tape: Tape) -> list[Echo]:
    lessons, echoes = tape.shared(Lessons), []
    for feed in lessons.feeds:
        tokens = feed.tokens
        laid = [lesson for own in lessons.fed_by(feed) for lesson in own.laid_on(feed)]
        for lesson in laid:
            if tokens is None or lesson.targets is None:
                continue
            parts = on_host([tokens, lesson.targets, lesson.counts])
            for axis in (1, 0):
                if (found := _offset(*(part.movedim(axis, 1) for part in parts))) is not None:
                    echoes.append(Echo(feed, lesson, axis, *found))
    return echoes


def _offset(tokens: Tensor, targets: Tensor, counts: Tensor) -> tuple[int, int] | None:
    """The offset at which the targets are the tokens, and how many of them show it."""
    for offset in _OFFSETS:
        overlap = max(0, tokens.shape[1] - offset)
        compared, taught = counts[:, :overlap], targets[:, :overlap]
        wrong = int((compared & (taught != tokens[:, offset:])).sum())
        count = int(compared.sum())
        is_telling = count >= _FEWEST_MATCHES and len(taught[compared].unique()) > 2
        if is_telling and wrong <= _MOST_MISMATCHES * count:
            return offset, count
    return None


class TargetOffsets(Experiment):
    """The experiment that finds a causal model which is not taught the token after the last one that it has read."""

    provides = (ShiftTrial,)

    def run(self) -> Iterator[ShiftTrial]:
        echoes = self.tape.shared(echoes_of)
        if not echoes:
            raise CannotRun("the targets are not the model's own input tokens")
        if any(echo.offset == 1 for echo in echoes) or len({echo.offset for echo in echoes}) > 1:
            yield ShiftTrial(None)  # a head that looks further is meant, beside another
            return
        if echoes[0].offset == 0 and echoes[0].lesson.loss.is_opaque:
            raise CannotRun(f"{echoes[0].lesson.loss.name} may shift the labels itself")
        # At an offset of zero, either axis fits. Time is the one along which positions see each other.
        shifts = [self._shift(echo) for echo in echoes[:2]]
        along_time = next((shift for shift in shifts if shift is not None and shift.has_memory), None)
        yield ShiftTrial(along_time or (shifts[0] if all(shifts) else None))

    def _shift(self, echo: Echo) -> Shift | None:
        """None if the model looks both ways, or shifts its input itself."""
        feed, lesson = echo.feed, echo.lesson
        length = feed.grid[echo.axis]
        position = max(1, (length - 1) // 2)
        where = torch.zeros(feed.grid, dtype=torch.bool, device="cpu")
        where.select(echo.axis, position).fill_(True)
        change = FeedReplaced(feed, other_values(feed.by_position, where, ~where))
        base, other = (values[lesson.hidden] for values in self.tape.up_to([lesson.hidden]).replay(change))
        by_time = lesson.by_position(size_of_change(base, other)).movedim(echo.axis, 0).flatten(1).amax(1).tolist()
        before, at, after = max(by_time[:position]), by_time[position], max(by_time[position + 1 :], default=0.0)
        largest = max(by_time)
        if is_real_change(before, largest, base) or not is_real_change(largest, largest, base):
            return None
        offset = echo.offset + (not is_real_change(at, largest, base))
        if offset == 1:
            return None
        targets = self.tape.shared(Lessons).targets_of(lesson)
        is_own = targets is not None and targets not in self.tape.up_to([feed.slot]).inputs and targets is not feed.slot
        picked = last_call_on(self.tape, targets, {"getitem", "roll"}) if targets is not None and is_own else None
        has_memory = is_real_change(after, largest, base)
        picked_at = picked.where.site if picked else None
        return Shift(offset, echo.positions, position, has_memory, lesson.loss.where.site, picked_at)
