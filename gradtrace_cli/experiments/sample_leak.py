"""Changes one sample of a batch, and sees whether the predictions for the others change.

Samples are often meant to meet: in batch statistics, along a graph's edges, in a matrix of similarities. The change is
taken back out after each such operation, so what arrives has come through one that is more likely a slip.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from gradtrace_cli.experiments.batch_statistics import whole_batch_statistics
from gradtrace_cli.experiments.entries import Slot, TapeEntry
from gradtrace_cli.experiments.experiment import Experiment
from gradtrace_cli.experiments.following import Reached, replay_following
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.leaks import (
    InputSwap,
    LeakSearch,
    along_each_axis,
    changed_elements,
    indices_in,
    is_real_change,
    size_of_change,
)
from gradtrace_cli.experiments.tape import Tape, Values
from gradtrace_cli.model import operations
from gradtrace_cli.model.experiments import Leak, SampleTrial
from gradtrace_cli.model.trace import Shape
from gradtrace_cli.numerics.transfers import on_host

_ALONG_AN_AXIS = operations.SOFTMAXES | {"softmin", "gumbel_softmax", "normalize", "layer_norm", "rms_norm"}
_SEQUENCE_LAYERS = operations.RECURRENT_LAYERS | operations.ATTENTION_LAYERS
_JOINING = operations.ADDITIONS | operations.SCALINGS | {"cat"}
_CHEAP = 1 << 24  # elements in all the results; up to here, the other inputs are tried too


class OneSampleChanged(Experiment):
    """The experiment that finds predictions which depend on the inputs of other samples."""

    provides = (SampleTrial,)

    def __init__(self, tape: Tape) -> None:
        self._search = search = tape.shared(LeakSearch)
        super().__init__(search.tape)
        self._changes = self._plan(*self._before_reshaping(*search.inputs[0]))
        if self.tape is search.tape:
            search.planned += self._changes

    def run(self) -> Iterator[SampleTrial]:
        if not self._changes:
            raise CannotRun("there is no batch with a prediction for each sample")
        first = self._changes[0]
        leaks, clean_inputs = self._leaks_and_clean_inputs()
        # Of two axes that could be the batch, one that keeps apart is it.
        leaks = [(change, leak) for change, leak in leaks if change.slot not in clean_inputs]
        if leaks and (leaks[0][0] is first or leaks[0][0].slot is not first.slot):
            yield SampleTrial(leaks[0][1])
        elif clean_inputs:
            yield SampleTrial(None)
        elif first.met_at is None:
            raise CannotRun("changing a sample did not change its prediction")
        else:
            met_at = first.met_at
            raise CannotRun(
                f"the samples are combined by {met_at.name} at {met_at.where.site.location}, which looks deliberate"
            )

    def _before_reshaping(self, slot: Slot, tensor: Tensor) -> tuple[Slot, Tensor]:
        """If the input was reshaped where a transpose was meant, the samples are those of the tensor before that.

        The reshape is then put at the start of this experiment's own tape.
        """
        link = self.tape.selections.of(tensor)
        if link is None or link.call.operation.name not in operations.RESHAPES:
            return slot, tensor
        sizes = [[length for length in found.shape if length > 1] for found in (link.source, tensor)]
        if sizes[0] == sizes[1] or sorted(sizes[0]) != sorted(sizes[1]):
            return slot, tensor
        source, call = Slot(tuple(link.source.shape), link.source), link.call
        arguments = ((source, *call.args[1:]), call.kwargs)
        reshape = TapeEntry(
            call.operation, call.function, arguments, [source], [slot], [], call.origin.where, None, None
        )
        self.tape = replace(self.tape, entries=[reshape, *self.tape.entries])
        return source, link.source

    def _plan(self, slot: Slot, tensor: Tensor) -> list[SampleChange]:
        if len(tensor) == 1:
            return []
        axes = [axis for axis in self._possible_batch_axes(slot, tensor) if self._is_predicted(tensor.shape[axis])]
        changes = [SampleChange(slot, tensor, axis) for axis in axes]
        if axes == [0] and self.tape.selections.starts_with_samples(tensor):  # and not, say, the nodes of a graph
            changes[0].suspects = whole_batch_statistics(self.tape, len(tensor))
        if axes == [0] and self._is_cheap():
            others = self._search.inputs[1:]
            changes += [SampleChange(other, held, 0) for other, held in others if _has_same_batch(held, tensor)]
        return changes

    def _possible_batch_axes(self, slot: Slot, tensor: Tensor) -> list[int]:
        times = [time.alignment.axis for time in self._search.time_axes if time.slot is slot]
        if self.tape.selections.starts_with_samples(tensor) and 0 not in times:
            return [0]
        leading = (0, 1) if _has_sequences(tensor) else (0,)
        return [axis for axis in leading if axis not in times]

    def _is_predicted(self, count: int) -> bool:
        return count > 1 and bool(self._predictions_for(count))

    def _predictions_for(self, count: int) -> list[Slot]:
        """Those that have an axis of so many samples."""
        return [slot for slot in self.tape.ends if _has_rows_for(slot.shape, count)]

    def _is_cheap(self) -> bool:
        return sum(math.prod(made.shape) for entry in self.tape.entries for made in entry.outputs) < _CHEAP

    def _results(self) -> list[tuple[Values, Values]]:
        if self.tape is self._search.tape:
            return [self._search.results(change) for change in self._changes]
        base, *runs = replay_following(self.tape, self._changes)
        return [(base, run) for run in runs]

    def _leaks_and_clean_inputs(self) -> tuple[list[tuple[SampleChange, Leak]], set[Slot]]:
        """An input is clean if a change of it reached its own sample's predictions and no others."""
        leaks, clean_inputs = [], set()
        for change, (base, other) in zip(self._changes, self._results(), strict=True):
            verdicts = [change.verdict(slot, base[slot], other[slot]) for slot in self._predictions_for(change.size)]
            found = next((verdict for verdict in verdicts if isinstance(verdict, tuple)), None)
            if found is not None:
                culprit, largest, own = found
                leak = self._search.leak(culprit, change, largest, own)
                leaks.append((change, replace(leak, looks_meant=change.looks_meant(culprit))))
            elif any(verdicts):
                clean_inputs.add(change.slot)
        return leaks, clean_inputs


