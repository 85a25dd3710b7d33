"""Measures what an optimizer's step does to the weights, from samples, so that they need no second copy.

`watch` pays at every step, so it takes the norm of each sample's change and no more. `check` looks at a few steps, and
also compares the change with the gradient.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from gradtrace_cli.model.history import MOST_SAMPLED
from gradtrace_cli.numerics.gauge import Gauge, Numbers
from gradtrace_cli.numerics.layouts import ORDINARY, flattened, is_plain, widened
from gradtrace_cli.numerics.transfers import fetched
from gradtrace_cli.torch_compat.training import subtract_each

_COMPARED = 1024  # about how many elements of a parameter are compared with their gradient
_SHAPE_AND_DEVICE = attrgetter("shape", "device")


class Update:
    """The norms of some weights, and of the change that one step makes to them. Use with grad mode off."""

    def __init__(self, parameters: Sequence[Tensor], gauge: Gauge) -> None:
        """Call before the step, and `finish` after it."""
        self._parameters, self._gauge = parameters, gauge
        self.weight_norms = gauge.norms(parameters)
        self._before = list(map(Tensor.clone, _samples_and_factors(parameters)[0]))
        self.changes: Numbers = []  # of the samples
        self.factors: Numbers = []  # from a sample's change to the whole parameter's

    def finish(self) -> None:
        samples, factors = _samples_and_factors(self._parameters)
        before, self._before = self._before, []
        self._parameters = ()  # its numbers may wait for longer than the model lives
        if list(map(_SHAPE_AND_DEVICE, before)) == list(map(_SHAPE_AND_DEVICE, samples)):  # or the step replaced one
            subtract_each(before, samples)
            self.changes, self.factors = self._gauge.norms(before), list(factors)


def _samples_and_factors(parameters: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[float]]:
    are_ordinary = set(map(type, parameters)).issubset(ORDINARY) and all(map(Tensor.is_contiguous, parameters))
    if are_ordinary and max(map(Tensor.numel, parameters), default=0) <= MOST_SAMPLED:  # each is its own sample
        return parameters, [1.0] * len(parameters)
    samples, factors = zip(*map(_sample_and_factor, parameters), strict=True)
    return samples, factors


def _sample_and_factor(parameter: Tensor) -> tuple[Tensor, float]:
    """A view of the same elements each time, and the factor from their norm to that of all."""
    if type(parameter) not in ORDINARY or not parameter.is_contiguous():
        parameter = flattened(parameter)
    size = parameter.numel()
    if size <= MOST_SAMPLED:
        return parameter, 1.0
    count, stride = _spacing(size)
    return parameter.as_strided((count,), (stride,)), math.sqrt(size / count)


@cache
def _spacing(size: int) -> tuple[int, int]:
    """A stride that shares no factor with the size, and so none with a row's length, visits all columns alike."""
    stride = -(-size // MOST_SAMPLED)
    while math.gcd(stride, size) > 1:
        stride += 1
    return -(-size // stride), stride


class StepSamples(NamedTuple):
    """The same elements of one parameter before a step and after it, and of its gradient."""

    before: Tensor
    after: Tensor
    gradient: Tensor


class StepEffect(NamedTuple):
    """What a step did to those sampled elements of a parameter that had a gradient."""

    grad_rms: float
    weight_rms: float
    change_rms: float
    moved: float  # the fraction of them that changed at all


def can_sample(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.numel() > 0


def copied_sample(tensor: Tensor) -> Tensor:
    """The same elements of every tensor of one shape, however it lies in memory, in at least single precision."""
    flat = tensor.detach().flatten()
    stride = flat.numel() // _COMPARED | 1  # an odd one, which does not stay in one column
    if stride == 1 and flat.dtype is torch.float32:  # the same, with fewer calls for a model of many small parameters
        return flat.clone()
    return flat[::stride].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def effects_of(samples: Sequence[StepSamples]) -> list[StepEffect]:
    """Samples of one kind are stacked, so that the kernels do not grow with the number of parameters."""
    by_kind: dict[object, list[int]] = defaultdict(list)
    for position, (before, _, _) in enumerate(samples):
        by_kind[len(before), before.dtype, before.device].append(position)
    rows: dict[int, Tensor] = {}
    for positions in by_kind.values():
        stacks = map(torch.stack, zip(*(samples[position] for position in positions), strict=True))
        rows.update(zip(positions, _effects_by_row(*stacks), strict=True))
    return [StepEffect(*row) for row in fetched([rows[position] for position in range(len(samples))])]


def _effects_by_row(before: Tensor, after: Tensor, gradient: Tensor) -> Tensor:
    gradient, before, after = widened(torch.stack([gradient, before, after]))
    has_gradient = gradient != 0
    columns = torch.stack([gradient, before, after - before]) * has_gradient
    count = has_gradient.sum(1).clamp_min(1)
    moved = ((after != before) & has_gradient).sum(1) / count
    return torch.cat([(columns.square().sum(2) / count).sqrt(), moved.double().unsqueeze(0)]).T
