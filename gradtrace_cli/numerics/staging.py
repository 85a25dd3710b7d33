"""Reduces many gradients on a device with a few kernels, and without waiting for it.

Each gradient costs one copy, into some rows of a float64 buffer. A full buffer is reduced row by row, and the rows
are added up on the CPU at the end. The square of any narrower number fits in float64, so nothing needs scaling.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

Owner = TypeVar("Owner")
# From one buffer for each operand, a few numbers for each row.
Reduction = Callable[..., list[Tensor]]

_ROW = 1024
_ROWS = 256
# A larger gradient is reduced alone, since its size and not the launch of a kernel is then what costs time.
_MOST_STAGED = _ROW * _ROWS // 2
_CHUNK = 1 << 22  # bounds the float64 copy of such a gradient


def can_stage(gradient: Tensor) -> bool:
    return not gradient.is_cpu and gradient.dtype is not torch.float64


def squares_and_counts(rows: Tensor) -> list[Tensor]:
    """The sum of squares, and the numbers of NaNs and infs."""
    counts = [found.sum(dim=1, dtype=torch.float64) for found in (rows.isnan(), rows.isinf())]
    return [torch.linalg.vector_norm(rows, dim=1).square(), *counts]


def products(first: Tensor, second: Tensor) -> list[Tensor]:
    """The inner product, and the two sums of squares."""
    return [(a * b).sum(dim=1) for a, b in ((first, second), (first, first), (second, second))]


class Stage(Generic[Owner]):
    """A buffer on a device, in which gradients are collected so that they can be reduced together.

    It serves one stream, since another could still be writing to the buffer when it is reduced.
    """

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._buffers: list[Tensor] = []
        self._waiting: list[tuple[Owner, int]] = []  # with the number of rows of each
        self._used = 0
        self._reduced: list[Tensor] = []
        self._owners: list[tuple[Owner, int]] = []  # in the order of the reduced rows

    def add(self, owner: Owner, *operands: Tensor) -> None:
        """The operands have one shape, and are not read again once this returns."""
        size = operands[0].numel()
        if size > _MOST_STAGED:
            self._reduce_alone(owner, operands)
            return
        rows = -(-size // _ROW)
        if self._used + rows > _ROWS:
            self._flush()
        if not self._buffers:
            self._buffers = [operand.new_zeros(_ROWS * _ROW, dtype=torch.float64) for operand in operands]
        start = self._used * _ROW
        for buffer, operand in zip(self._buffers, operands, strict=True):
            buffer[start : start + size].view(operand.shape).copy_(operand)
        self._waiting.append((owner, rows))
        self._used += rows

    def close(self) -> Tensor:
        """The numbers of all rows, still on the device."""
        self._flush()
        return torch.cat(self._reduced)

    def sums(self, fetched: Tensor) -> Iterator[tuple[Owner, list[float]]]:
        """Each owner's numbers, from a copy on the CPU of what `close` gave."""
        parts = fetched.split([rows for _, rows in self._owners])
        for (owner, _), part in zip(self._owners, parts, strict=True):
            yield owner, part.sum(dim=0).tolist()

    def _flush(self) -> None:
        if self._waiting:
            self._reduce([buffer.view(_ROWS, _ROW)[: self._used] for buffer in self._buffers])
            self._owners += self._waiting
            self._buffers, self._waiting, self._used = [], [], 0

    def _reduce_alone(self, owner: Owner, operands: Sequence[Tensor]) -> None:
        chunks = [operand.reshape(-1).split(_CHUNK) for operand in operands]
        for pieces in zip(*chunks, strict=True):
            self._reduce([piece.double().unsqueeze(0) for piece in pieces])
        self._owners.append((owner, len(chunks[0])))

    def _reduce(self, operands: Sequence[Tensor]) -> None:
        self._reduced.append(torch.stack(self._reduction(*operands), dim=1))
