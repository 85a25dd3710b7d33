"""Writes torch calls down as the entries of a tape."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.events import OperationCall, not_callable
from gradtrace_cli.capture.records import TensorRecords
from gradtrace_cli.experiments.draws import RandomState
from gradtrace_cli.experiments.entries import Slot, TapeEntry, substituted
from gradtrace_cli.model import operations
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.torch_compat.tensors import storage_key

MOST_ENTRIES = 20_000
_COMPARISONS = ("sub", "rsub", "gather")  # in a loss that is written by hand
_MOST_SAVED = 1 << 20  # elements of a buffer that are copied before a call writes to it


def is_custom_operator(function: object) -> bool:
    """An operator prints as `namespace.name`."""
    is_operator = type(function).__name__ in ("OpOverload", "OpOverloadPacket")
    return is_operator and str(function).partition(".")[0] not in ("aten", "prims", "profiler")


def is_opaque(call: OperationCall) -> bool:
    """Whether a call runs anything but torch's own kernels on this process's tensors."""
    is_collective = str(getattr(call.function, "__module__", "")).startswith("torch.distributed")
    return call.operation.custom is not None or is_collective or is_custom_operator(call.function)


class TapeWriter:
    """A list of calls that grows as the program runs. A tensor that none of them made is held as an input."""

    def __init__(self, records: TensorRecords) -> None:
        self.entries: list[TapeEntry] = []
        self.obstacle: str | None = None  # why the calls cannot be replayed
        self._records = records
        self._slots: dict[int, Slot] = {}  # by the key of a tensor

    def find(self, tensor: Tensor) -> Slot | None:
        record = self._records.get(tensor)
        return None if record is None else self._slots.get(record.key)

    def has_made(self, tensor: Tensor) -> bool:
        slot = self.find(tensor)
        return slot is not None and slot.is_made

    def slot(self, tensor: Tensor) -> Slot:
        key = self._records.of(tensor).key
        if key not in self._slots:
            self._slots[key] = self._new_input(tensor)
        return self._slots[key]

    def save_before_writing(self, call: OperationCall) -> None:
        """Before a call. A replay must start from what a buffer held, and not from what the forward pass left in it."""
        for tensor in call.operation.written_to(call.args, call.kwargs):
            if is_plain(tensor) and tensor.numel() <= _MOST_SAVED and not isinstance(tensor, nn.Parameter):
                slot = self.slot(tensor)
                if slot.held is not None and slot.before is None:
                    slot.before = tensor.detach().clone()

    def add(self, call: OperationCall, drawn: RandomState | None) -> TapeEntry | None:
        """After a call that made tensors. Gives None if it has no place on a tape."""
        outputs = call.outputs
        if call.writes and all(isinstance(output, nn.Parameter) for output in outputs):  # an initialisation
            return None
        if any(output.is_meta for output in outputs):  # a model is being built, to have its weights loaded later
            return None
        if call.function is not_callable or not all(map(is_plain, outputs)):
            self.obstacle = "the model runs in TorchScript, or on tensors that are not plain and dense"
            return None
        if len(self.entries) == MOST_ENTRIES:
            self.obstacle = f"the forward pass has more than {MOST_ENTRIES:,} operations"
            return None
        entry = self._entry(call, outputs)
        entry.drawn, entry.origin, entry.is_opaque = drawn, call.origin, is_opaque(call)
        self.entries.append(entry)
        return entry

    def _new_input(self, tensor: Tensor) -> Slot:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Slot(shape, tensor, tensor.requires_grad, dtype=tensor.dtype, device=tensor.device)

    def _slot_of_result(self, output: Tensor, owners: Mapping[int | None, Slot]) -> Slot:
        """`owners` has the slots of the operands' memory, by storage."""
        key = self._records.of(output).key
        slot = self._slots.get(key)
        if slot is None:
            memory, shape = owners.get(storage_key(output)), tuple(output.shape)
            slot = self._slots[key] = Slot(shape, memory=memory, dtype=output.dtype, device=output.device, is_made=True)
        slot.learns = output.requires_grad
        return slot

    def _entry(self, call: OperationCall, outputs: list[Tensor]) -> TapeEntry:
        operation, origin = call.operation, call.origin
        tensors, inputs = call.tensors, []

        def as_input(tensor: Tensor) -> Slot:
            inputs.append(self.slot(tensor))
            return inputs[-1]

        args = substituted(tuple(call.args), Tensor, as_input)
        arguments = (args, substituted(call.kwargs, Tensor, as_input) if call.kwargs else {})
        written = [self.slot(tensor) for tensor in operation.written_to(call.args, call.kwargs)]
        owners = {storage_key(tensor): self.slot(tensor).owner for tensor in tensors}
        made = [self._slot_of_result(output, owners) for output in outputs]
        kind = "cpu" if outputs[0].is_cpu else outputs[0].device.type
        autocast = (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        module = origin.call.module if origin.call else None
        entry = TapeEntry(operation, call.function, arguments, inputs, made, written, origin.where, module, autocast)
        entry.has_grad_mode = torch.is_grad_enabled()
        if operations.is_loss(operation.name) or operation.name in _COMPARISONS:
            entry.constants = {self.slot(t): t for t in tensors[:2] if not t.requires_grad and t.numel() > 1}
        return entry
