"""Reduces gradients to numbers, accurately at any magnitude and without waiting for a GPU.

Results are filled in by `Meter.finish`, after backward: small tensors are reduced many at a time, and what is
computed on a device stays there until then.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from gradtrace_cli.model.trace import MOST_VALUES, Grad, Shape, norm_or_zero
from gradtrace_cli.numerics.arithmetic import (
    careful_cosine,
    careful_norm,
    clean_cosine,
    in_rows,
    inner_product,
    plainly_has_no_direction,
    quick_norm,
    scaled_by_peak,
    share_from_norms,
    stretch_norms,
)
from gradtrace_cli.numerics.layouts import flat_pair, flattened, gathered, plain_tensor
from gradtrace_cli.numerics.sketches import sketch_of
from gradtrace_cli.numerics.staging import Stage, can_stage, products, squares_and_counts
from gradtrace_cli.numerics.transfers import Deliveries, on_host, queue_of
from gradtrace_cli.torch_compat.accelerators import wait_for_streams

SMALL = 1024
_BATCH = 1024
_HUGE = 1 << 22  # elements; such a gradient is read from memory each time, and not from a cache
_MOST_FILLED = 1 / 8  # of its rows, for picking them out to be quicker than reading all


class HasCosine(Protocol):
    """A part of a gradient, such as an edge's, with a place for its cosine to the whole."""

    grad: Grad | None
    cosine: float | None


def is_small(gradient: Tensor) -> bool:
    plain = type(gradient) is Tensor and gradient.layout is torch.strided and not gradient.is_nested
    return plain and 0 < gradient.numel() <= SMALL and gradient.dtype.is_floating_point


def are_dense(gradients: Iterable[Tensor]) -> bool:
    return all(type(gradient) is Tensor and gradient.layout is torch.strided for gradient in gradients)


