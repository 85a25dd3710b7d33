"""Finds out why some leaves get a gradient of zeros.

An activation that is flat is given a slope. Elsewhere the leaves are moved, and the change is followed through the
forward pass to the call that drops it, which may lie well after the place at which the gradient is first all zeros.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.experiments.changes import Replace, ReplaceCall
from gradtrace_cli.experiments.confirming.comparing import finite_norms
from gradtrace_cli.experiments.confirming.confirmation import Confirmation
from gradtrace_cli.experiments.entries import Slot, TapeEntry
from gradtrace_cli.experiments.leaks import size_of_change
from gradtrace_cli.experiments.tape import require_replayable
from gradtrace_cli.model import operations
from gradtrace_cli.model.confirmations import Ending, ZeroTrial
from gradtrace_cli.model.suspects.zero_factors import dead_factor, has_learning_zero_factor, is_idle_offset
from gradtrace_cli.model.suspects.zero_origins import ZeroOrigin, find_zero_origins, is_empty
from gradtrace_cli.model.trace import norm_or_zero

_ACTIVATIONS = operations.FLAT | operations.SAMPLING | operations.RECTIFIERS | operations.CLAMPS | operations.SATURATING
_MOVE = 0.1  # of a leaf's size
# A change is measured in roundings of the result. It is dropped where it falls from plain to lost in one call.
_LOST = 8
_PLAIN = 1000


class ZeroExplained(Confirmation):
    """The experiment that tests the cause of a gradient of zeros."""

    provides = (ZeroTrial,)

    def run(self) -> Iterator[ZeroTrial]:
        for origin, leaves in self._suspects().items():
            node, slots = self.trace.nodes[origin.node], self.call.slots_of(leaves)
            if node.custom or not slots or not self.is_due((node.op, node.site)):
                continue
            trial = ZeroTrial(node.op, node.site, self.trace.name_of(next(iter(slots.values()))))
            entry = self.call.entry_of(origin.node)
            if origin.edge < 0 and self._is_hooked(origin.tensor):
                continue  # a replay has no hooks
            if origin.edge < 0:
                trial.norm_nearby = self._norm_nearby(origin, entry, slots)
            elif entry is not None and node.op in _ACTIVATIONS:
                self._bypass(trial, entry, slots)
            if not trial.norm_nearby and (origin.edge < 0 or node.op not in _ACTIVATIONS):
                trial.ending = self._ending(entry, slots)
            yield trial

    def _suspects(self) -> dict[ZeroOrigin, list[int]]:
        """The zeros that healthy models have are left out: LoRA's at its first step, an offset, an idle expert."""
        seen, trace = self.seen, self.trace
        origins = find_zero_origins(trace, trace.leaves) if seen.asked is None else {}
        by_origin = defaultdict(list)
        for leaf in sorted(seen.learning.intersection(origins)):
            if not is_idle_offset(trace, leaf, origins):
                by_origin[origins[leaf]].append(leaf)

        def needs_no_test(origin: ZeroOrigin) -> bool:
            return bool(is_empty(trace, origin) or has_learning_zero_factor(seen, origin) or dead_factor(trace, origin))

        return {origin: leaves for origin, leaves in by_origin.items() if origin.edge < 0 or not needs_no_test(origin)}

    def _is_hooked(self, tensor: int) -> bool:
        return len(self.trace.uses[tensor]) < 2 or self.trace.tensors[tensor].summed is not None

    def _bypass(self, trial: ZeroTrial, entry: TapeEntry, slots: dict[Slot, int]) -> None:
        gradients = self.call.gradients(ReplaceCall(entry, _with_slope_of_one(entry.function)), slots)
        names = (self.trace.name_of(slots[slot]) for slot in gradients)
        norms = dict(zip(names, finite_norms(gradients.values()), strict=True))
        trial.leaf = max(norms, key=norms.__getitem__, default=trial.leaf)
        trial.norm_if_bypassed = norms.get(trial.leaf, 0.0)

    def _norm_nearby(self, origin: ZeroOrigin, entry: TapeEntry | None, slots: dict[Slot, int]) -> float:
        """Branches that cancel only at the present values are a minimum, and no fault of the code."""
        results = entry.outputs[:1] if entry else []
        tensor = next(iter(results or self.call.slots_of([origin.tensor])), None)
        if tensor is None:
            return 0.0
        (norm,) = finite_norms([self.call.gradients(Replace(_moved(slots)), slots, results).get(tensor)])
        branches = sum(norm_or_zero(self.trace.edges[edge].grad) for edge in self.trace.uses[origin.tensor])
        return norm if branches and norm > _PLAIN * torch.finfo(torch.float32).eps * branches else 0.0

    def _ending(self, origin: TapeEntry | None, slots: dict[Slot, int]) -> Ending | None:
        require_replayable(self.tape)
        move = _FollowedMove(slots)
        self.tape.replay(move)
        entry = move.dropped_at
        if entry is None or any(move.sizes.get(end.owner, 0.0) > _LOST for end in self.tape.ends):
            return None
        # A loop makes several calls at one place.
        is_origin = origin is not None and (entry.name, entry.where) == (origin.name, origin.where)
        layer = origin.name if origin and not is_origin and _are_recurrent_weights(origin, slots) else None
        return Ending(entry.name, entry.where.site, is_origin, layer)


