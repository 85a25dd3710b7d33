"""Takes norms and single values without making the program wait for a device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradtrace_cli.model.history import MISSING
from gradtrace_cli.numerics.arithmetic import LEAST_SAFE, MOST_SAFE, norm_of, scaled_by_peak
from gradtrace_cli.numerics.layouts import ORDINARY, flattened
from gradtrace_cli.numerics.transfers import Deliveries, queue_of
from gradtrace_cli.torch_compat.accelerators import has_float64, on_stream
from gradtrace_cli.torch_compat.training import is_partial_sum, norms_of

Numbers = list[float]

_WIDE = (torch.float32, torch.float64)
_MOST_AT_ONCE = 1 << 16  # a float32 norm of more values loses digits on the CPU
_KIND = attrgetter("layout", "is_cpu", "dtype")
_QUICK_KINDS = {(torch.strided, True, dtype) for dtype in _WIDE}
_ORDINARY = set(ORDINARY)


class Gauge:
    """Measures tensors as they are now, and gives lists of numbers. `fetch` fills in those that are on a device."""

    def __init__(self) -> None:
        self._waiting: dict[Any, Deliveries] = defaultdict(Deliveries)  # by device and stream

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def norms(self, tensors: Sequence[Tensor | None]) -> Numbers:
        """Of this rank's part of each. Call with grad mode off."""
        if _are_all_small(tensors):
            return _small_norms(tensors)
        found = [MISSING] * len(tensors)
        small: dict[int, Tensor] = {}
        on_devices: dict[Hashable, dict[int, Tensor]] = {}
        for at, tensor in enumerate(tensors):
            if tensor is None:
                continue
            if type(tensor) not in ORDINARY or tensor.layout is not torch.strided:
                if is_partial_sum(tensor):  # its norm cannot be had from those of the parts
                    continue
                tensor = flattened(tensor)
            if not tensor.is_cpu:
                on_devices.setdefault((tensor.device, tensor.dtype), {})[at] = tensor
            elif tensor.dtype in _WIDE and tensor.numel() <= _MOST_AT_ONCE:
                small[at] = tensor
            else:
                found[at] = norm_of(tensor)
        for at, norm in zip(small, _small_norms(list(small.values())) if small else (), strict=True):
            found[at] = norm
        for alike in on_devices.values():
            self._put_norms_later(alike, found)
        return found

    def value(self, scalar: Tensor, factor: Tensor | None = None) -> Numbers:
        """As it is now, whatever is written to it later."""
        if type(scalar) is not Tensor:
            scalar, factor = flattened(scalar), None if factor is None else flattened(factor)
        if scalar.is_cpu:
            return [scalar.item() * (1 if factor is None else factor.item())]
        found = [math.nan]
        value = scalar.clone() if factor is None else scalar * factor
        self._put_later(value.reshape(-1), found, [0])
        return found

    def fetch(self) -> None:
        """One wait for each device."""
        waiting, self._waiting = self._waiting, defaultdict(Deliveries)
        for (device, stream), deliveries in waiting.items():
            with on_stream(device, stream):  # this may be another thread than the one that queued the work
                deliveries.deliver()

    def _put_norms_later(self, alike: dict[int, Tensor], into: Numbers) -> None:
        """The tensors, by their places, are of one device and dtype."""
        flats = [flattened(tensor) if tensor.is_complex() else tensor for tensor in alike.values()]
        is_wide = has_float64(flats[0].device)
        norms = norms_of(flats, 2, dtype=torch.float64) if is_wide else map(_norm_in_float32, flats)
        self._put_later(torch.stack(list(norms)), into, list(alike))

    def _put_later(self, values: Tensor, into: Numbers, places: Sequence[int]) -> None:
        self._waiting[queue_of(values)].add(values, partial(_put, into, places))


def _norm_in_float32(tensor: Tensor) -> Tensor:
    """Scaled by the largest element, or the squares of a tiny or a huge gradient would not fit."""
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.float32)
    peak, scaled = scaled_by_peak(tensor.reshape(-1).float())
    return torch.where(peak.isfinite(), peak * torch.linalg.vector_norm(scaled), peak)


def _put(into: Numbers, places: Sequence[int], values: Tensor) -> None:
    for at, value in zip(places, values.double().tolist(), strict=True):
        into[at] = value


def _are_all_small(tensors: Sequence[Any]) -> TypeGuard[Sequence[Tensor]]:
    """As in a tiny model, whose step is so short that a loop in Python over its tensors would show."""
    if not tensors or not _ORDINARY.issuperset(map(type, tensors)):
        return False
    return _QUICK_KINDS.issuperset(map(_KIND, tensors)) and max(map(Tensor.numel, tensors)) <= _MOST_AT_ONCE


def _small_norms(tensors: Sequence[Tensor]) -> Numbers:
    """On the CPU, one call of torch for all is what makes them cheap."""
    norms = zip(map(Tensor.item, norms_of(tensors)), tensors, strict=True)
    return [norm if LEAST_SAFE < norm < MOST_SAFE else norm_of(tensor) for norm, tensor in norms]
