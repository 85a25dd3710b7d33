"""Norms and inner products that are accurate for any size, magnitude, dtype and layout of gradient."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradtrace_cli.numerics.layouts import flat_pair, flattened, gathered
from gradtrace_cli.numerics.transfers import fetched

_ROW = 1024  # a float32 norm of this many values is good to 1e-8; of 40 million, only to 0.3%
_CACHE_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 22
MOST_CANCELLING = 16  # how many times a norm's error may grow in a difference
LEAST_SAFE, MOST_SAFE = 1e-12, 1e15  # for a norm outside these, float32 squares underflow or overflow

Pending = float | Tensor  # a number, which may still be on a device


def read(numbers: Iterable[Pending]) -> list[float]:
    """With one wait for each device."""
    numbers = list(numbers)
    values = iter(fetched([number.reshape(1) for number in numbers if isinstance(number, Tensor)]))
    return [next(values)[0] if isinstance(number, Tensor) else number for number in numbers]


def norm_of(gradient: Tensor) -> float:
    return float(pending_norm(gradient))


def pending_norm(gradient: Tensor) -> Pending:
    """NaN if any element is not finite."""
    flat = flattened(gathered(gradient))
    if not flat.numel():
        return 0.0
    norm = quick_norm(flat) if flat.is_cpu else _quick_norm_on_device(flat)
    return careful_norm(flat)[0] if norm is None else norm


def rough_norms(tensors: Iterable[Tensor | None]) -> list[float]:
    """Good to a few digits, with one wait for a device. None counts as 0, and NaN as inf."""
    found = read(0.0 if tensor is None else _rough_norm(flattened(tensor)) for tensor in tensors)
    return [math.inf if math.isnan(norm) else norm for norm in found]


def _rough_norm(flat: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(flat, dtype=torch.promote_types(flat.dtype, torch.float32))
    return norm


def cosine_of(first: Tensor, second: Tensor) -> float | None:
    return clean_cosine(float(pending_cosine(first, second)))


def pending_cosine(first: Tensor, second: Tensor) -> Pending:
    """Not finite if there is none."""
    first, second = flat_pair(first, second)
    if not first.numel():
        return math.nan
    cosine = _quick_cosine(first, second) if first.is_cpu else None
    return careful_cosine(first, second) if cosine is None else cosine


def inner_product(first: Tensor, second: Tensor) -> float:
    return float(pending_product(first, second))


def pending_product(first: Tensor, second: Tensor) -> Pending:
    pieces = _paired_chunks(*flat_pair(first, second))
    products = [_dot(a, b) for a, b in pieces]
    product = products[0] if len(products) == 1 else torch.stack(products).sum(dtype=torch.float64)
    return float(product) if product.is_cpu else product


def share_from_norms(part: float, rest: float, whole: float) -> float | None:
    """<part, whole> / <whole, whole> by the law of cosines, which reads no tensor. None if that would lose digits."""
    if not (part and rest and whole):
        return None
    own, other = (part / whole) ** 2, (rest / whole) ** 2
    share = (1 + own - other) / 2
    return share if 1 + own + other < MOST_CANCELLING * abs(share) else None


def scaled_by_peak(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest magnitude, and the row divided by it, so that squaring loses nothing."""
    peaks = rows.abs().amax(dim=-1)
    return peaks, rows / torch.where(peaks > 0, peaks, 1.0).unsqueeze(-1)


def clean_cosine(cosine: float) -> float | None:
    return max(-1.0, min(1.0, cosine)) if math.isfinite(cosine) else None


def _chunks(flat: Tensor) -> Sequence[Tensor]:
    chunks: Sequence[Tensor] = flat.split(_CACHE_CHUNK if flat.is_cpu else _DEVICE_CHUNK)
    return chunks


def _paired_chunks(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(_chunks(first), _chunks(second), strict=True)


def stretch_norms(flat: Tensor) -> Tensor:
    """The norms of the stretches that `quick_norm` divides a tensor into. A short one at the end is left out."""
    dtype = torch.float64 if flat.dtype is torch.float64 else torch.float32
    norms: Tensor = torch.linalg.vector_norm(_as_rows(flat), dim=1, dtype=dtype)
    return norms


def in_rows(flat: Tensor, rows: Tensor) -> Tensor:
    """The elements in some of those stretches, and in the short one."""
    return torch.cat([_as_rows(flat)[rows].view(-1), flat[flat.numel() // _ROW * _ROW :]])


def _as_rows(flat: Tensor) -> Tensor:
    rest = flat.numel() % _ROW
    return (flat[:-rest] if rest else flat).view(-1, _ROW)


def quick_norm(flat: Tensor, rows: Tensor | None = None) -> float | None:
    """For the CPU. None if the values are too small, too large or not finite, which takes `careful_norm`.

    `rows` are its `stretch_norms`, if the caller has them.
    """
    size = flat.numel()
    whole = size // _ROW * _ROW
    norm = torch.linalg.vector_norm(flat[whole:], dtype=torch.float64).item() if whole < size else 0.0
    if whole:
        rows = stretch_norms(flat) if rows is None else rows
        norm = math.hypot(norm, torch.linalg.vector_norm(rows, dtype=torch.float64).item())
    if LEAST_SAFE < norm < MOST_SAFE:
        return float(norm)
    return 0.0 if norm == 0 and not flat.any() else None


def _quick_norm_on_device(flat: Tensor) -> Tensor | None:
    """In float64 the squares of a narrower type neither underflow nor overflow."""
    if flat.dtype is torch.float64:
        return None
    norms = [torch.linalg.vector_norm(chunk, dtype=torch.float64) for chunk in _chunks(flat)]
    norm: Tensor = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
    return norm.nan_to_num(math.nan, math.nan)


def plainly_has_no_direction(flat: Tensor) -> bool:
    return flat.is_cpu and (not flat.any() or bool(flat.isnan().any()))


def _quick_cosine(first: Tensor, second: Tensor) -> float | None:
    norms = quick_norm(first), quick_norm(second)
    return clean_cosine(inner_product(first, second) / (norms[0] * norms[1])) if norms[0] and norms[1] else None


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """torch.dot adds float32 in a row, and loses digits; sum adds in a tree."""
    return (first * second if torch.float64 in (first.dtype, second.dtype) else first.float() * second.float()).sum()


def careful_norm(flat: Tensor) -> Tensor:
    """The norm and the counts of NaNs and infs, as one tensor on the same device."""
    norms, nans, infs = [], [], []
    for chunk in _chunks(flat):
        peak, scaled = scaled_by_peak(chunk.double())
        norms.append(peak * torch.linalg.vector_norm(scaled))
        nans.append(chunk.isnan().sum())
        infs.append(chunk.isinf().sum())
    peak, scaled = scaled_by_peak(torch.stack(norms))
    counts = [torch.stack(found).sum().double() for found in (nans, infs)]
    return torch.stack([peak * torch.linalg.vector_norm(scaled), *counts])


def careful_cosine(first: Tensor, second: Tensor) -> Tensor:
    norms = careful_norm(first)[0], careful_norm(second)[0]
    chunks = _paired_chunks(first, second)
    return torch.stack([torch.dot(a.double() / norms[0], b.double() / norms[1]) for a, b in chunks]).sum()