def _with_slope_of_one(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def call(*args: Any, **kwargs: Any) -> Tensor:
        learning = next(value for value in args if isinstance(value, Tensor) and value.requires_grad)
        result: Tensor = function(
            *(learning.detach().clone() if value is learning else value for value in args), **kwargs
        )
        return result + (learning - learning.detach())

    return call


def _moved(slots: Iterable[Slot]) -> dict[Slot, Tensor]:
    values = {slot: slot.value() for slot in slots}
    norms = zip(values, finite_norms(values.values()), strict=True)
    sizes = {slot: norm / math.sqrt(values[slot].numel()) or 1.0 for slot, norm in norms}
    return {slot: value + _MOVE * sizes[slot] * torch.randn_like(value) for slot, value in values.items()}


def _are_recurrent_weights(entry: TapeEntry, starved: dict[Slot, int]) -> bool:
    """Whether all that is starved in a recurrent layer multiplies its state. Each such weight comes right after the one
    for the input, which does learn. So the direction is used, and only where its state is still zeros."""
    if entry.name not in operations.RECURRENT_LAYERS or not set(starved) <= set(entry.inputs):
        return False
    before = [entry.inputs[entry.inputs.index(slot) - 1] for slot in starved]
    return all(len(slot.shape) == 2 and slot not in starved for slot in before)


class _FollowedMove(Replace):
    """A change that moves some leaves, and notes the last call that drops the effect of that."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        moved = _moved(slots)
        super().__init__(moved)
        self.sizes = dict.fromkeys(moved, math.inf)  # of the change of each result, in roundings
        self.dropped_at: TapeEntry | None = None

    def compare(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> Tensor:
        arriving = max((self.sizes.get(source, 0.0) for source in entry.inputs), default=0.0)
        if not arriving:
            return other
        self.sizes[slot] = _in_roundings(base, other)
        if slot in entry.written and slot.owner is not slot:  # a write to a view
            self.sizes[slot.owner] = max(self.sizes[slot], self.sizes.get(slot.owner, 0.0))
        is_lost = slot is entry.outputs[-1] and max(self.sizes.get(made, 0.0) for made in entry.outputs) <= _LOST
        if is_lost and slot.learns and arriving >= _PLAIN:
            self.dropped_at = entry
        return other


def _in_roundings(base: Tensor, other: Tensor) -> float:
    if base.shape != other.shape:
        return math.inf
    if torch.equal(base, other):
        return 0.0
    if not base.is_floating_point():
        return math.inf
    rounding = torch.finfo(base.dtype).eps * float(base.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return float(size_of_change(base, other).max()) / rounding if rounding else math.inf
