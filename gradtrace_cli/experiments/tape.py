"""A forward pass as a list of torch calls, which can be run again with an input, a weight or a call changed.

    usual, changed = tape.replay(Replace({slot: value}))    # the values at `tape.ends`, by slot
    usual, changed = tape.gradients(ReplaceCall(entry, f))  # the gradients of `tape.weights`, by slot
    tape.up_to([slot]).replay()                             # the value of any other slot

None of the user's code runs again, custom Functions aside, so it has no side effects to undo. All runs draw the same
random numbers as each other, which are not those that the script drew: compare a run with the unchanged one beside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradtrace_cli.experiments.changes import Change
from gradtrace_cli.experiments.entries import Slot, TapeEntry, leading_to, substituted
from gradtrace_cli.experiments.isolation import CannotRun, copied, isolated, seed_everything
from gradtrace_cli.experiments.selections import Selections
from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Site
from gradtrace_cli.torch_compat.engine import BackwardCall

T = TypeVar("T")
Values = dict[Slot, Tensor]

_ALWAYS_COPIED = 1 << 20  # elements; an operation may write to a buffer without saying so in its name


@dataclass
class Prediction:
    """A result of the model's, with the entry that compares it with a target, if there is one."""

    slot: Slot
    loss: TapeEntry | None = None
    target: Tensor | None = None


