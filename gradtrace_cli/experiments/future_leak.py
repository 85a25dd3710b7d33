"""Changes the later inputs of a sequence, and sees whether the predictions that come before them change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradtrace_cli.experiments.entries import Slot, TapeEntry, leading_to
from gradtrace_cli.experiments.experiment import Experiment
from gradtrace_cli.experiments.following import Reached
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.leaks import InputSwap, LeakSearch, TimeAxis, indices_in, is_real_change, size_of_change
from gradtrace_cli.experiments.tape import Tape
from gradtrace_cli.model import operations
from gradtrace_cli.model.experiments import FutureTrial
from gradtrace_cli.model.trace import Site
from gradtrace_cli.numerics.arithmetic import read

_MASKING = {"masked_fill", "where", "tril", "triu"}
_STATISTICS = {"mean", "std", "var", "var_mean", "std_mean", "sum", "amax", "amin", "max", "min", "norm"}
_SCORES = {"matmul", "bmm", "baddbmm", "einsum"}
_DRAWS = ("randn_like", "randn", "normal")


class LaterInputsChanged(Experiment):
    """The experiment that finds predictions which depend on the inputs that they are to predict."""

    provides = (FutureTrial,)

    def __init__(self, tape: Tape) -> None:
        self._search = search = tape.shared(LeakSearch)
        super().__init__(search.tape)
        self._tests = [(time, _changes_along(time)) for time in search.time_axes]
        search.planned += [change for _, changes in self._tests for change in changes]

    def run(self) -> Iterator[FutureTrial]:
        trials = [self._trial(time, changes) for time, changes in self._tests]
        if not trials:
            raise CannotRun("the targets are not the model's own later inputs")
        # An encoder may rightly see the whole target, as in a copy task, as long as the decoder's input does not leak.
        yield trials[-1] if all(trial.leak for trial in trials) else FutureTrial(None)

    def _trial(self, time: TimeAxis, changes: list[FutureChange]) -> FutureTrial:
        slot, loss, times = time.prediction.slot, time.prediction.loss, time.alignment.times
        assert loss is not None
        for change in changes:
            base, other = (values[slot] for values in self._search.results(change))
            by_target = _for_each_target(size_of_change(base, other), times.shape)
            if by_target is None:
                continue
            parts = (times >= 0) & (times < change.start), times == change.start, times > change.start
            before, at, after = read((by_target * part).max() for part in parts)
            if is_real_change(max(before, at), after, base):
                culprit = change.culprits.get(slot, loss)
                leak = self._search.leak(culprit, change, max(before, at), after)
                return FutureTrial(replace(leak, mask_at=self._mask_of(culprit), looks_meant=self._autoencodes(change)))
        return FutureTrial(None)

    def _mask_of(self, culprit: TapeEntry) -> Site | None:
        """Where the square constant that an operation takes was made."""
        masks = [s for s in culprit.inputs if not s.learns and len(s.shape) > 1 and s.shape[-1] == s.shape[-2] > 1]
        makers = leading_to(self.tape.entries, masks[:1])
        return makers[0].where.site if makers else None

    def _autoencodes(self, change: FutureChange) -> str | None:
        """A sequence autoencoder reads the whole input once to encode it, and then again to decode it."""
        data, readers = {change.slot.owner}, 0
        for entry in self.tape.entries:
            if any(slot.owner in data for slot in entry.inputs):
                readers += entry.name in operations.LOOKUPS | operations.RECURRENT_LAYERS
                data.update(slot.owner for slot in entry.outputs if not slot.learns)
        draws = any(entry.name in _DRAWS for entry in self.tape.entries)
        return "the input is also encoded as a whole, as in an autoencoder" if readers > 1 or draws else None


def _changes_along(time: TimeAxis) -> list[FutureChange]:
    return [FutureChange(time.slot, time.tensor, time.alignment.axis, start, None) for start in time.starts]


def _for_each_target(change: Tensor, shape: torch.Size) -> Tensor | None:
    """The largest change among the scores that belong to each element of the target."""
    if change.shape == shape:
        return change
    for axis in (1, -1):
        if change.dim() > 1 and change.amax(axis).squeeze().shape == tuple(length for length in shape if length > 1):
            return change.amax(axis).reshape(shape)
    return None


class FutureChange(InputSwap):
    """A change of the later positions of an input, which names the operation that carries it to earlier ones."""

    def __init__(self, slot: Slot, tensor: Tensor, axis: int, start: int, stop: int | None) -> None:
        super().__init__(slot, tensor, axis, start, stop)
        self._batch = next((length for at, length in enumerate(tensor.shape) if at != axis), 1)

    def ends_at(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> bool:
        return super().ends_at(entry, slot, base, other) or self._is_of_whole_batch(entry, slot)

    def follow(self, reached: Reached) -> bool:
        entry, slot, earlier = reached.entry, reached.slot, self.culprit_behind(reached)
        if entry.name == "pad" and earlier is not None:  # it moves the positions, and hides none
            self.culprits[slot] = earlier
        elif self._spares_the_past(reached.facts):
            self.culprits.pop(slot, None)  # scores look ahead until they are masked, and padding until it is cut off
        elif earlier is None or _takes_the_blame(entry, earlier, reached.sources):
            self.culprits[slot] = entry
        else:
            self.culprits[slot] = earlier
        return True

    def _is_of_whole_batch(self, entry: TapeEntry, slot: Slot) -> bool:
        """Whether a result is a statistic that has no axis of samples left."""
        return entry.name in _STATISTICS and self._batch > 1 and not any(n % self._batch == 0 for n in slot.shape)

    def _spares_the_past(self, by_axis: list[Tensor]) -> bool:
        """Only for naming the operation: whether some axis looks like time, with nothing changed before the start."""
        is_scores = len(by_axis) > 2 and len(by_axis[-2]) == len(by_axis[-1]) == self.size
        for changed in [by_axis[-2]] if is_scores else by_axis:
            length, indices = len(changed), indices_in(changed)
            if length > self.size and length % self.size == 0:  # merged with the batch, in either order
                merged = length // self.size
                first = max(min(index % self.size for index in indices), indices[0] // merged)
            else:  # padded, or thinned out
                first = indices[0] * max(1, round(self.size / length))
            if first >= self.start:
                return True
        return False


def _takes_the_blame(entry: TapeEntry, earlier: TapeEntry, sources: list[Slot]) -> bool:
    """All scores of an attention look ahead. The fault is with the mask that follows, or the softmax that has none."""
    is_mask = entry.name in _MASKING or (
        entry.name in ("add", "mul")
        and any(
            slot not in sources and len(slot.shape) > 1 and slot.shape[-1] == slot.shape[-2] > 1
            for slot in entry.inputs
        )
    )
    if earlier.name in _SCORES:
        return is_mask or entry.name in operations.SOFTMAXES
    return is_mask and earlier.name in operations.SOFTMAXES
