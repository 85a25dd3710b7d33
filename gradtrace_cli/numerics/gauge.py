"""Takes norms without making the program wait for a device.

Each method gives a list of numbers. Those that are on a device are put into the list later, by `fetch`.

"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.model.history import MISSING
from gradtrace_cli.numerics.arithmetic import flattened, norm_of
from gradtrace_cli.numerics.transfers import fetched, queue_of
from gradtrace_cli.torch_compat.training import is_partial_sum, norms_of

Numbers = list[float]

ORDINARY = (Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_MOST_AT_ONCE = 1 << 16  # a float32 norm of more values loses digits on the CPU
_LEAST_SAFE, _MOST_SAFE = 1e-12, 1e15  # outside these, float32 squares underflow or overflow


class Gauge:
    def __init__(self) -> None:
        self._waiting: dict[Any, list[tuple[Tensor, Numbers, Sequence[int]]]] = defaultdict(list)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def norms(self, tensors: Sequence[Tensor | None]) -> Numbers:
        """Of this rank's part of each. Call with grad mode off."""
        found = [MISSING] * len(tensors)
        small: dict[int, Tensor] = {}
        on_devices: dict[Hashable, dict[int, Tensor]] = {}
        for at, tensor in enumerate(tensors):
            if tensor is None:
                continue
            if type(tensor) not in ORDINARY or tensor.layout is not torch.strided or tensor.is_mps:
                if is_partial_sum(tensor):  # its norm cannot be had from those of the parts
                    continue
                tensor = flattened(tensor)
            if not tensor.is_cpu:
                on_devices.setdefault((tensor.device, tensor.dtype), {})[at] = tensor
            elif tensor.dtype in _WIDE and tensor.numel() <= _MOST_AT_ONCE:
                small[at] = tensor
            else:
                found[at] = norm_of(tensor)
        if small:
            for at, norm in zip(small, norms_of(list(small.values())), strict=True):
                value = norm.item()
                found[at] = value if _LEAST_SAFE < value < _MOST_SAFE else norm_of(small[at])
        for alike in on_devices.values():
            flats = [flattened(tensor) if tensor.is_complex() else tensor for tensor in alike.values()]
            self._put_later(torch.stack(list(norms_of(flats, 2, dtype=torch.float64))), found, list(alike))
        return found

    def value(self, scalar: Tensor, factor: Tensor | None = None) -> Numbers:
        """As it is now, whatever is written to it later."""
        if type(scalar) is not Tensor:
            scalar, factor = flattened(scalar), None if factor is None else flattened(factor)
        if scalar.is_cpu or scalar.is_mps:
            return [scalar.item() * (1 if factor is None else factor.item())]
        found = [math.nan]
        self.put_later(scalar.clone() if factor is None else scalar * factor, found)
        return found

    def put_later(self, values: Tensor, into: Numbers) -> None:
        self._put_later(values.reshape(-1), into, range(len(into)))

    def _put_later(self, values: Tensor, into: Numbers, places: Sequence[int]) -> None:
        self._waiting[queue_of(values)].append((values, into, places))

    def fetch(self) -> None:
        """One wait for each device."""
        waiting, self._waiting = self._waiting, defaultdict(list)
        for (_, stream), batch in waiting.items():
            with torch.cuda.stream(stream):  # this may be another thread than the one that queued the work
                arrived = fetched([values for values, _, _ in batch])
            for values, (_, into, places) in zip(arrived, batch, strict=True):
                for at, value in zip(places, values, strict=True):
                    into[at] = value
