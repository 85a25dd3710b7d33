"""Plans the changes to a taped forward pass, runs them together, and reads off which predictions they reached."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.experiments.future import FutureChange
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.samples import SampleChange
from gradtrace_cli.experiments.selections import Selections
from gradtrace_cli.experiments.tape import Entry, Slot, is_real_change, leading_to, replay, size_of_change
from gradtrace_cli.experiments.targets import Alignment, align
from gradtrace_cli.model import operations
from gradtrace_cli.model.experiments import FutureTrial, Leak, SampleTrial, Unchecked
from gradtrace_cli.model.trace import Shape, Site

_MOST_LOSSES = 4
_MOST_INPUTS = 3
_CHEAP = 1 << 24  # elements in all the results; up to here, the other inputs are tried too
_DRAWS = ("randn_like", "randn", "normal")


@dataclass
class Prediction:
    slot: Slot
    loss: Entry | None = None
    target: Tensor | None = None


@dataclass
class _TimeTest:
    prediction: Prediction
    alignment: Alignment
    changes: list[FutureChange]


class LeakSearch:
    def __init__(
        self,
        entries: list[Entry],
        predictions: list[Prediction],
        selections: Selections,
        is_state: Callable[[Tensor], bool],
        built_at: Callable[[nn.Module | None], Site | None],
    ) -> None:
        """`is_state` tells a module's own tensors, such as masks and tables, from the data."""
        self._predictions, self._selections, self._built_at = predictions[-_MOST_LOSSES:], selections, built_at
        self._entries = leading_to(entries, [prediction.slot for prediction in self._predictions])
        held = dict.fromkeys(slot for entry in self._entries for slot in entry.inputs)
        self._inputs = [
            (slot, slot.held)
            for slot in held
            if slot.held is not None and slot.held.dim() and slot.held.grad_fn is None and not is_state(slot.held)
            if slot.held.numel() > 1
            and slot.held.dtype is not torch.bool
            and bool((slot.held != slot.held.flatten()[0]).any())
        ][:_MOST_INPUTS]

    def run(self) -> Iterator[SampleTrial | FutureTrial | Unchecked]:
        if not self._inputs:
            raise CannotRun("no input of the model was found")
        time_tests = list(self._time_tests())
        sample_changes = self._sample_changes(time_tests)
        variants: list[Any] = [*sample_changes, *(change for test in time_tests for change in test.changes)]
        base, *runs = replay(self._entries, variants, {p.slot for p in self._predictions}) if variants else [{}]
        results = dict(zip(variants, runs, strict=True))
        yield self._sample_verdict(sample_changes, base, results)
        trials = [self._future_verdict(test, base, results) for test in time_tests]
        # An encoder may rightly see the whole target, as in a copy task, as long as the decoder's input does not leak.
        if any(test.alignment.is_shifted for test in time_tests) or any(trial.leak for trial in trials):
            yield trials[-1] if all(trial.leak for trial in trials) else FutureTrial(None)
        else:
            yield Unchecked("future_leak", "the targets are not the inputs that follow")

    def _time_tests(self) -> Iterator[_TimeTest]:
        for slot, tensor in self._inputs:
            for prediction in self._predictions:
                target = prediction.target
                alignment = None if target is None else align(tensor, target, self._selections.of(target))
                if alignment is None:
                    continue
                times = [time for time in alignment.times.unique().tolist() if 0 < time < tensor.shape[alignment.axis]]
                # Two in a row, since pooling by two looks ahead at every other position only.
                starts = times[len(times) // 2 :][:2]
                if starts and alignment.is_shifted:
                    changes = [FutureChange(slot, tensor, alignment.axis, start) for start in starts]
                    yield _TimeTest(prediction, alignment, changes)
                elif starts:
                    yield _TimeTest(
                        prediction, alignment, [FutureChange(slot, tensor, alignment.axis, starts[0], starts[0] + 1)]
                    )
                break

    def _sample_changes(self, time_tests: list[_TimeTest]) -> list[SampleChange]:
        slot, tensor = self._inputs[0]
        slot, tensor = self._before_reshaping(slot, tensor)
        rank = tensor.dim() - tensor.is_floating_point()  # less the axis of features
        times = [
            test.alignment.axis
            for test in time_tests
            if test.changes[0].changed_input[0] is slot and test.alignment.is_shifted
        ]
        if self._selections.starts_with_samples(tensor) and 0 not in times:
            axes = [0]
        else:
            axes = [axis for axis in range(max(1, min(rank, 2))) if axis not in times]
        shapes = [prediction.slot.shape for prediction in self._predictions]
        axes = [
            a for a in axes if tensor.shape[a] > 1 and any(_has_rows_for(shape, tensor.shape[a]) for shape in shapes)
        ]
        if tensor.shape[0] == 1:
            return []
        has_sequences = rank > 1
        changes = [SampleChange(slot, tensor, axis, has_sequences) for axis in axes]
        if axes == [0] and sum(math.prod(made.shape) for entry in self._entries for made in entry.outputs) < _CHEAP:
            others = [(other, held) for other, held in self._inputs[1:] if len(held) == len(tensor) and held.dim() > 1]
            others = [(other, held) for other, held in others if self._is_like_first(held, tensor)]
            changes += [
                SampleChange(other, held, 0, held.dim() - held.is_floating_point() > 1) for other, held in others
            ]
        return changes

    def _is_like_first(self, other: Tensor, first: Tensor) -> bool:
        """A table of positions is as long as the batch only by chance, and then so is another of the input's axes."""
        return first.shape.count(len(first)) == 1 and other.shape.count(len(first)) == 1

    def _before_reshaping(self, slot: Slot, tensor: Tensor) -> tuple[Slot, Tensor]:
        """If the input was reshaped where a transpose was meant, the samples are those of the tensor before that."""
        link = self._selections.of(tensor)
        if link is None or link.call.operation.name not in operations.RESHAPES:
            return slot, tensor
        sizes = [[length for length in found.shape if length > 1] for found in (link.source, tensor)]
        if sizes[0] == sizes[1] or sorted(sizes[0]) != sorted(sizes[1]):
            return slot, tensor
        source, call = Slot(tuple(link.source.shape), link.source), link.call
        arguments = ((source, *call.args[1:]), call.kwargs)
        self._entries.insert(
            0, Entry(call.operation, call.function, arguments, [source], [slot], [], call.origin.where, None, None)
        )
        return source, link.source

    def _sample_verdict(
        self, changes: list[SampleChange], base: dict[Slot, Tensor], results: dict[Any, dict[Slot, Tensor]]
    ) -> SampleTrial | Unchecked:
        if not changes:
            return Unchecked("sample_leak", "there is no batch with a prediction for each sample")
        leaks, clean_inputs = [], set()
        for change in changes:
            slots = [p.slot for p in self._predictions if _has_rows_for(p.slot.shape, change.size)]
            verdicts = [change.verdict(slot, base[slot], results[change][slot]) for slot in slots]
            found = next((verdict for verdict in verdicts if isinstance(verdict, tuple)), None)
            if found is not None:
                leak = self._leak(*found, change.axis, change.size, change.index)
                leaks.append((change, replace(leak, looks_meant=change.looks_meant(found[0]))))
            elif any(verdicts):
                clean_inputs.add(change.changed_input[0])
        # Of two axes that could be the batch, one that keeps apart is it.
        leaks = [(change, leak) for change, leak in leaks if change.changed_input[0] not in clean_inputs]
        if leaks and (leaks[0][0] is changes[0] or leaks[0][0].changed_input[0] is not changes[0].changed_input[0]):
            return SampleTrial(leaks[0][1])
        met_at = changes[0].met_at
        if clean_inputs or met_at is None:
            return SampleTrial(None)
        return Unchecked(
            "sample_leak", f"the rows meet in {met_at.name} at {met_at.where.site.location}, which looks meant"
        )

    def _future_verdict(
        self, test: _TimeTest, base: dict[Slot, Tensor], results: dict[Any, dict[Slot, Tensor]]
    ) -> FutureTrial:
        slot, loss, times = test.prediction.slot, test.prediction.loss, test.alignment.times
        assert loss is not None
        for change in test.changes:
            by_target = _for_each_target(size_of_change(base[slot], results[change][slot]), times.shape)
            if by_target is None:
                continue
            before, at, after = (
                float((by_target * part).max())
                for part in ((times >= 0) & (times < change.start), times == change.start, times > change.start)
            )
            place = (change.axis, change.size, change.start)
            if test.alignment.is_shifted and is_real_change(max(before, at), after, base[slot]):
                culprit = change.culprits.get(slot, loss)
                leak = self._leak(culprit, max(before, at), after, *place)
                return FutureTrial(replace(leak, mask_at=self._mask_of(culprit), looks_meant=self._autoencodes(change)))
            is_causal = not is_real_change(before, at, base[slot]) and is_real_change(after, at, base[slot])
            if not test.alignment.is_shifted and is_causal and is_real_change(at, after, base[slot]):
                return FutureTrial(self._leak(loss, at, after, *place), unshifted=True)
        return FutureTrial(None)

    def _leak(self, entry: Entry, change: float, own_change: float, axis: int, size: int, position: int) -> Leak:
        return Leak(
            entry.name, entry.where.site, self._built_at(entry.module), change, own_change, axis, size, position
        )

    def _mask_of(self, culprit: Entry) -> Site | None:
        """Where the square constant that an operation takes was made."""
        masks = [s for s in culprit.inputs if not s.learns and len(s.shape) > 1 and s.shape[-1] == s.shape[-2] > 1]
        makers = leading_to(self._entries, masks[:1])
        return makers[0].where.site if makers else None

    def _autoencodes(self, change: FutureChange) -> str | None:
        """A sequence autoencoder reads the whole input once to encode it, and then again to decode it."""
        data, readers = {change.changed_input[0].owner}, 0
        for entry in self._entries:
            if any(slot.owner in data for slot in entry.inputs):
                readers += entry.name in operations.LOOKUPS | operations.RECURRENT_LAYERS
                data.update(slot.owner for slot in entry.outputs if not slot.learns)
        draws = any(entry.name in _DRAWS for entry in self._entries)
        return "the input is also encoded as a whole, as in an autoencoder" if readers > 1 or draws else None


def _has_rows_for(shape: Shape, count: int) -> bool:
    """Whether a prediction has an axis of samples, alone or merged with what follows it."""
    return count in shape[:2] or (bool(shape) and shape[0] % count == 0)


def _for_each_target(change: Tensor, shape: torch.Size) -> Tensor | None:
    """The largest change among the scores that belong to each element of the target."""
    if change.shape == shape:
        return change
    for axis in (1, -1):
        if change.dim() > 1 and change.amax(axis).squeeze().shape == tuple(length for length in shape if length > 1):
            return change.amax(axis).reshape(shape)
    return None
