"""Compares a custom backward with finite differences of its forward, along random directions."""

from __future__ import annotations

import inspect
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.experiments.backward.copied_call import CopiedCall, WriteSpy, dot
from gradtrace_cli.experiments.experiment import FunctionCall, FunctionExperiment
from gradtrace_cli.experiments.isolation import CannotRun, copied, isolated
from gradtrace_cli.model.backward_trials import BackwardTrial, Damage, Mismatch
from gradtrace_cli.model.trace import Location
from gradtrace_cli.numerics.layouts import widened
from gradtrace_cli.source.positions import TORCH
from gradtrace_cli.source.returns import return_line
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.nodes import needed_tensors
from gradtrace_cli.torch_compat.tensors import storage_key

_AGREES = 0.02
_GARBLED = 0.5  # far more than rounding moves a result, even one that is quantised
_DIRECTIONS = 6
# Relative to each element. The larger ones are for a forward that computes in float32 whatever it is given.
_STEP_SIZES = (1e-6, 1e-5, 2e-3, 1e-2)
# For a forward that computes in half precision whatever it is given, as a 4-bit product does.
_COARSE_STEP_SIZES, _AGREES_COARSELY = (0.1, 0.5), 0.05


class FiniteDifferences(FunctionExperiment):
    """The experiment that finds a custom backward which is no derivative, or which writes where it must not."""

    provides = (BackwardTrial,)

    def run(self) -> Iterator[BackwardTrial]:
        function, arguments = self.call.function, self.call.arguments
        names = _argument_names(function, len(arguments))
        device = next(tensors_in(arguments, depth=1)).device
        trial, spy = BackwardTrial(self.call.node, self.call.name), WriteSpy(self._line_of)
        with isolated([function] if function else []) as reset, torch.autocast(device.type, enabled=False):
            copy, gradients = _in_widest_type(self.call, reset, spy)
            for at, gradient in gradients.items():
                if gradient is not None and gradient.any() and (mismatch := _find_mismatch(copy, at, gradient)):
                    line = return_line(function.backward, at) if function else spy.last_line
                    trial.mismatches.append(replace(mismatch, argument=names[at], location=line))
        for argument, location in spy.damaged.items():
            damage = Damage(location or (function and return_line(function.backward)), None)
            if argument is not None:
                damage.argument = names[argument]
                damage.also_saved_by = _saver(self.call.graph, self.call.node, self.call.storages[argument])
            trial.damage.append(damage)
        yield trial

    def _line_of(self, frame: FrameType | None) -> Location | None:
        positions = self.call.positions
        while frame is not None and positions.code_of(frame).kind <= TORCH:
            if frame.f_code is BackwardCall.run.__code__:  # what lies further out is not the backward's code
                return None
            frame = frame.f_back
        return frame and positions.code_of(frame).location(frame.f_lineno)


def _in_widest_type(
    taped: FunctionCall, reset: Callable[[], None], spy: WriteSpy
) -> tuple[CopiedCall, dict[int, Tensor | None]]:
    """float64 makes the differences exact, but a kernel or a constant inside may insist on another type."""
    arguments = [copied(value) for value in taped.arguments]
    for dtype in (torch.float64, torch.float32, None):
        with suppress(RuntimeError, TypeError, ValueError, AssertionError):
            call = CopiedCall(taped.apply, arguments, reset, dtype)
            if _computes_the_same(call, arguments):
                return call, call.backward(call.incoming, spy)
    raise CannotRun("it cannot be run on copies of its arguments")


def _computes_the_same(call: CopiedCall, arguments: Sequence[Any]) -> bool:
    """As in the script's own types. A native kernel may read a wider tensor's bytes as its own type, and not raise."""
    pairs = list(zip(call.point, arguments, strict=True))
    if all(value.dtype is own.dtype for value, own in pairs if _is_float(own)):
        return True
    try:
        usual = call.forward([value.to(own.dtype) if _is_float(own) else value for value, own in pairs])
    except RuntimeError:  # its operands have several types, which only autocast lets it mix
        return True
    for wide, narrow in zip(map(widened, call.outputs), map(widened, usual), strict=True):
        expected = narrow[narrow.isfinite()]
        if not (wide[narrow.isfinite()] - expected).norm() <= _GARBLED * expected.norm():
            return False
    return True