class Meter:
    """Turns the gradients of one backward pass into norms and cosines, which are complete after `finish`."""

    def __init__(self, scale: float = 1.0, sketching: bool = False) -> None:
        """Everything is reported divided by `scale`."""
        self.sketching = sketching
        self._scale = scale
        self._small: dict[object, tuple[list[Tensor], list[Grad], Shape]] = {}
        self._small_pairs: dict[object, list[tuple[Tensor, Tensor, HasCosine]]] = defaultdict(list)
        self._reduced = Deliveries()
        self._staged: dict[Hashable, Stage[Grad]] = defaultdict(lambda: Stage(squares_and_counts))
        self._staged_pairs: dict[Hashable, Stage[HasCosine]] = defaultdict(lambda: Stage(products))
        self._devices: set[torch.device] = set()  # those that hooks have given work to
        self._filled: dict[int, tuple[Grad, Tensor]] = {}  # by id, a gradient and its few rows that are not zero
        self._copies: list[tuple[Grad, Grad]] = []  # the second gets the numbers of the first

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
        `total` is what `measure` gave for the whole, and `is_sum` says that the parts add up to it."""
        if is_small(whole) and are_dense(parts):
            key = (whole.shape, whole.dtype, whole.device)
            self._small_pairs[key] += [(part, whole, owner) for part, owner in zip(parts, owners, strict=True)]
            if len(self._small_pairs[key]) >= _BATCH and whole.is_cpu:
                for batch in _pair_batches(self._small_pairs.pop(key)):
                    _align_batch(*batch)
        else:
            self._align_large(list(zip(owners, parts, strict=True)), whole, norm_or_zero(total) * self._scale, is_sum)

    def _align_large(
        self, pairs: list[tuple[HasCosine, Tensor]], whole: Tensor, whole_norm: float, is_sum: bool
    ) -> None:
        """Until `finish`, a norm is 0 unless it was quick to find, which also means that products of it are safe."""
        pairs.sort(key=lambda pair: norm_or_zero(pair[0].grad))
        norms = [norm_or_zero(owner.grad) * self._scale for owner, _ in pairs]
        # Of two parts that make up the whole, the larger has whatever share the smaller leaves. In half precision
        # their sum is too coarsely rounded for that.
        is_pair = is_sum and len(pairs) == 2 and whole.element_size() > 2
        known = share_from_norms(norms[0], norms[1], whole_norm) if is_pair and whole.is_cpu else None
        for (owner, part), norm in zip(pairs, norms, strict=True):
            if norm and whole_norm and part.is_cpu:
                share = known or self._product(owner, part, whole) / whole_norm**2
                owner.cosine = clean_cosine(share * whole_norm / norm)
                known = 1 - share if is_pair else None
            else:
                self._align_later(owner, *flat_pair(part, whole))

    def _align_later(self, owner: HasCosine, part: Tensor, whole: Tensor) -> None:
        if not part.numel() or plainly_has_no_direction(part) or plainly_has_no_direction(whole):
            return
        if can_stage(part) and can_stage(whole):
            self._staged_pairs[queue_of(whole)].add(owner, part, whole)
        else:
            self._reduced.add(careful_cosine(part, whole), partial(_take_cosine, owner))

    def align_rows(self, owners: Sequence[HasCosine], parts: Tensor, whole: Tensor) -> None:
        """As `align`, for small parts that are stacked already."""
        if whole.is_cpu and is_small(whole):
            _align_batch(owners, parts.detach().reshape(len(owners), -1), _stacked([whole]))
        else:
            self.align(owners, parts.unbind(), whole)

    def finish(self) -> None:
        for device in self._devices:
            wait_for_streams(device)  # hooks ran on whichever stream their node had
        self._finish_small()
        self._finish_large()
        for source, copy in self._copies:
            copy.norm, copy.nans, copy.infs = source.norm, source.nans, source.infs
        for pending in (self._small, self._small_pairs, self._staged, self._staged_pairs, self._devices, self._filled):
            pending.clear()
        self._copies = []

    def _finish_small(self) -> None:
        """Small gradients are brought to the CPU whole, and reduced there."""
        batches = list(self._small.values())
        pairs = [batch for waiting in self._small_pairs.values() for batch in _pair_batches(waiting)]
        stacks = [_stacked(tensors) for tensors, _, _ in batches]
        fetched = iter(on_host([*stacks, *(rows for _, *both in pairs for rows in both)]))
        for _, grads, _ in batches:
            self._reduce_batch(next(fetched), grads)
        for owners, _, _ in pairs:
            _align_batch(owners, next(fetched), next(fetched))

    def _finish_large(self) -> None:
        for stage in self._staged.values():
            self._reduced.add(stage.close(), partial(self._take_staged_norms, stage))
        for pair_stage in self._staged_pairs.values():
            self._reduced.add(pair_stage.close(), partial(_take_staged_cosines, pair_stage))
        self._reduced.deliver()

    def _take_staged_norms(self, stage: Stage[Grad], rows: Tensor) -> None:
        for grad, (squares, nans, infs) in stage.sums(rows):
            self._fill(grad, math.sqrt(squares), nans, infs)

    def _take_norm(self, grad: Grad, norm_and_counts: Tensor) -> None:
        self._fill(grad, *norm_and_counts.tolist())

    def _take_sketch(self, grad: Grad, sketch: Tensor) -> None:
        grad.sketch = (sketch / self._scale).numpy().tobytes()

    def _fill(self, grad: Grad, norm: float, nans: float, infs: float) -> None:
        grad.nans, grad.infs = int(nans), int(infs)
        if nans:
            grad.norm = math.nan
        else:
            grad.norm = math.inf if infs else norm / self._scale

    def _measure_large(self, gradient: Tensor) -> Grad:
        shape = () if gradient.is_nested else tuple(gradient.shape)
        is_sparse = gradient.layout is not torch.strided and not gradient.is_nested
        if is_sparse and 0 < math.prod(shape) <= MOST_VALUES:
            return self.measure(gradient.to_dense())[0]
        grad = Grad(0.0, shape, packed=b"" if 0 in shape and not gradient.is_complex() else None)
        if self.sketching and gradient.numel():
            dense = gradient.to_dense() if is_sparse else gradient
            self._reduced.add(sketch_of(plain_tensor(dense).reshape(-1)), partial(self._take_sketch, grad))
        self._devices.add(gradient.device)
        flat = flattened(gradient)
        norm = self._norm_on_cpu(gradient, flat, grad) if flat.is_cpu else None
        if norm is not None:
            grad.norm = norm / self._scale
        elif flat.numel():
            self._measure_later(grad, flat)
        return grad

    def _norm_on_cpu(self, gradient: Tensor, flat: Tensor, grad: Grad) -> float | None:
        """It also notes where a huge gradient is not zero, if that is in few places, as an embedding's is."""
        if flat.numel() < _HUGE or not _lies_in_order(gradient):
            return quick_norm(flat)
        rows = stretch_norms(flat)
        filled = rows.nonzero().view(-1)
        if len(filled) < _MOST_FILLED * len(rows):
            self._filled[id(grad)] = (grad, filled)
        return quick_norm(flat, rows)

    def _product(self, owner: HasCosine, part: Tensor, whole: Tensor) -> float:
        _, filled = self._filled.get(id(owner.grad), (None, None))
        if filled is not None and _lies_in_order(part) and _lies_in_order(whole):
            part, whole = (in_rows(flat, filled) for flat in flat_pair(part, whole))
        return inner_product(part, whole)

    def _measure_later(self, grad: Grad, flat: Tensor) -> None:
        if can_stage(flat):
            self._staged[queue_of(flat)].add(grad, flat)
        else:
            self._reduced.add(careful_norm(flat), partial(self._take_norm, grad))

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
            for grad, row in zip(grads, rows, strict=True):
                self._take_sketch(grad, sketch_of(row))


def measure(gradient: Tensor | None, scale: float = 1.0) -> Grad | None:
    """For use outside a backward pass, where waiting is fine."""
    if gradient is None:
        return None
    meter = Meter(scale)
    grad = meter.measure(gradient.detach())[0]
    meter.finish()
    return grad


def _lies_in_order(gradient: Tensor) -> bool:
    return are_dense([gradient]) and not gradient.is_nested and gradient.is_contiguous()


def _take_cosine(owner: HasCosine, cosine: Tensor) -> None:
    owner.cosine = clean_cosine(cosine.item())


def _take_staged_cosines(stage: Stage[HasCosine], rows: Tensor) -> None:
    for owner, (product, *both_squares) in stage.sums(rows):
        norms = math.prod(map(math.sqrt, both_squares))
        owner.cosine = clean_cosine(product / norms) if norms else None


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
