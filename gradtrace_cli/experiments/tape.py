"""A forward pass as a list of torch calls, which can be run again with an input, a weight or a call changed.

    usual, changed = tape.replay(Replace({slot: value}))    # the values at `tape.ends`, by slot
    usual, changed = tape.gradients(ReplaceCall(entry, f))  # the gradients of `tape.weights`, by slot
    tape.value(slot)                                        # the value of any other slot
    tape.starting_at({slot: value})                         # the rest of the tape, from a value in the middle

None of the user's code runs again, custom Functions aside, so it has no side effects to undo. Each call draws the
random numbers that it drew in the script.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradtrace_cli.experiments.changes import Change
from gradtrace_cli.experiments.entries import Slot, TapeEntry, Values, leading_to
from gradtrace_cli.experiments.isolation import CannotRun, isolated
from gradtrace_cli.experiments.replay_run import ReplayRun
from gradtrace_cli.experiments.selections import Selections
from gradtrace_cli.experiments.writer import TapeWriter
from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Site
from gradtrace_cli.numerics.arithmetic import read
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.torch_compat.shards import whole_shape
from gradtrace_cli.torch_compat.tensors import is_freed
from gradtrace_cli.torch_compat.wrappers import is_distributed

__all__ = ["Prediction", "Tape", "Values", "require_replayable"]

T = TypeVar("T")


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
    model_outputs: list[Slot] = field(default_factory=list)
    selections: Selections = field(default_factory=Selections)  # how the batch was picked out of the data
    # Tells a module's own tensors, such as weights, masks and tables, from the data.
    is_state: Callable[[Tensor], bool] = lambda tensor: isinstance(tensor, nn.Parameter)
    # Where one of torch's layers, such as an entry's `module`, was built.
    built_at: Callable[[nn.Module | None], Site | None] = lambda module: None
    prelude: TapeWriter | None = None  # the calls that made its inputs, as far as they are known
    given: Values = field(default_factory=dict)  # values in the middle, from which it starts
    _shared: dict[object, Any] = field(default_factory=dict, init=False)

    @cached_property
    def inputs(self) -> list[Slot]:
        """The data, targets included, in the order of first use. Masks and constant tensors are left out."""
        held = {slot: slot.held for slot in self._used if slot.held is not None and self._may_be_data(slot.held)}
        varies = read((tensor != tensor.flatten()[0]).any() for tensor in held.values())
        return list(itertools.compress(held, varies))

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
        return replace(self, entries=leading_to(self.entries, ends, self.given), ends=ends)

    def starting_at(self, values: Values) -> Tape:
        """The part of the tape that is still needed once some slots have these values."""
        return replace(self, given={**self.given, **values}).up_to(self.ends)

    def past_of(self, slot: Slot) -> Tape | None:
        """The calls that made one of the inputs, as a tape that ends in it. None if they were not seen."""
        made = self.prelude.find(slot.held) if self.prelude and slot.held is not None else None
        if self.prelude is None or made is None:
            return None
        entries = leading_to(self.prelude.entries, [made])
        return replace(self, entries=entries, ends=[made], prelude=None, given={}) if entries else None

    def value(self, slot: Slot) -> Tensor:
        """What a slot holds at the end of an unchanged run. It must not be written to."""
        if slot.held is not None and slot.before is None:
            return slot.held.detach()
        return self.up_to([slot]).replay()[0][slot]

    @cached_property
    def makers(self) -> dict[Slot, TapeEntry]:
        """For each slot, the last entry that makes it or writes to it. A call that returns its operand does neither."""
        return {
            slot: entry
            for entry in self.entries
            for slot in entry.outputs
            if slot in entry.written or slot not in entry.inputs
        }

    def is_state_slot(self, slot: Slot) -> bool:
        return slot.held is not None and self.is_state(slot.held)

    def replay(self, *changes: Change) -> list[Values]:
        """The values at the ends: first of an unchanged run, and then of one run for each change."""
        return [run.values for run in self._run_all([Change(), *changes], ())]

    def gradients(self, *changes: Change, of: Sequence[Slot] | None = None) -> list[Values]:
        """As `replay`, but gives the gradients of the sum of the ends. One that gets none is left out.

        They are those of the weights, or `of` some inputs or given slots.
        """
        runs = self._run_all([Change(), *changes], self.weights if of is None else of)
        return [run.gradients() for run in runs]

    def run_once(self, change: Change, leaves: Sequence[Slot] = ()) -> ReplayRun:
        """One run with no unchanged one beside it. It has the `values` at the ends, and can give `gradients`."""
        return self._run_all([change], leaves)[0]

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
    def functions(self) -> set[type]:
        return {entry.operation.custom for entry in self.entries if entry.operation.custom}

    def _may_be_data(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is not None or self.is_state(tensor) or not is_plain(tensor):
            return False
        return tensor.numel() > 1 and tensor.dtype is not torch.bool

    def _run_all(self, changes: Sequence[Change], leaves: Sequence[Slot]) -> list[ReplayRun]:
        """The runs go in step, so that each result can be compared and then freed."""
        written = {slot.owner for entry in self.entries for slot in entry.written}
        base, *others = runs = [
            ReplayRun(change, self.given, self.ends, written, leaves, self.functions) for change in changes
        ]
        with isolated(self.functions) as reset:
            for entry in self.entries:
                for run in runs:
                    if entry.operation.custom:
                        reset()
                    with torch.set_grad_enabled(bool(leaves) and entry.has_grad_mode):
                        run.call(entry)
                for run in others:
                    run.compare_with(base, entry)
                finished = [slot for slot in entry.inputs if self._used[slot] is entry]
                for run in runs:
                    run.free(finished)
        return runs


def require_replayable(tape: Tape) -> None:
    """Raises CannotRun for a tape whose replay could hang or crash the program."""
    if is_distributed() and any(entry.is_opaque for entry in tape.entries):
        raise CannotRun("the forward pass may wait for other ranks")
    inputs = (slot.held for entry in tape.entries for slot in entry.inputs if slot.held is not None)
    if any(is_freed(tensor) or hasattr(tensor, "to_local") or whole_shape(tensor) is not None for tensor in inputs):
        raise CannotRun("the weights are sharded over ranks")


def _prediction_of(loss: TapeEntry) -> Prediction:
    learning = next(slot for slot in loss.inputs if slot.learns)
    return Prediction(learning, loss, next(iter(loss.constants.values())))
