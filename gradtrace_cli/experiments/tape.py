"""A forward pass as a list of torch calls, which can be run again on a changed input.

None of the user's code runs again, custom Functions aside, so it has no side effects to undo.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.experiments.isolation import CannotRun, copied, isolated, seed_everything
from gradtrace_cli.model.trace import Shape
from gradtrace_cli.source.positions import CodePosition

_ALWAYS_COPIED = 1 << 20  # elements; an operation may write to a buffer without saying so in its name


@dataclass(eq=False)
class Slot:
    """A tensor on the tape."""

    shape: Shape
    held: Tensor | None = None  # its value, if it was not made on the tape
    learns: bool = False  # it depends on something that requires grad
    memory: Slot | None = None  # the slot whose memory it shares

    @property
    def owner(self) -> Slot:
        return self.memory or self


@dataclass(eq=False)
class Entry:
    operation: Operation
    function: Callable[..., Any]
    arguments: tuple[Any, Any]  # args and kwargs, with slots for tensors
    inputs: list[Slot]
    outputs: list[Slot]
    written: list[Slot]
    where: CodePosition
    module: nn.Module | None
    autocast: tuple[str, torch.dtype] | None
    constants: dict[Slot, Tensor] = field(default_factory=dict)  # for a loss: its operands without history

    @property
    def name(self) -> str:
        return self.operation.name


def substituted(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """Nested lists, tuples and dicts, with everything of one kind replaced."""
    if isinstance(value, kind):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)(substituted(item, kind, replacement) for item in value)
    if type(value) is dict:
        return {key: substituted(item, kind, replacement) for key, item in value.items()}
    if type(value) is slice:
        return slice(*substituted((value.start, value.stop, value.step), kind, replacement))
    return value


def leading_to(entries: Sequence[Entry], ends: Iterable[Slot]) -> list[Entry]:
    """The entries that some slots depend on."""
    needed, kept = {slot.owner for slot in ends}, []
    for entry in reversed(entries):
        if any(slot.owner in needed for slot in (*entry.outputs, *entry.written)):
            needed.update(slot.owner for slot in entry.inputs)
            kept.append(entry)
    return kept[::-1]


class Variant(Protocol):
    """A run with one input changed, beside the unchanged run."""

    changed_input: tuple[Slot, Tensor]

    def compare(self, entry: Entry, slot: Slot, base: Tensor, other: Tensor) -> Tensor:
        """Sees one result of both runs, and gives the value that this run goes on with."""


def replay(entries: Sequence[Entry], variants: Sequence[Variant], kept: Collection[Slot]) -> list[dict[Slot, Tensor]]:
    """Gives the `kept` values of the unchanged run, and then of each variant. All draw the same random numbers."""
    written = {slot.owner for entry in entries for slot in entry.written}
    last_use = {slot: entry for entry in entries for slot in entry.inputs}
    runs: list[dict[Slot, Tensor]] = [{}, *(dict([variant.changed_input]) for variant in variants)]
    with isolated({entry.operation.custom for entry in entries if entry.operation.custom}) as reset, torch.no_grad():
        for number, entry in enumerate(entries):
            for values in runs:
                values.update((slot, _start(slot, written)) for slot in entry.inputs if slot not in values)
                if entry.operation.custom:
                    reset()
                seed_everything(number)
                _run(entry, values)
            for variant, values in zip(variants, runs[1:], strict=True):
                for slot in entry.outputs:
                    base, other = runs[0][slot], values[slot]
                    value = variant.compare(entry, slot, base, other) if base.shape == other.shape else base.clone()
                    values[slot] = other.copy_(value) if slot in entry.written and value is not other else value
            for slot, values in itertools.product(entry.inputs, runs):
                if last_use[slot] is entry and slot not in kept:
                    values.pop(slot, None)
    return runs


def _start(slot: Slot, written: Collection[Slot]) -> Tensor:
    assert slot.held is not None
    is_small_buffer = not isinstance(slot.held, nn.Parameter) and slot.held.numel() <= _ALWAYS_COPIED
    return slot.held.detach().clone() if slot in written or is_small_buffer else slot.held.detach()


def _run(entry: Entry, values: dict[Slot, Tensor]) -> None:
    args, kwargs = substituted(entry.arguments, Slot, values.__getitem__)
    kwargs.pop("generator", None)  # the user's own must not advance
    if entry.operation.custom:
        args = [value.clone() if isinstance(value, Tensor) else copied(value) for value in args]
    with torch.autocast(*entry.autocast) if entry.autocast else nullcontext():
        result = entry.function(*args, **kwargs)
    outputs = entry.operation.outputs_of(args, kwargs, result)
    values.update(zip(entry.outputs, outputs, strict=True))


def changed_elements(base: Tensor, other: Tensor) -> Tensor | None:
    """None if nothing differs. What is tiny beside the largest difference is only rounding."""
    if torch.equal(base, other):
        return None
    if not base.is_floating_point():
        return base != other
    change = size_of_change(base, other)
    largest = change.max()
    return change > 1e-5 * largest if largest > 0 else None


def size_of_change(base: Tensor, other: Tensor) -> Tensor:
    """A masked score is -inf in both runs, which is no change."""
    return (other.float() - base.float()).abs_().nan_to_num_(0.0, 0.0)


def is_real_change(change: float, own_change: float, base: Tensor) -> bool:
    rounding = 8 * torch.finfo(base.dtype).eps * float(base.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return change > max(rounding, 1e-4 * own_change)


def changed_along(mask: Tensor, axis: int) -> list[int]:
    """The indices along one axis at which anything has changed."""
    others = [other for other in range(mask.dim()) if other != axis]
    return (mask.amax(others) if others else mask).nonzero().flatten().tolist()


def swapped(tensor: Tensor, axis: int, part: slice) -> Tensor:
    """With part of an axis given the values from elsewhere along it, which are sure to be valid there."""
    tensor, index = tensor.detach(), (slice(None),) * axis + (part,)
    for shift in range(1, tensor.shape[axis]):
        result = tensor.clone()
        result[index] = tensor.roll(shift, axis)[index]
        if not torch.equal(result.select(axis, part.start), tensor.select(axis, part.start)):
            return result
    raise CannotRun("the input is the same all along its axis")


class RecentMasks(dict[Slot, Tensor]):
    """Which elements have changed, for the last few results. A normalisation follows its input closely."""

    def __init__(self, slot: Slot, mask: Tensor) -> None:
        super().__init__({slot: mask})

    def remember(self, slot: Slot, mask: Tensor) -> None:
        self[slot] = mask
        if len(self) > 8:
            del self[next(iter(self))]
