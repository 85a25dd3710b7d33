"""Finds the padding of a batch, and tests each way in which it could matter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from gradtrace_cli.experiments.changes import Change
from gradtrace_cli.experiments.dropout import without_dropout
from gradtrace_cli.experiments.entries import Slot, TapeEntry, reached_from
from gradtrace_cli.experiments.experiment import Experiment
from gradtrace_cli.experiments.following import replay_following
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.leaks import is_real_change, size_of_change
from gradtrace_cli.experiments.tape import Tape, Values
from gradtrace_cli.experiments.teaching.feeds import Feed, before_preparing, feeds_of, from_weights
from gradtrace_cli.experiments.teaching.lessons import Lesson, Lessons
from gradtrace_cli.experiments.teaching.padded import Padding, padding_of
from gradtrace_cli.experiments.teaching.padding_change import PaddingReplaced, PositionsFromFirstToken
from gradtrace_cli.experiments.teaching.sources import last_call_on
from gradtrace_cli.experiments.teaching.target_offsets import echoes_of
from gradtrace_cli.model import operations
from gradtrace_cli.model.teaching import PaddingEffect, PaddingFault, PaddingTrial
from gradtrace_cli.numerics.arithmetic import read

_MOST_PADDED_FEEDS = 4  # a source and a target, or the chosen and the rejected
_PRODUCTS = ("matmul", "mm", "einsum")
_MASKING = {"masked_fill", "setitem", "where"}


class PaddingEffects(Experiment):
    """The experiment that finds padding which counts in the loss, changes a real result, or hides the end token."""

    provides = (PaddingTrial,)

    def run(self) -> Iterator[PaddingTrial]:
        tape = self.tape
        paddings = list(filter(None, map(self._padding_in, tape.shared(feeds_of))))
        if not paddings:
            raise CannotRun("no padding was found in the first batch")
        for padding in paddings[:_MOST_PADDED_FEEDS]:
            yield PaddingTrial(_PaddedBatch(tape, padding).fault())

    def _padding_in(self, feed: Feed) -> Padding | None:
        earlier = before_preparing(feed, self.tape)
        return (earlier and padding_of(earlier, self.tape)) or padding_of(feed, self.tape)


class _PaddedBatch:
    """The tests of one feed's padding."""

    def __init__(self, tape: Tape, padding: Padding) -> None:
        self._tape, self._padding, self._lessons = tape, padding, tape.shared(Lessons)
        # Each lesson in every order of axes that fits. A fault must show in all of them.
        self._laid = [laid for lesson in self._lessons.fed_by(padding.feed) if (laid := lesson.laid_on(padding.feed))]

    def fault(self) -> PaddingFault | None:
        change, recount = PaddingReplaced(self._padding), self._recount()
        changes: list[Change] = [change, *([recount[0]] if recount else [])]
        ends = [*self._tape.ends, *(laid[0].hidden for laid in self._laid)]
        base, replaced, *recounted = replay_following(without_dropout(self._tape).up_to(ends), changes)
        loss, loss_change = max(((end, _change(base[end], replaced[end])) for end in self._tape.ends), key=_second)
        if loss_change and (fault := self._in_loss(loss_change)):
            return fault
        if fault := self._spreading(change, *self._change_that_matters(base, replaced, loss, loss_change)):
            return fault
        if recount and (moved := self._change_that_matters(base, recounted[0], loss, 0.0)[1]):
            rows = self._padding.leading.any(self._padding.axis)
            return self._fault(PaddingEffect.POSITIONS, recount[1], moved, int(rows.sum()), len(rows))
        return self._hidden_end()

    def _fault(self, effect: PaddingEffect, at: TapeEntry, change: float, count: int, out_of: int) -> PaddingFault:
        padded = self._padding.everywhere
        words = self._padding.in_words
        return PaddingFault(
            effect, at.name, at.where.site, words, int(padded.sum()), padded.numel(), change, count, out_of
        )

    def _in_loss(self, change: float) -> PaddingFault | None:
        padding = self._padding
        for laid in self._laid:
            lesson = laid[0]
            count = int((lesson.counts.to(padding.everywhere.device) & padding.everywhere).sum())
            if lesson.pick is not None and all(self._padded_terms(order).any() for order in laid):
                return self._fault(PaddingEffect.PICKED, lesson.pick, change, count, int(lesson.counts.sum()))
            if all(map(self._is_taught_padding, laid)):
                fault = self._fault(PaddingEffect.TAUGHT, lesson.loss, change, count, int(lesson.counts.sum()))
                targets = self._lessons.targets_of(lesson)
                made = targets and last_call_on(self._tape, targets, {"clone", "pad_sequence", "pad"}, {"getitem"})
                return replace(fault, other_line=made.where.site if made else None)
        return None

    def _padded_terms(self, lesson: Lesson) -> Tensor:
        return lesson.counts & self._padding.beyond_doubt.to(lesson.counts.device)

    def _is_taught_padding(self, lesson: Lesson) -> bool:
        """Blanks that the model is to fill in have targets that differ."""
        marks = lesson.marks[self._padded_terms(lesson)]
        return len(marks) > 1 and bool(marks.isclose(marks[0]).all())

    def _change_that_matters(self, base: Values, other: Values, loss: Slot, loss_change: float) -> tuple[Slot, float]:
        """With padding on the left, its last position often predicts the first token, so the loss may change."""
        if not self._padding.is_on_the_left or not self._laid:
            return loss, loss_change or _change(base[loss], other[loss])
        real = ~self._padding.everywhere

        def change_in(lesson: Lesson) -> float:
            usual, changed = (lesson.by_position(values[lesson.hidden]) for values in (base, other))
            return _change(usual[real.to(usual.device)], changed[real.to(usual.device)])

        return max(((laid[0].hidden, min(map(change_in, laid))) for laid in self._laid), key=_second)

    def _spreading(self, change: PaddingReplaced, slot: Slot, size: float) -> PaddingFault | None:
        culprit = change.culprits.get(slot)
        if not size or culprit is None:
            return None
        # A layer with a weight for each position has the width of the window built in, and reads the filler as data.
        if culprit.name in ("linear", "addmm") or (culprit.name in _PRODUCTS and culprit.inputs[-1].held is not None):
            return None
        fault = self._fault(PaddingEffect.SPREADS, culprit, size, 0, 0)
        if culprit.name in operations.BATCH_NORMS:
            fault.looks_meant = "batch statistics are usually taken over the padding too"
        elif self._padding.is_on_the_left and not any(word in culprit.name for word in ("attention", "softmax")):
            fault.looks_meant = "padding on the left is the usual way to let a layer without a mask end on real data"
        return replace(fault, other_line=self._tape.built_at(culprit.module))

    def _recount(self) -> tuple[Change, TapeEntry] | None:
        """For padding on the left: the addition of the same positions to every row, and a change that corrects it."""
        padding, tape = self._padding, self._tape
        if not padding.is_on_the_left:
            return None
        fed = reached_from(tape.entries, (slot for reader in padding.feed.readers for slot in reader.outputs))
        length = padding.feed.grid[padding.axis]
        for entry in tape.entries:
            tables = [slot for slot in entry.inputs if slot not in fed and length in slot.shape[:2]]
            shape = entry.outputs[0].shape
            if entry.name == "add" and fed.intersection(entry.inputs) and tables and shape[:-1] == padding.feed.grid:
                by_row = tape.value(tables[0]).expand(shape).movedim(padding.axis, 1)
                if (by_row == by_row[0]).all() and (by_row != by_row[:, :1]).any() and self._is_cut_to_fit(tables[0]):
                    return PositionsFromFirstToken(padding, tables[0], entry), entry
        return None

    def _is_cut_to_fit(self, table: Slot) -> bool:
        """If the table has no more positions than the batch, the width is fixed, and they count from the end."""
        tape, length = self._tape.up_to([table]), self._padding.feed.grid[self._padding.axis]
        wholes = [slot for entry in tape.entries for slot in entry.inputs if tape.is_state_slot(slot)]
        if table not in self._tape.shared(from_weights):  # it is computed for any length
            return True
        return any(max(slot.shape[:-1], default=0) > length + 1 for slot in wholes)

    def _hidden_end(self) -> PaddingFault | None:
        padding = self._padding
        echoes = [echo for echo in self._tape.shared(echoes_of) if echo.feed is padding.feed and echo.offset == 1]
        if not echoes or not padding.trailing.any() or padding.feed.feature_axis is not None:
            return None
        lesson = echoes[0].lesson
        if lesson.targets is None or (lesson.targets == int(padding.filler[0])).any():
            return None
        if not padding.has_end_token and not self._texts_end_in_filler():
            return None
        targets = self._lessons.targets_of(lesson)
        masking = targets and last_call_on(self._tape, targets, _MASKING, {"getitem"})
        rows = padding.feed.grid[1 - padding.axis]
        fault = self._fault(PaddingEffect.HIDES_END, masking or lesson.loss, 0.0, rows, int(lesson.counts.sum()))
        return replace(fault, other_line=lesson.loss.where.site)

    def _texts_end_in_filler(self) -> bool:
        """Whether they did so before they were padded."""
        tape, slot = self._tape, self._padding.feed.slot
        for source in [slot] if slot.held is not None else tape.up_to([slot]).inputs:
            if (past := tape.past_of(source)) is not None:
                padders = [entry for entry in past.entries if entry.name in ("pad", "pad_sequence")]
                texts = [text for entry in padders for text in entry.inputs if len(text.shape) == 1 and text.shape[0]]
                ends = [int(past.value(text)[-1]) == int(self._padding.filler[0]) for text in texts]
                if 2 * sum(ends) > len(ends):
                    return True
        return False


def _change(base: Tensor, other: Tensor) -> float:
    """Relative to the largest value, or 0 if it is only rounding."""
    change, size = read([size_of_change(base, other).max(), base.float().abs().max()])
    return change / (size or 1.0) if is_real_change(change, change, base.float()) else 0.0


def _second(pair: tuple[Slot, float]) -> float:
    return pair[1]
