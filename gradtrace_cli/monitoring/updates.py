"""Measures how far a step moves each parameter, without a second copy of the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from gradtrace_cli.model.history import MOST_SAMPLED, Parameter
from gradtrace_cli.numerics.arithmetic import flattened
from gradtrace_cli.numerics.gauge import ORDINARY, Gauge, Numbers


def described(name: str, parameter: Tensor, group: int = 0) -> Parameter:
    return Parameter(name, group, parameter.dim() > 1, parameter.numel() > MOST_SAMPLED)


class Update:
    """Made before the step. Call with grad mode off."""

    def __init__(self, parameters: Sequence[Tensor], gauge: Gauge) -> None:
        self._parameters, self._gauge = parameters, gauge
        self.weight_norms = gauge.norms(parameters)
        self._before = [sample.clone() for sample, _ in map(_sample, parameters)]
        self.changes: Numbers = []  # of the samples
        self.factors: Numbers = []  # from a sample's change to the whole parameter's

    def finish(self) -> None:
        samples, factors = zip(*map(_sample, self._parameters), strict=True)
        before, self._before = self._before, []
        self._parameters = ()  # its numbers may wait for longer than the model lives
        if all(old.shape == new.shape and old.device == new.device for old, new in zip(before, samples, strict=True)):
            torch._foreach_sub_(before, samples)
            self.changes, self.factors = self._gauge.norms(before), list(factors)


def _sample(parameter: Tensor) -> tuple[Tensor, float]:
    """The same elements each time."""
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
