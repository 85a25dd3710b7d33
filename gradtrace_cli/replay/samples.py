"""Every sample's share of a gradient, with no pass for each.

The gradient G of the targets is pushed forward as a tangent. At a tensor, the gradient times that tangent, summed over
one sample's elements, is <g, G> for the gradient g that those elements alone would give the targets.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.trace import Grad
from gradtrace_cli.numerics.axes import norms_along, products_along
from gradtrace_cli.queries.causes import Batch, SampleRequest, SampleShare, SampleShares
from gradtrace_cli.replay.elements import masked, picked
from gradtrace_cli.replay.own_losses import OwnLosses
from gradtrace_cli.replay.passes import Passes, is_zero
from gradtrace_cli.replay.shares import Shares
from gradtrace_cli.replay.stops import arrivals, gradients_from, measure_together, picked_together, reached_around
from gradtrace_cli.torch_compat.tensors import Gradients

_MOST_ERROR = 0.05  # even in bfloat16


class Samples:
    """Splits a gradient by sample, for one request."""

    def __init__(self, passes: Passes, snapshot: Snapshot, request: SampleRequest) -> None:
        self._passes, self._request, self._targets = passes, request, request.targets
        self._stops = {stop.selection.tensor: stop for batch in request.batches for stop in batch}
        self._flow, self._losses = Shares(passes, request.targets), OwnLosses(passes, snapshot, request)

    def find(self) -> SampleShares:
        passes, batches = self._passes, self._request.batches
        tangents = self._flow.tangents_at({*self._stops, *self._losses.operands})
        total = self._measured([self._flow.wholes.get(target) for target in self._targets])
        with passes.edits_applied():
            self._arrived = arrivals(passes, self._stops)[0]
            if total is None or not total.finite or not total.norm:
                return SampleShares(total, list(map(self._without_shares, batches)), None)
            found = [self._with_shares(batch, tangents) for batch in batches]
            self._add_gradients(found, total)
        return SampleShares(total, found, self._rest([sample.share or 0.0 for batch in found for sample in batch]))

    def _without_shares(self, batch: Batch) -> list[SampleShare]:
        """What can still be said is which samples bring a NaN."""
        sizes = _zeros(batch)
        for stop in batch:
            if (gradient := self._arrived.get(stop.selection.tensor)) is not None:
                sizes += norms_along(picked(gradient, stop.selection), stop.axes)
        return [SampleShare(None, finite=finite) for finite in sizes.isfinite().tolist()]

    def _with_shares(self, batch: Batch, tangents: Mapping[int, Tensor | None]) -> list[SampleShare]:
        if any(stop.selection.tensor not in tangents for stop in batch):
            return list(map(SampleShare, self._shares_by_passes(batch)))
        products = _zeros(batch)
        for stop in batch:
            gradient, tangent = self._arrived.get(stop.selection.tensor), tangents[stop.selection.tensor]
            if gradient is not None and tangent is not None:
                products += products_along(picked(gradient, stop.selection), picked(tangent, stop.selection), stop.axes)
        losses = self._losses.of(batch, products, tangents, min(_MOST_ERROR, self._flow.tolerance))
        shares = map(self._flow.as_share, products.tolist())
        return list(map(SampleShare, shares, losses or [None] * len(products)))

    def _shares_by_passes(self, batch: Batch) -> list[float]:
        count, shares = math.prod(batch[0].positions), []
        for position in range(count):
            self._passes.progress("Running backward for each sample", position, count)
            by_target = dict(zip(self._targets, self._gradients_of(batch, position), strict=True))
            shares.append(self._flow.share_of_whole([by_target[target] for target in self._flow.wholes]))
        self._passes.remarks.add(
            f"There is no usable double backward for {self._flow.obstacles}, so each sample took a backward pass of "
            "its own. That is slower, and as exact."
        )
        return shares

    def _add_gradients(self, found: list[list[SampleShare]], total: Grad) -> None:
        every = [
            (sample, batch, position)
            for batch, samples in zip(self._request.batches, found, strict=True)
            for position, sample in enumerate(samples)
        ]
        largest = sorted(every, key=lambda row: row[0].rank())[: self._request.norms]
        for done, (sample, batch, position) in enumerate(largest):
            self._passes.progress("Running backward for each of the largest", done, len(largest))
            sample.grad = self._measured(self._gradients_of(batch, position)) or Grad(0.0, total.shape)
            if sample.share is not None and sample.grad.finite and sample.grad.norm:
                sample.cosine = max(-1.0, min(1.0, sample.share * total.norm / sample.grad.norm))

    def _gradients_of(self, batch: Batch, position: int) -> Gradients:
        parts = [stop.at(position) for stop in batch if stop.selection.tensor in self._arrived]
        seeds = {part.tensor: masked(self._arrived[part.tensor], part) for part in parts}
        needed = {tensor: seed for tensor, seed in seeds.items() if not is_zero(seed)}
        return gradients_from(self._passes, needed, self._targets)

    def _measured(self, gradients: Gradients) -> Grad | None:
        return measure_together(self._passes, self._targets, picked_together(self._passes, self._targets, gradients))

    def _rest(self, shares: list[float]) -> float | None:
        """Where nothing goes around the samples, their sum is an independent check."""
        passes, summed = self._passes, math.fsum(shares)
        is_narrowed = any(stop.selection.axes is not None for stop in self._stops.values())
        if is_narrowed or not reached_around(passes.graph.trace, self._stops).isdisjoint(self._targets):
            return 1 - summed
        if not abs(summed - 1) <= min(_MOST_ERROR, self._flow.tolerance * max(1.0, sum(map(abs, shares)))):
            passes.remarks.add(
                f"Warning: the samples' shares add up to {summed:.6g} and not 1. Either some backward is not linear, "
                "or nearly all of the gradient cancels between the samples."
            )
        return None


def _zeros(batch: Batch) -> Tensor:
    return torch.zeros(math.prod(batch[0].positions), dtype=torch.float64, device="cpu")
