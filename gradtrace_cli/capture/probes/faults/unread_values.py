"""Puts off reading whether results on a device are finite, since each read waits for all of the device's work.

One sum is started for each result. The operations wait in order with their tensors, so that a bad one can still be
described, and all the sums are fetched together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import Origin
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.numerics.transfers import fetched, free_bytes
from gradtrace_cli.torch_compat.tensors import storage_key

_SHARE_OF_MEMORY = 1 / 8  # of what is free; the tensors that wait here might otherwise have been freed
_MOST_OPERATIONS = 10_000


def can_be_nonfinite(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() >= 2


def is_finite(tensor: Tensor) -> bool:
    if not can_be_nonfinite(tensor):
        return True
    tensor = tensor.detach()
    # One sum settles nearly every tensor. It can overflow by itself, so a bad one is checked properly.
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


@dataclass(slots=True)
class Computed:
    """One operation, with its tensors as they were when it had run."""

    operation: Operation
    origin: Origin
    arguments: list[object]
    inputs: list[Tensor]
    outputs: list[Tensor]
    sums: dict[int, float] = field(default_factory=dict)  # by id of an output
    overwritten: dict[int, Tensor] = field(default_factory=dict)  # by id: the values from before a later write

    @classmethod
    def of(cls, call: OperationCall) -> Computed:
        return cls(call.operation, call.origin, [*call.args, *call.kwargs.values()], call.inputs, call.outputs)

    def values_of(self, tensor: Tensor) -> Tensor:
        return self.overwritten.get(id(tensor), tensor)

    def is_finite(self, tensor: Tensor) -> bool:
        return math.isfinite(self.sums.get(id(tensor), math.nan)) or is_finite(self.values_of(tensor))

    def has_nan(self, tensor: Tensor) -> bool:
        is_infinite = math.isinf(self.sums.get(id(tensor), math.nan))  # as a masked score's sum is
        return not is_infinite and bool(self.values_of(tensor).isnan().any())


class UnreadValues:
    """A queue of operations whose results have yet to be checked for NaN and inf."""

    def __init__(self, follow: Callable[[Computed], None]) -> None:
        """`follow` gets each operation, in order, once its results are known."""
        self._follow = follow
        self.waiting: list[Computed] = []
        self._sums: list[tuple[Computed, Tensor, Tensor]] = []  # an operation, an output and its sum
        self._users: dict[int | None, list[tuple[Computed, Tensor]]] = defaultdict(list)  # by storage
        self._bytes_left = 0.0

    def add(self, call: OperationCall) -> None:
        computed = Computed.of(call)
        if not self.waiting:
            on_device = next((output for output in computed.outputs if not output.is_cpu), None)
            if on_device is None or not can_be_nonfinite(on_device):
                self._follow(computed)
                return
            self._bytes_left = _SHARE_OF_MEMORY * free_bytes(on_device.device)
        self.waiting.append(computed)
        for output in filter(can_be_nonfinite, computed.outputs):
            if not computed.operation.is_view:
                total = output.detach().sum(dtype=torch.promote_types(output.dtype, torch.float32))
                self._sums.append((computed, output, total.reshape(1)))
        for tensor in filter(is_plain, (*computed.inputs, *computed.outputs)):
            users = self._users[storage_key(tensor)]
            if not users and not isinstance(tensor, torch.nn.Parameter):
                self._bytes_left -= tensor.nbytes
            users.append((computed, tensor))
        if self._bytes_left < 0 or len(self.waiting) == _MOST_OPERATIONS:
            self.read()

    def keep_values(self, written: Iterable[Tensor]) -> None:
        """Call this before a write in place."""
        copies: dict[int, Tensor] = {}
        for target in written:
            for computed, tensor in self._users.pop(storage_key(target), ()):
                if id(tensor) not in copies:
                    self._bytes_left -= tensor.nbytes
                    if self._bytes_left < 0:
                        self.read()
                        return
                    copies[id(tensor)] = tensor.detach().clone()
                computed.overwritten[id(tensor)] = copies[id(tensor)]

    def read(self) -> None:
        waiting, sums = self.waiting, self._sums
        self.waiting, self._sums = [], []
        self._users.clear()
        for (computed, output, _), (total,) in zip(sums, fetched([total for _, _, total in sums]), strict=True):
            computed.sums[id(output)] = total
        for computed in waiting:
            self._follow(computed)
