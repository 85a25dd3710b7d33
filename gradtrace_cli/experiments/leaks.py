"""What the two searches for leaks share: their inputs and predictions, one replay, and measures of a change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtrace_cli.experiments.alignment import Alignment, align
from gradtrace_cli.experiments.entries import Slot, TapeEntry
from gradtrace_cli.experiments.following import Followed, Reached, replay_following
from gradtrace_cli.experiments.fused_heads import fused_predictions
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.tape import Prediction, Tape, Values
from gradtrace_cli.model import operations
from gradtrace_cli.model.experiments import Leak

_MOST_LOSSES = 4
_MOST_INPUTS = 3
_MOST_MASKS = 8


class InputSwap(Followed):
    """A change of some indices along one axis of an input. Its facts about a result are those of `along_each_axis`."""

    def __init__(self, slot: Slot, tensor: Tensor, axis: int, start: int, stop: int | None) -> None:
        self.slot, self.axis, self.size, self.start = slot, axis, tensor.shape[axis], start
        self._value = _swapped(tensor, axis, slice(start, stop))
        self._first_mask = tensor != self._value
        super().__init__(slot.owner)

    def start_over(self) -> None:
        super().start_over()
        # Which elements have changed, for the last few results. A normalisation follows its input closely.
        self._masks = {self.slot: self._first_mask}
        self.without_batch_statistics: set[TapeEntry] = set()  # the batch norms whose spreading was taken back

    def starting_values(self) -> Mapping[Slot, Tensor]:
        return {self.slot: self._value}

    def ends_at(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> bool:
        return base.shape != other.shape  # the shape depends on the data, so no element has a counterpart

    def observe(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> tuple[Tensor, list[Tensor]]:
        mask = changed_elements(base, other)
        differs = mask.any()
        if _takes_batch_statistics(entry) and entry.inputs[0] in self._masks:
            self.without_batch_statistics.add(entry)
            mask = self._masks[entry.inputs[0]]
            other = torch.where(mask, other, base)
        self._masks[slot] = mask
        if len(self._masks) > _MOST_MASKS:
            del self._masks[next(iter(self._masks))]
        return other, [differs, *along_each_axis(mask)]

    def judge(self, reached: Reached) -> bool:
        return not reached.differs or self.follow(reached)

    def follow(self, reached: Reached) -> bool:
        """As `judge`, for a result that differs."""
        raise NotImplementedError


def _takes_batch_statistics(entry: TapeEntry) -> bool:
    return entry.name in operations.BATCH_NORMS and entry.arguments[1].get("training", True)


@dataclass
class TimeAxis:
    """An input along one of whose axes the targets of a prediction lie."""

    slot: Slot
    tensor: Tensor
    prediction: Prediction
    alignment: Alignment
    starts: list[int]  # the positions from which to change it


class LeakSearch:
    """The part of a tape that lies between the inputs and the predictions. It replays all planned changes at once."""

    def __init__(self, whole: Tape) -> None:
        self.predictions = fused_predictions(whole) or whole.predictions[-_MOST_LOSSES:]
        self.tape = whole.up_to(prediction.slot for prediction in self.predictions)
        self.inputs = [(slot, slot.held) for slot in self.tape.inputs[:_MOST_INPUTS] if slot.held is not None]
        if not self.inputs:
            raise CannotRun("no input of the model was found")
        self.time_axes = list(self._time_axes())
        self.planned: list[InputSwap] = []
        self._results: list[Values] | Exception | None = None

    def results(self, change: InputSwap) -> tuple[Values, Values]:
        """The predictions of the unchanged run, and of the run with one of the planned changes."""
        if self._results is None:
            try:
                self._results = replay_following(self.tape, self.planned)
            except Exception as error:  # kept, since changes that have been partly followed cannot be run again
                self._results = error
        if isinstance(self._results, Exception):
            raise self._results
        return self._results[0], self._results[1 + self.planned.index(change)]

    def leak(self, entry: TapeEntry, swap: InputSwap, change: float, own_change: float) -> Leak:
        built_at = self.tape.built_at(entry.module)
        return Leak(entry.name, entry.where.site, built_at, change, own_change, swap.axis, swap.size, swap.start)

    def _time_axes(self) -> Iterator[TimeAxis]:
        for slot, tensor in self.inputs:
            for prediction in self.predictions:
                target = prediction.target
                alignment = None if target is None else align(tensor, target, self.tape.selections.of(target))
                if alignment is None:
                    continue
                times = [
                    time for time in alignment.times.cpu().unique().tolist() if 0 < time < tensor.shape[alignment.axis]
                ]
                # Two in a row, since pooling by two looks ahead at every other position only.
                if starts := times[len(times) // 2 :][:2]:
                    yield TimeAxis(slot, tensor, prediction, alignment, starts)
                break


def changed_elements(base: Tensor, other: Tensor) -> Tensor:
    """What is tiny beside the largest difference is only rounding."""
    if not base.is_floating_point() or not base.numel():
        return base != other
    change = size_of_change(base, other)
    return change > 1e-5 * change.max()


def size_of_change(base: Tensor, other: Tensor) -> Tensor:
    """A masked score is -inf in both runs, which is no change."""
    return (other.float() - base.float()).abs_().nan_to_num_(0.0, 0.0)


def is_real_change(change: float, own_change: float, base: Tensor) -> bool:
    if change <= 1e-4 * own_change:  # which is usual, and spares a wait for the device
        return False
    rounding = 8 * torch.finfo(base.dtype).eps * float(base.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return change > rounding


def along_each_axis(mask: Tensor) -> list[Tensor]:
    """For each axis, whether anything has changed at each of its indices."""
    others = ([other for other in range(mask.dim()) if other != axis] for axis in range(mask.dim()))
    return [mask.amax(axes) if axes else mask for axes in others]


def indices_in(changed: Tensor) -> list[int]:
    return changed.nonzero().flatten().tolist()


def _swapped(tensor: Tensor, axis: int, part: slice) -> Tensor:
    """With part of an axis given the values from elsewhere along it, which are sure to be valid there."""
    tensor, index = tensor.detach(), (slice(None),) * axis + (part,)
    for shift in range(1, tensor.shape[axis]):
        result = tensor.clone()
        result[index] = tensor.roll(shift, axis)[index]
        if not torch.equal(result.select(axis, part.start), tensor.select(axis, part.start)):
            return result
    raise CannotRun("the input is the same all along its axis")
