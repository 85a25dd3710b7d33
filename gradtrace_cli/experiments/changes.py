"""The ways in which a replay can differ from the forward pass that was taped."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.experiments.entries import Slot, TapeEntry
from gradtrace_cli.numerics.arithmetic import read

_MOVE = 0.05  # of a weight's typical element; bfloat16 must not round it away


class Change:
    """How one run of a replay differs from the tape. This class changes nothing; a subclass overrides what it needs."""

    def starting_values(self) -> Mapping[Slot, Tensor]:
        """Those to use in place of inputs or weights."""
        return {}

    def call(self, entry: TapeEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs one entry on this run's values."""
        return entry.function(*args, **kwargs)

    def compare(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> Tensor:
        """Sees one result of the unchanged run and of this one, and gives the value that this one goes on with."""
        return other


class Replace(Change):
    """A change that gives some inputs or weights other values."""

    def __init__(self, values: Mapping[Slot, Tensor]) -> None:
        if any(slot.is_made for slot in values):
            raise ValueError("a value that is made on the tape is changed by ReplaceCall, or by Tape.starting_at")
        self._values = values

    def starting_values(self) -> Mapping[Slot, Tensor]:
        return self._values


class ReplaceCall(Change):
    """A change that gives the arguments of one entry to another function. Its result may have another shape."""

    def __init__(self, entry: TapeEntry, function: Callable[..., Any]) -> None:
        self._entry, self._function = entry, function

    def call(self, entry: TapeEntry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = self._function if entry is self._entry else entry.function
        return function(*args, **kwargs)


class WeightsMoved(Replace):
    """A change that moves some weights a little, at random. Slots that hold the same tensor move alike."""

    def __init__(self, weights: Sequence[Slot]) -> None:
        distinct = {id(slot.held): slot for slot in weights}
        values = {key: slot.value() for key, slot in distinct.items()}
        sizes = read(value.abs().mean() for value in values.values())
        for value, size in zip(values.values(), sizes, strict=True):
            # One that starts at zero, as the last layer of a residual branch may, has no size of its own to go by.
            value.add_(torch.randn_like(value), alpha=_MOVE * (size or 1.0))
        super().__init__({slot: values[id(slot.held)] for slot in weights})
