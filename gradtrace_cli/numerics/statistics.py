"""Reduces gradients to numbers, accurately at any magnitude and without waiting for a GPU.

Results are filled in by `Meter.finish`, after backward: small tensors are reduced many at a time, and what is
computed on a device stays there until then.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from gradtrace_cli.model.trace import MOST_VALUES, Grad, Shape, norm_or_zero
from gradtrace_cli.numerics.arithmetic import (
    careful_cosine,
    careful_norm,
    clean_cosine,
    flat_pair,
    flattened,
    gathered,
    inner_product,
    plain_tensor,
    plainly_has_no_direction,
    quick_norm,
    scaled_by_peak,
    share_from_norms,
)
from gradtrace_cli.numerics.sketches import sketch_of
from gradtrace_cli.numerics.staging import Stage, can_stage, products, squares_and_counts
from gradtrace_cli.numerics.transfers import on_host, queue_of

SMALL = 1024
_BATCH = 1024


class HasCosine(Protocol):
    grad: Grad | None
    cosine: float | None


def is_small(gradient: Tensor) -> bool:
    plain = type(gradient) is Tensor and gradient.layout is torch.strided and not gradient.is_nested
    return plain and 0 < gradient.numel() <= SMALL and gradient.dtype.is_floating_point


def are_dense(gradients: Iterable[Tensor]) -> bool:
    return all(type(gradient) is Tensor and gradient.layout is torch.strided for gradient in gradients)


class Meter:
    def __init__(self, scale: float = 1.0, sketching: bool = False) -> None:
        """Everything is reported divided by `scale`."""
        self.sketching = sketching
        self._sketches: list[tuple[Tensor, Grad]] = []
        self._scale = scale
        self._small: dict[object, tuple[list[Tensor], list[Grad], Shape]] = {}
        self._small_pairs: dict[object, list[tuple[Tensor, Tensor, HasCosine]]] = defaultdict(list)
        self._on_device: list[tuple[Tensor, Grad | HasCosine]] = []
        self._staged: dict[Hashable, Stage[Grad]] = defaultdict(lambda: Stage(squares_and_counts))
        self._staged_pairs: dict[Hashable, Stage[HasCosine]] = defaultdict(lambda: Stage(products))
        self._devices: set[torch.device] = set()  # those that hooks have given work to
        self._copies: list[tuple[Grad, Grad]] = []

    def measure(self, gradient: Tensor, kind: object = None, copying: bool = True) -> tuple[Grad, Tensor]:
        """Also gives the tensor to pass to `align`. A small one is read later, so unless told that nothing will
        write to it, that is a copy. `kind`, equal for equal shape, dtype and device, saves asking torch for those."""
        batch = self._small.get(kind)
        if batch is None or type(gradient) is not Tensor or gradient.layout is not torch.strided:
            gradient = gathered(gradient)
            if not is_small(gradient):
                return self._measure_large(gradient), gradient
            kind = kind or (gradient.shape, gradient.dtype, gradient.device)
            batch = self._small.setdefault(kind, ([], [], tuple(gradient.shape)))
            self._devices.add(gradient.device)
        tensors, grads, shape = batch
        grad, kept = Grad(0.0, shape), gradient.clone() if copying else gradient
        tensors.append(kept)
        grads.append(grad)
        if len(grads) == _BATCH and gradient.is_cpu:
            del self._small[kind]
            self._reduce_batch(_stacked(tensors), grads)
        return grad, kept

    def reshaped(self, grad: Grad, shape: Shape) -> Grad:
        """The numbers of a large gradient that has only been rearranged."""
        self._copies.append((grad, Grad(grad.norm, shape)))
        return self._copies[-1][1]

    def align(
        self,
        owners: Sequence[HasCosine],
        parts: Sequence[Tensor],
        whole: Tensor,
        total: Grad | None = None,
        is_sum: bool = False,
    ) -> None:
        """Set each owner's cosine between its part and the whole, or None if either is zero or not finite.
        `total` is what `measure` gave for the whole."""
        if is_small(whole) and are_dense(parts):
            key = (whole.shape, whole.dtype, whole.device)
            self._small_pairs[key] += [(part, whole, owner) for part, owner in zip(parts, owners, strict=True)]
            if len(self._small_pairs[key]) >= _BATCH and whole.is_cpu:
                for batch in _pair_batches(self._small_pairs.pop(key)):
                    _align_batch(*batch)
            return
        # Until `finish`, a norm is 0 unless it was quick to find, which also means that products of it are safe.
        # Of two parts that make up the whole, the larger has whatever share the smaller leaves.
        pairs = sorted(zip(owners, parts, strict=True), key=lambda pair: norm_or_zero(pair[0].grad))
        norms = [norm_or_zero(owner.grad) * self._scale for owner, _ in pairs]
        whole_norm = norm_or_zero(total) * self._scale
        is_pair = is_sum and len(pairs) == 2 and whole.element_size() > 2
        known = share_from_norms(norms[0], norms[1], whole_norm) if is_pair and whole.is_cpu else None
        for (owner, part), norm in zip(pairs, norms, strict=True):
            if norm and whole_norm and part.is_cpu:
                share = known or inner_product(part, whole) / whole_norm**2
                owner.cosine = clean_cosine(share * whole_norm / norm)
                known = 1 - share if is_pair else None
            elif (flat := flat_pair(part, whole))[0].numel() and not any(map(plainly_has_no_direction, flat)):
                if all(map(can_stage, flat)):
                    self._staged_pairs[queue_of(flat[1])].add(owner, *flat)
                else:
                    self._on_device.append((careful_cosine(*flat), owner))

    def align_rows(self, owners: Sequence[HasCosine], parts: Tensor, whole: Tensor) -> None:
        """As `align`, for small parts that are stacked already."""
        if whole.is_cpu and is_small(whole):
            _align_batch(owners, parts.detach().reshape(len(owners), -1), _stacked([whole]))
        else:
            self.align(owners, parts.unbind(), whole)

    def finish(self) -> None:
        for device in self._devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # hooks ran on whichever stream their node had
        self._finish_small()
        self._finish_large()
        for source, copy in self._copies:
            copy.norm, copy.nans, copy.infs = source.norm, source.nans, source.infs
        for pending in (self._small, self._small_pairs, self._staged, self._staged_pairs, self._devices):
            pending.clear()
        self._on_device, self._copies, self._sketches = [], [], []

    def _finish_small(self) -> None:
        batches = list(self._small.values())
        pairs = [batch for waiting in self._small_pairs.values() for batch in _pair_batches(waiting)]
        stacks = [_stacked(tensors) for tensors, _, _ in batches]
        fetched = iter(on_host([*stacks, *(rows for _, *both in pairs for rows in both)]))
        for _, grads, _ in batches:
            self._reduce_batch(next(fetched), grads)
        for owners, _, _ in pairs:
            _align_batch(owners, next(fetched), next(fetched))

    def _finish_large(self) -> None:
        staged = [stage.close() for stages in (self._staged, self._staged_pairs) for stage in stages.values()]
        fetched = iter(on_host([*staged, *(result for result, _ in (*self._on_device, *self._sketches))]))
        for stage in self._staged.values():
            for grad, (squares, nans, infs) in stage.sums(next(fetched)):
                self._fill(grad, math.sqrt(squares), nans, infs)
        for pair_stage in self._staged_pairs.values():
            for aligned, (product, *both_squares) in pair_stage.sums(next(fetched)):
                norms = math.prod(map(math.sqrt, both_squares))
                aligned.cosine = clean_cosine(product / norms) if norms else None
        for _, owner in self._on_device:
            if isinstance(owner, Grad):
                self._fill(owner, *next(fetched).tolist())
            else:
                owner.cosine = clean_cosine(next(fetched).item())
        for _, grad in self._sketches:
            grad.sketch = (next(fetched) / self._scale).numpy().tobytes()

    def _fill(self, grad: Grad, norm: float, nans: float, infs: float) -> None:
        grad.nans, grad.infs = int(nans), int(infs)
        grad.norm = math.nan if nans else math.inf if infs else norm / self._scale

    def _measure_large(self, gradient: Tensor) -> Grad:
        shape = () if gradient.is_nested else tuple(gradient.shape)
        if gradient.layout is not torch.strided and not gradient.is_nested and 0 < math.prod(shape) <= MOST_VALUES:
            return self.measure(gradient.to_dense())[0]
        grad = Grad(0.0, shape, packed=b"" if 0 in shape and not gradient.is_complex() else None)
        if self.sketching and gradient.numel():
            dense = gradient if gradient.layout is torch.strided or gradient.is_nested else gradient.to_dense()
            self._sketches.append((sketch_of(plain_tensor(dense).reshape(-1)), grad))
        self._devices.add(gradient.device)
        flat = flattened(gradient)
        norm = quick_norm(flat) if flat.is_cpu else None
        if norm is not None:
            grad.norm = norm / self._scale
        elif flat.numel() and can_stage(flat):
            self._staged[queue_of(flat)].add(grad, flat)
        elif flat.numel():
            self._on_device.append((careful_norm(flat), grad))
        return grad

    def _reduce_batch(self, stacked: Tensor, grads: list[Grad]) -> None:
        rows = stacked.double()
        units, scaled = _safe_to_square(rows, stacked.dtype)
        sizes = torch.linalg.vector_norm(scaled, dim=1)
        for grad, norm in zip(grads, (units * sizes / self._scale).tolist(), strict=True):
            grad.norm = norm
        for row in (~sizes.isfinite()).nonzero().flatten().tolist():
            self._fill(grads[row], 0.0, int(rows[row].isnan().sum()), int(rows[row].isinf().sum()))
        if rows.shape[1] <= MOST_VALUES:
            narrow = stacked.dtype is not torch.float64 and self._scale == 1
            values = rows.float() if narrow else rows / self._scale
            packed, width = values.numpy().tobytes(), rows.shape[1] * values.element_size()
            for grad, start in zip(grads, range(0, len(packed), width), strict=True):
                grad.packed = packed[start : start + width]
        elif self.sketching:
            self._sketches += zip(map(sketch_of, rows), grads, strict=True)


def measure(gradient: Tensor | None, scale: float = 1.0) -> Grad | None:
    """For use outside a backward pass, where waiting is fine."""
    if gradient is None:
        return None
    meter = Meter(scale)
    grad = meter.measure(gradient.detach())[0]
    meter.finish()
    return grad


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).detach().reshape(len(tensors), -1)


def _safe_to_square(rows: Tensor, original: torch.dtype) -> tuple[Tensor | float, Tensor]:
    """A unit for each float64 row, and the rows in those units. The squares of a narrower type fit as they are."""
    return scaled_by_peak(rows) if original is torch.float64 else (1.0, rows)


def _pair_batches(
    pairs: list[tuple[Tensor, Tensor, HasCosine]],
) -> Iterator[tuple[Sequence[HasCosine], Tensor, Tensor]]:
    for start in range(0, len(pairs), _BATCH):
        parts, wholes, owners = zip(*pairs[start : start + _BATCH], strict=True)
        one_whole = all(whole is wholes[0] for whole in wholes)  # a weight with many uses
        yield owners, _stacked(parts), _stacked(wholes[:1] if one_whole else wholes)


def _align_batch(owners: Sequence[HasCosine], parts: Tensor, wholes: Tensor) -> None:
    parts, wholes = (_safe_to_square(rows.double(), rows.dtype)[1] for rows in (parts, wholes))
    cosines = (parts * wholes).sum(dim=1) / (parts.norm(dim=1) * wholes.norm(dim=1))
    for owner, cosine in zip(owners, cosines.clamp(-1, 1).tolist(), strict=True):
        owner.cosine = None if math.isnan(cosine) else cosine
