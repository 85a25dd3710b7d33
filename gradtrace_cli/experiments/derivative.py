"""Compares a custom Function's backward with finite differences of its forward, along random directions."""

from __future__ import annotations

import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtrace_cli.capture.operations import describe_function
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.experiments.isolation import CannotRun, copied
from gradtrace_cli.model.experiments import Mismatch
from gradtrace_cli.model.trace import Location
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.tensors import storage_key

_AGREES = 0.02
_DIRECTIONS = 6
# Relative to each element. The larger ones are for a forward that computes in float32 whatever it is given.
_STEP_SIZES = (1e-6, 1e-5, 2e-3, 1e-2)
_JITTER = 0.01


class CopiedCall:
    """One call of a Function, on copies of its arguments."""

    def __init__(
        self, function: Any, arguments: Sequence[Any], reset: Callable[[], None], dtype: torch.dtype | None
    ) -> None:
        self._function, self._reset = function, reset
        self._generator = torch.Generator().manual_seed(0)
        self.learning = [at for at, value in enumerate(arguments) if isinstance(value, Tensor) and value.requires_grad]
        self.point = [_as_type(value, dtype) for value in arguments]
        for at in self.learning:  # off the ties and limits at which there is no derivative
            self.point[at] = self.point[at] + _JITTER * self.direction(at)
        self.outputs = self.forward(self.point)
        self.differentiable = [True] * len(self.outputs)
        # Not 1, or a backward that forgets the incoming gradient would pass.
        self.incoming = [
            1.7 * self._noise(out) if out.numel() > 1 else torch.full_like(out, 1.7) for out in self.outputs
        ]

    def direction(self, at: int) -> Tensor:
        """Zeros stay zero and a symmetric matrix symmetric, since the Function may rely on that."""
        value: Tensor = self.point[at]
        noise = self._noise(value)
        if value.dim() > 1 and value.shape[-1] == value.shape[-2] and torch.allclose(value, value.mT, atol=1e-6):
            return (noise + noise.mT) * (value.abs() + value.mT.abs()) / 4
        return noise * value.abs() if value.any() else noise

    def forward(self, point: Sequence[Any]) -> list[Tensor]:
        self._reset()
        with torch.no_grad():
            return _float_outputs(self._function.apply(*map(_fresh, point)))

    def backward(self, incoming: Sequence[Tensor], spy: Spy | None = None) -> dict[int, Tensor | None]:
        self._reset()
        with torch.enable_grad():
            leaves = {at: self.point[at].clone().requires_grad_() for at in self.learning}
            arguments = [_fresh(leaves.get(at, value)) for at, value in enumerate(self.point)]
            outputs = _float_outputs(self._function.apply(*arguments))
        pairs = [(out, seed.clone()) for out, seed in zip(outputs, incoming, strict=True) if out.requires_grad]
        roots, seeds = zip(*pairs, strict=True)
        with spy.watching(arguments, seeds) if spy else nullcontext():
            results = BackwardCall.for_gradients(roots, seeds, list(leaves.values())).run()
        self.differentiable = [out.requires_grad for out in outputs]
        return dict(zip(leaves, results, strict=True))

    def slope(self, at: int, direction: Tensor, step: float, incoming: Sequence[Tensor]) -> float:
        """Of the outputs, weighted by the incoming gradient, along a direction of one argument."""
        above, below = (self.forward(self.moved(at, sign * step * direction)) for sign in (1, -1))
        parts = zip(above, below, incoming, self.differentiable, strict=True)
        return sum(_dot(high.double() - low.double(), seed) for high, low, seed, counts in parts if counts) / (2 * step)

    def moved(self, at: int, change: Tensor) -> list[Any]:
        return [value + change if index == at else value for index, value in enumerate(self.point)]

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like.device, like.dtype)