@dataclass
class Tape:
    """The torch calls that lead to some tensors, in the order in which they ran."""

    entries: list[TapeEntry]
    ends: list[Slot]  # at first, the roots of the backward call: usually one loss
    model_outputs: list[Slot]
    selections: Selections  # how the batch and the targets were picked out of the data
    is_state: Callable[[Tensor], bool]  # tells a module's own tensors, such as weights, masks and tables, from the data
    built_at: Callable[[nn.Module | None], Site | None]  # of one of torch's layers, such as an entry's `module`
    _shared: dict[object, Any] = field(default_factory=dict, init=False)

    @cached_property
    def inputs(self) -> list[Slot]:
        """The data, targets included, in the order of first use. Masks and constant tensors are left out."""
        return [slot for slot in self._used if slot.held is not None and self._is_data(slot.held)]

    @cached_property
    def weights(self) -> list[Slot]:
        """The parameters and other optimized tensors that require grad."""
        return [slot for slot in self._used if slot.held is not None and slot.learns and self.is_state(slot.held)]

    @cached_property
    def predictions(self) -> list[Prediction]:
        """What the losses take, or failing that what is last compared with data, or what the model returned."""
        compared = [entry for entry in self.entries if entry.constants and any(slot.learns for slot in entry.inputs)]
        losses = [entry for entry in compared if operations.is_loss(entry.name)] or compared[-1:]
        if losses:
            return [_prediction_of(loss) for loss in losses]
        returned = [slot for slot in self.model_outputs if slot in self._used]
        if not returned:
            raise CannotRun("no prediction was found")
        return [Prediction(returned[-1])]

    def up_to(self, ends: Iterable[Slot]) -> Tape:
        """The part of the tape that some slots depend on."""
        ends = list(ends)
        return replace(self, entries=leading_to(self.entries, ends), ends=ends)

    def replay(self, *changes: Change) -> list[Values]:
        """The values at the ends: first of an unchanged run, and then of one run for each change."""
        with torch.no_grad():
            return [run.values for run in self._run_all(changes, differentiate=False)]

    def gradients(self, *changes: Change) -> list[Values]:
        """As `replay`, but gives the weights' gradients of the sum of the ends. One that gets none is left out."""
        with torch.enable_grad():
            runs = self._run_all(changes, differentiate=True)
            with isolated(self._functions):
                return [run.gradients() for run in runs]

    def shared(self, work_out: Callable[[Tape], T]) -> T:
        """`work_out(self)`, done only once for all the experiments that ask."""
        if work_out not in self._shared:
            self._shared[work_out] = work_out(self)
        result: T = self._shared[work_out]
        return result

    @cached_property
    def _used(self) -> dict[Slot, TapeEntry]:
        """Each slot that is read, in the order of first use, with the last entry that reads it."""
        return {slot: entry for entry in self.entries for slot in entry.inputs}

    @property
    def _functions(self) -> set[type]:
        return {entry.operation.custom for entry in self.entries if entry.operation.custom}

    def _is_data(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is not None or self.is_state(tensor):
            return False
        if tensor.numel() <= 1 or tensor.dtype is torch.bool:
            return False
        return bool((tensor != tensor.flatten()[0]).any())

    def _run_all(self, changes: Sequence[Change], differentiate: bool) -> list[_ReplayRun]:
        """The runs go in step, so that each result can be compared and then freed."""
        written = {slot.owner for entry in self.entries for slot in entry.written}
        weights = self.weights if differentiate else ()
        base, *others = runs = [_ReplayRun(change, self.ends, written, weights) for change in (Change(), *changes)]
        with isolated(self._functions) as reset:
            for number, entry in enumerate(self.entries):
                for run in runs:
                    if entry.operation.custom:
                        reset()
                    seed_everything(number)
                    with torch.set_grad_enabled(differentiate and entry.has_grad_mode):
                        run.call(entry)
                for run in others:
                    run.compare_with(base, entry)
                finished = [slot for slot in entry.inputs if self._used[slot] is entry]
                for run in runs:
                    run.free(finished)
        return runs


class _ReplayRun:
    """One run of a replay, with the values that it still needs."""

    def __init__(self, change: Change, ends: list[Slot], written: set[Slot], weights: Iterable[Slot]) -> None:
        self._change, self._ends, self._written = change, ends, written
        self._replaced = change.starting_values()
        self._leaves = {slot: self._start(slot).requires_grad_() for slot in weights}
        self.values: Values = dict(self._leaves)

    def call(self, entry: TapeEntry) -> None:
        values = self.values
        values.update((slot, self._start(slot)) for slot in entry.inputs if slot not in values)
        args, kwargs = substituted(entry.arguments, Slot, values.__getitem__)
        kwargs.pop("generator", None)  # the user's own must not advance
        if entry.operation.custom:
            args = [value.clone() if isinstance(value, Tensor) else copied(value) for value in args]
        with torch.autocast(*entry.autocast) if entry.autocast else nullcontext():
            result = self._change.call(entry, args, kwargs)
        values.update(zip(entry.outputs, entry.operation.outputs_of(args, kwargs, result), strict=True))

    def compare_with(self, base: _ReplayRun, entry: TapeEntry) -> None:
        for slot in entry.outputs:
            own = self.values[slot]
            value = self._change.compare(entry, slot, base.values[slot], own)
            if slot in entry.written and value is not own:
                own.copy_(value)  # so that its views see it too
            else:
                self.values[slot] = value

    def free(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot not in self._ends:
                self.values.pop(slot, None)

    def gradients(self) -> Values:
        roots = [self.values[slot] for slot in self._ends if self.values[slot].requires_grad]
        if not roots or not self._leaves:
            return {}
        seeds = [torch.ones_like(root) for root in roots]
        found = BackwardCall.for_gradients(roots, seeds, list(self._leaves.values())).run()
        return {slot: gradient for slot, gradient in zip(self._leaves, found, strict=True) if gradient is not None}

    def _start(self, slot: Slot) -> Tensor:
        """The value of an input or a weight, copied if the run might write to it."""
        value = self._replaced.get(slot, slot.held)
        assert value is not None
        is_small_buffer = not isinstance(slot.held, nn.Parameter) and value.numel() <= _ALWAYS_COPIED
        return value.detach().clone() if slot in self._written or is_small_buffer else value.detach()


def _prediction_of(loss: TapeEntry) -> Prediction:
    learning = next(slot for slot in loss.inputs if slot.learns)
    return Prediction(learning, loss, next(iter(loss.constants.values())))
