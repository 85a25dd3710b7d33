"""Replays the forward pass without a cut, and sees whether the leaves behind it then get more of a gradient.

A value that left torch, as a number or an array, is not on the tape, so its cut cannot be undone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.experiments.changes import Change
from gradtrace_cli.experiments.confirming.comparing import finite_norms
from gradtrace_cli.experiments.confirming.confirmation import Confirmation
from gradtrace_cli.experiments.entries import TapeEntry
from gradtrace_cli.model.confirmations import CutTrial
from gradtrace_cli.model.corridor import in_history
from gradtrace_cli.model.suspects.constant_terms import is_only_added
from gradtrace_cli.model.trace import Cut, norm_or_zero

_DROPS_HISTORY = ("detach", "data", "tensor", "as_tensor", "Variable")


class CutUndone(Confirmation):
    """The experiment that shows that a cut is what keeps a gradient from a leaf."""

    provides = (CutTrial,)

    def run(self) -> Iterator[CutTrial]:
        cuts = [cut for cut in self.trace.cuts if cut.feeds_root]
        for cut in cuts:
            behind = [leaf for leaf in cut.upstream if leaf in self.seen.learning]
            starved = [leaf for leaf in behind if not in_history(self.trace, leaf)]
            suspects = behind if is_only_added(self.trace, cut) else starved
            if suspects and _can_be_undone(cut, cuts) and self.is_due(cut.site):
                yield from self._trial(cut, suspects)

    def _trial(self, cut: Cut, leaves: list[int]) -> Iterator[CutTrial]:
        gains = {leaf: finite_norms([gain])[0] for leaf, gain in self._gains(cut, leaves)}
        best = max(gains, key=gains.__getitem__, default=None)
        if best is not None and gains[best]:
            yield CutTrial(cut.site, self.trace.name_of(best), gains[best], norm_or_zero(self.trace.tensors[best].grad))

    def _gains(self, cut: Cut, leaves: list[int]) -> Iterator[tuple[int, Tensor]]:
        """What each leaf's gradient gains."""
        undone, slots = _WithoutCut(cut), self.call.slots_of(leaves)
        if slots and any(map(undone.changes, self.tape.entries)):
            had_some = any(in_history(self.trace, leaf) for leaf in leaves)
            usual = self.call.gradients(Change(), slots) if had_some else {}
            for slot, gradient in self.call.gradients(undone, slots).items():
                yield slots[slot], gradient - usual.get(slot, 0)
        elif cut.kind == "grad_mode":
            yield from self._gains_through_inputs(undone, leaves)

    def _gains_through_inputs(self, undone: Change, leaves: list[int]) -> Iterator[tuple[int, Tensor]]:
        """What was computed from the data alone under no_grad is an input of the tape, with a past of its own."""
        for slot in self.tape.inputs:
            past = self.tape.past_of(slot) if slot.dtype.is_floating_point else None
            slots = self.call.slots_of(leaves, past) if past else {}
            arriving = self.call.gradients(Change(), [slot]).get(slot) if slots else None
            if past is not None and arriving is not None:
                gradients = past.run_once(undone, list(slots)).gradients({past.ends[0]: arriving})
                yield from ((slots[weight], gradient) for weight, gradient in gradients.items())
                return


def _can_be_undone(cut: Cut, cuts: list[Cut]) -> bool:
    """The tape does not say which of several blocks switched grad mode off for a call."""
    if cut.kind == "grad_mode":
        return sum(other.kind == "grad_mode" for other in cuts) == 1
    return cut.kind in ("detach", "data", "rebuild")


class _WithoutCut(Change):
    """A change that lets history pass one cut."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut

    def changes(self, entry: TapeEntry) -> bool:
        if self._cut.kind == "grad_mode":
            return not entry.has_grad_mode
        is_of_one_tensor = len(entry.inputs) == 1 and entry.inputs[0].shape == entry.outputs[0].shape
        return entry.where.site == self._cut.site and entry.name in _DROPS_HISTORY and is_of_one_tensor

    def call(self, entry: TapeEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.changes(entry):
            return super().call(entry, args, kwargs)
        if self._cut.kind == "grad_mode":
            with torch.enable_grad():
                return super().call(entry, args, kwargs)
        return next(value for value in args if isinstance(value, Tensor)).to(entry.outputs[0].dtype, copy=True)
