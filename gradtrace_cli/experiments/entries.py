"""What a tape is made of: torch calls, with slots in place of their tensors."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import Origin
from gradtrace_cli.experiments.draws import RandomState
from gradtrace_cli.model.trace import Shape
from gradtrace_cli.source.positions import CodePosition

_CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class Slot:
    """A tensor on the tape."""

    shape: Shape
    held: Tensor | None = None  # the user's own tensor, if it was not made on the tape; never to be written to
    learns: bool = False  # it depends on something that requires grad
    memory: Slot | None = None  # the slot whose memory it shares
    dtype: torch.dtype = torch.float32
    device: torch.device = _CPU
    is_made: bool = False  # by a call on the tape
    before: Tensor | None = None  # what `held` was, if a call on the tape has written to it

    @property
    def owner(self) -> Slot:
        return self.memory or self

    def value(self) -> Tensor:
        """A copy of an input or a weight, which may be changed freely. Only a replay gives the other values."""
        if self.held is None:
            raise ValueError("this slot is made on the tape")
        return (self.held if self.before is None else self.before).detach().clone()

    def filled(self, value: float) -> Tensor:
        """A new tensor of its shape and type."""
        return torch.full(self.shape, value, dtype=self.dtype, device=self.device)


Values = dict[Slot, Tensor]


@dataclass(eq=False, slots=True)
class TapeEntry:
    """One torch call on the tape."""

    operation: Operation
    function: Callable[..., Any]
    arguments: tuple[Any, Any]  # args and kwargs, with slots for tensors
    inputs: list[Slot]
    outputs: list[Slot]
    written: list[Slot]
    where: CodePosition
    module: nn.Module | None
    autocast: tuple[str, torch.dtype] | None
    has_grad_mode: bool = True
    constants: dict[Slot, Tensor] = field(default_factory=dict)  # for a loss: its operands without history
    drawn: RandomState | None = None  # if it drew random numbers: the state from which it did
    origin: Origin | None = None  # shared with the nodes that it made
    is_opaque: bool = False  # it runs code other than torch's own kernels, which may wait for other ranks

    @property
    def name(self) -> str:
        return self.operation.name


def substituted(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """Nested lists, tuples and dicts, with everything of one kind replaced."""
    if isinstance(value, kind):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)([substituted(item, kind, replacement) for item in value])
    if type(value) is dict:
        return {key: substituted(item, kind, replacement) for key, item in value.items()}
    if type(value) is slice:
        return slice(*substituted((value.start, value.stop, value.step), kind, replacement))
    return value


def leading_to(entries: Sequence[TapeEntry], ends: Iterable[Slot], given: Container[Slot] = ()) -> list[TapeEntry]:
    """The entries that some slots depend on. The slots that are `given` need none to make them."""
    needed, kept = {slot.owner for slot in ends}, []
    for entry in reversed(entries):
        makes_given = not entry.written and any(slot in given for slot in entry.outputs)
        if not makes_given and any(slot.owner in needed for slot in (*entry.outputs, *entry.written)):
            needed.update(slot.owner for slot in entry.inputs)
            kept.append(entry)
    return kept[::-1]


def reached_from(entries: Sequence[TapeEntry], starts: Iterable[Slot]) -> set[Slot]:
    """Some slots, and all that is computed from them."""
    reached = set(starts)
    for entry in entries:
        if any(slot in reached or slot.owner in reached for slot in entry.inputs):
            reached.update(entry.outputs)
            reached.update(slot.owner for slot in entry.written)
    return reached


def first_number_after(entries: Sequence[TapeEntry], entry: TapeEntry) -> Slot | None:
    """The first single number that a call's results go into, which is usually one term of the loss."""
    after = reached_from(entries, entry.outputs)
    return next((slot for later in entries for slot in later.outputs if slot in after and not slot.shape), None)