class Spy(TorchFunctionMode):
    """Notices a backward that changes its arguments or the incoming gradient, and at which line."""

    def __init__(self, locate: Callable[[FrameType], Location | None]) -> None:
        super().__init__()
        self.damaged: dict[int | None, Location | None] = {}  # by argument, or None for the incoming gradient
        self._locate = locate
        self._lines: dict[int | None, Location | None] = {}  # by storage

    @contextmanager
    def watching(self, arguments: Sequence[Any], seeds: Sequence[Tensor]) -> Iterator[None]:
        watched: list[tuple[int | None, Any]] = [*enumerate(arguments), *((None, seed) for seed in seeds)]
        before = [(at, value, value.detach().clone()) for at, value in watched if isinstance(value, Tensor)]
        with self:
            yield
        for at, value, old in before:
            if not torch.allclose(value.detach(), old, rtol=0, atol=0, equal_nan=True):
                self.damaged[at] = self._lines.get(storage_key(value))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for tensor in describe_function(func).written_to(args, kwargs or {}):
            self._lines.setdefault(storage_key(tensor), self._locate(sys._getframe(1)))
        return func(*args, **(kwargs or {}))


def find_mismatch(call: CopiedCall, at: int, gradient: Tensor) -> Mismatch | None:
    """None if the backward is right for one argument. The caller fills in the argument's name and the line."""
    incoming, precise = call.incoming, call.point[at].dtype is torch.float64
    sizes = _STEP_SIZES if precise else _STEP_SIZES[2:]
    directions = [call.direction(at) for _ in range(_DIRECTIONS)]
    claimed = [_dot(gradient, direction) for direction in directions]
    if _error(claimed[:1], [call.slope(at, directions[0], sizes[0], incoming)]) < _AGREES / 20:
        return None
    slopes = [[call.slope(at, direction, size, incoming) for direction in directions] for size in sizes]
    if any(_error(claimed, measured) < _AGREES for measured in slopes):
        return None
    steady = [(size, a) for size, (a, b) in zip(sizes, itertools.pairwise(slopes), strict=False) if _error(a, b) < 0.1]
    is_flat = statistics.median(map(abs, slopes[0])) <= 1e-6 * statistics.median(map(abs, claimed))
    if is_flat and not any(any(measured) for _, measured in steady):
        return Mismatch("", None, 1.0, forward_is_flat=True)
    if not steady:
        raise CannotRun("its forward is too rough for finite differences")
    size, measured = next((pair for pair in steady if any(pair[1])), steady[0])
    found = Mismatch("", None, _error(claimed, measured))
    factor = math.fsum(a * b for a, b in zip(claimed, measured, strict=True)) / (math.hypot(*measured) ** 2 or 1)
    if _error(claimed, [factor * slope for slope in measured]) < _AGREES:
        found.factor = factor
    found.forward_is_identity = any(_same(output, call.point[at]) for output in call.outputs)
    found.passes_through = any(_same(gradient, seed) for seed in incoming)
    found.ignores_incoming = _same(gradient, call.backward([2 * seed for seed in incoming])[at])
    small = [1e-4 * seed.abs() for seed in incoming]
    gentle = call.backward(small)[at]
    gentle_slopes = [call.slope(at, direction, size, small) for direction in directions[:3]]
    found.right_when_small = (
        gentle is not None and _error([_dot(gentle, d) for d in directions[:3]], gentle_slopes) < _AGREES
    )
    found.has_own_input = _has_ignored_input(call)
    return found


def _has_ignored_input(call: CopiedCall) -> bool:
    constants = [at for at, value in enumerate(call.point) if _is_float(value) and at not in call.learning]
    return any(all(map(_same, call.forward(call.moved(at, call.direction(at))), call.outputs)) for at in constants)


def _error(first: Sequence[float], second: Sequence[float]) -> float:
    """Relative to the larger. NaN, which compares as no agreement, if either is not finite."""
    scale = max(math.hypot(*first), math.hypot(*second))
    return math.dist(first, second) / scale if scale else 0.0


def _dot(first: Tensor, second: Tensor) -> float:
    return float((first.to_dense().double() * second.double()).sum())


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(first.double(), second.double(), rtol=1e-5, atol=0)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _as_type(value: Any, dtype: torch.dtype | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(dtype) if dtype and value.is_floating_point() else value.detach()


def _fresh(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copied(value)


def _float_outputs(result: object) -> list[Tensor]:
    return [output for output in tensors_in(result, depth=1) if output.is_floating_point()]