def _argument_names(function: Any, count: int) -> list[str]:
    if function is None:
        return [f"argument {at + 1}" for at in range(count)]
    parameters = [
        p.name for p in inspect.signature(function.forward).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    named = parameters[1:] if takes_context else parameters
    return [named[at] if at < len(named) else f"argument {at + 1}" for at in range(count)]


def _saver(graph: LiveGraph, node: int, storage: int | None) -> int | None:
    """A node that backward reaches after this one, and that has saved the same memory."""
    for other in reversed(range(node)):
        if any(storage_key(tensor) == storage for tensor in needed_tensors(graph.nodes[other])):
            return other
    return None


def _find_mismatch(call: CopiedCall, at: int, gradient: Tensor) -> Mismatch | None:
    """None if the backward is right for one argument. The caller fills in the argument's name and the line."""
    sizes = _STEP_SIZES if call.point[at].dtype is torch.float64 else _STEP_SIZES[2:]
    directions = [call.direction(at) for _ in range(_DIRECTIONS)]
    claimed = [dot(gradient, direction) for direction in directions]
    if _error(claimed[:1], [call.slope(at, directions[0], sizes[0], call.incoming)]) < _AGREES / 20:
        return None
    slopes = [[call.slope(at, direction, size, call.incoming) for direction in directions] for size in sizes]
    if any(_error(claimed, measured) < _AGREES for measured in slopes):
        return None
    for size in _COARSE_STEP_SIZES if _has_half_precision(call) else ():
        if _error(claimed, [call.slope(at, way, size, call.incoming) for way in directions]) < _AGREES_COARSELY:
            return None
    if call.point[at].element_size() < 4:
        raise CannotRun("it runs only in half precision, which is too coarse for finite differences")
    trusted = _trusted_slopes(sizes, slopes, claimed)
    if trusted is None:
        return Mismatch("", None, 1.0, forward_is_flat=True)
    size, measured = trusted
    return Mismatch(
        "",
        None,
        _error(claimed, measured),
        factor=_common_factor(claimed, measured),
        forward_is_identity=any(_same(output, call.point[at]) for output in call.outputs),
        passes_through=any(_same(gradient, seed) for seed in call.incoming),
        ignores_incoming=_same(gradient, call.backward([2 * seed for seed in call.incoming])[at]),
        right_when_small=_is_right_when_small(call, at, directions[:3], size),
        has_own_input=_has_ignored_input(call),
    )


def _has_half_precision(call: CopiedCall) -> bool:
    """Whether its results have no more digits than that, although its arguments do. A small step is then lost."""
    halves = (torch.bfloat16, torch.float16)
    return any(all(torch.equal(out.to(half).to(out.dtype), out) for out in call.outputs) for half in halves)


def _trusted_slopes(
    sizes: Sequence[float], slopes: list[list[float]], claimed: list[float]
) -> tuple[float, list[float]] | None:
    """The smallest step whose slopes agree with those of the next, and those slopes. None if the forward is flat."""
    steady = [(size, a) for size, (a, b) in zip(sizes, itertools.pairwise(slopes), strict=False) if _error(a, b) < 0.1]
    sloping = [(size, measured) for size, measured in steady if any(measured)]
    if sloping:
        return sloping[0]
    if statistics.median(map(abs, slopes[0])) <= 1e-6 * statistics.median(map(abs, claimed)):
        return None
    if not steady:
        raise CannotRun("its forward is not smooth enough for finite differences")
    return steady[0]


def _common_factor(claimed: list[float], measured: list[float]) -> float | None:
    """The number by which the backward is a multiple of the derivative, if it is one."""
    factor = math.fsum(a * b for a, b in zip(claimed, measured, strict=True)) / (math.hypot(*measured) ** 2 or 1)
    return factor if _error(claimed, [factor * slope for slope in measured]) < _AGREES else None


def _is_right_when_small(call: CopiedCall, at: int, directions: list[Tensor], size: float) -> bool:
    """Whether it is right for a small, positive incoming gradient, as a backward that clips is."""
    small = [1e-4 * seed.abs() for seed in call.incoming]
    gradient = call.backward(small)[at]
    if gradient is None:
        return False
    slopes = [call.slope(at, direction, size, small) for direction in directions]
    return _error([dot(gradient, direction) for direction in directions], slopes) < _AGREES


def _has_ignored_input(call: CopiedCall) -> bool:
    constants = [at for at, value in enumerate(call.point) if _is_float(value) and at not in call.learning]
    return any(all(map(_same, call.forward(call.moved(at, call.direction(at))), call.outputs)) for at in constants)


def _error(first: Sequence[float], second: Sequence[float]) -> float:
    """Relative to the larger. NaN, which compares as no agreement, if either is not finite."""
    scale = max(math.hypot(*first), math.hypot(*second))
    return math.dist(first, second) / scale if scale else 0.0


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(widened(first), widened(second), rtol=1e-5, atol=0)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
