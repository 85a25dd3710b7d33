"""Brings values from a device to the CPU in batches, since each trip waits for all of the device's work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import psutil
import torch
from torch import Tensor

from gradtrace_cli.torch_compat.accelerators import current_stream, free_on


class Deliveries:
    """Small results that may still be on a device, each with the function that takes it once it is on the CPU."""

    def __init__(self) -> None:
        self._results: list[Tensor] = []
        self._takers: list[Callable[[Tensor], None]] = []

    def add(self, result: Tensor, take: Callable[[Tensor], None]) -> None:
        self._results.append(result)
        self._takers.append(take)

    def deliver(self) -> None:
        """Waits once for each device. What a taker adds stays for the next time."""
        results, takers = self._results, self._takers
        self._results, self._takers = [], []
        for take, result in zip(takers, on_host(results), strict=True):
            take(result)


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same small tensors of real numbers on the CPU, with one wait for each device."""
    found = list(tensors)
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            by_device[tensor.device].append(position)
    for positions in by_device.values():
        parts = _joined([tensors[position] for position in positions]).cpu()
        sizes = [tensors[position].numel() for position in positions]
        for position, part in zip(positions, parts.split(sizes), strict=True):
            found[position] = part.view(tensors[position].shape).to(tensors[position].dtype)
    return found


def fetched(flats: Sequence[Tensor]) -> list[list[float]]:
    """The values of several small, flat tensors, with one wait for each device."""
    return [flat.double().tolist() for flat in on_host(flats)]


def queue_of(tensor: Tensor) -> Hashable:
    """Equal for work that a device does in order."""
    return tensor.device, current_stream(tensor.device)


def free_bytes(device: torch.device) -> float:
    """A device that does not tell, as Apple's, is taken to share the memory of the CPU."""
    free = free_on(device)
    return float(psutil.virtual_memory().available) if free is None else free


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """cat widens its operands to a type that holds them all, except for the 8-bit floats."""
    flats = [tensor.detach().reshape(-1) for tensor in tensors]
    return torch.cat(
        [flat.float() if flat.is_floating_point() and flat.element_size() == 1 else flat for flat in flats]
    )