def _has_sequences(tensor: Tensor) -> bool:
    """Whether each sample has an axis of its own, features aside, that a sequence layer could run along."""
    return tensor.dim() > (2 if tensor.is_floating_point() else 1)


def _has_same_batch(other: Tensor, first: Tensor) -> bool:
    """A table of positions is as long as the batch only by chance, and then so is another of the input's axes."""
    size = len(first)
    return other.dim() > 1 and len(other) == size and first.shape.count(size) == other.shape.count(size) == 1


def _has_rows_for(shape: Shape, count: int) -> bool:
    """Whether a prediction has an axis of samples, alone or merged with what follows it."""
    return count in shape[:2] or (bool(shape) and shape[0] % count == 0)


class SampleChange(InputSwap):
    """A change of one sample of an input, which names the operation that carries it to other samples."""

    def __init__(self, slot: Slot, tensor: Tensor, axis: int) -> None:
        index = (tensor.shape[axis] - 1) // 2  # not the last, which a recurrence would pass on to none
        super().__init__(slot, tensor, axis, index, index + 1)
        self.suspects: set[TapeEntry] = set()  # statistics that are slips, unless the samples have met already
        self._has_sequences = _has_sequences(tensor)

    def start_over(self) -> None:
        super().start_over()
        self.met_at: TapeEntry | None = None  # the first operation at which samples are meant to meet
        self._kept_apart: set[str] = set()  # the kinds of sequence layer that somewhere left the samples alone

    def follow(self, reached: Reached) -> bool:
        entry, slot, earlier = reached.entry, reached.slot, self.culprit_behind(reached)
        if self._is_apart(reached.facts, exact=earlier is not None or self._must_keep_its_axis(entry, slot)):
            self.culprits.pop(slot, None)
            self._kept_apart.add(entry.name)
        elif earlier is not None or self._is_slip(entry, slot, reached.sources):
            self.culprits[slot] = earlier or entry
        elif entry not in self.without_batch_statistics:
            self.met_at = self.met_at or entry
            return False
        return True

    def verdict(self, slot: Slot, base: Tensor, other: Tensor) -> tuple[TapeEntry, float, float] | bool:
        """For a leak: its operation, and how much the others and the sample itself changed. Otherwise, whether the
        change arrived at all."""
        mask, culprit = changed_elements(base, other), self.culprits.get(slot)
        if culprit is None:
            return bool(mask.any())
        differs, *by_axis = on_host([mask.any(), *along_each_axis(mask)])
        if not differs or self._is_apart(by_axis, exact=self.size in base.shape):
            return bool(differs)
        axis = base.shape.index(self.size) if self.size in base.shape else 0
        by_sample = size_of_change(base, other).movedim(axis, 0).reshape(self.size, -1).amax(1).tolist()
        own = by_sample.pop(self.start)
        return (culprit, max(by_sample), own) if is_real_change(max(by_sample), own, base) else True

    def looks_meant(self, culprit: TapeEntry) -> str | None:
        if culprit.name in _SEQUENCE_LAYERS and culprit.name in self._kept_apart:
            return "another layer of the same kind runs along the other axis"
        if culprit.name in _ALONG_AN_AXIS and math.prod(culprit.outputs[0].shape) == self.size:
            return "it has one score for each sample, as in a ranking"
        return None

    def _is_apart(self, by_axis: list[Tensor], exact: bool) -> bool:
        """Whether the changed elements lie at the sample's own index of some axis. Unless `exact`, that axis may be
        the batch merged with others, as in a view of shape (batch * time, width)."""
        for changed in by_axis:
            length = len(changed)
            if length == self.size or (not exact and length % self.size == 0):
                indices = indices_in(changed)
                merged = length // self.size
                strides = (stride for stride in range(1, merged + 1) if merged % stride == 0)
                if any(all(index // stride % self.size == self.start for index in indices) for stride in strides):
                    return True
        return False

    def _must_keep_its_axis(self, entry: TapeEntry, slot: Slot) -> bool:
        """A reshape whose result has an axis of the batch's size is taken to have the samples along it."""
        if entry.name not in operations.RESHAPES:
            return False
        return slot.shape.count(self.size) >= max(1, entry.inputs[0].shape.count(self.size))

    def _is_slip(self, entry: TapeEntry, slot: Slot, sources: list[Slot]) -> bool:
        shape = sources[0].shape
        if entry in self.suspects:
            return self.met_at is None
        if entry.name in _SEQUENCE_LAYERS:
            # With a batch of one, the rows were made a sequence on purpose: a set, or the sentences of a document.
            is_batched = shape[0] > 1 if len(shape) == 4 else len(shape) == 3 and min(shape[:2]) > 1
            return self._has_sequences and is_batched
        if entry.name in _JOINING:  # two orders of the same merged axis, as from repeat and repeat_interleave
            return (
                len(sources) > 1 and shape[:1] == slot.shape[:1] == sources[1].shape[:1] and self.size not in slot.shape
            )
        return entry.name in _ALONG_AN_AXIS or self._must_keep_its_axis(entry, slot)
