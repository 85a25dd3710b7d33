"""Tries each custom Function's backward once, on copies, and finds the lines that give its results."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.records import Identity, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.experiments.derivative import CopiedCall, Spy, find_mismatch
from gradtrace_cli.experiments.isolation import CannotRun, copied, isolated
from gradtrace_cli.model.experiments import BackwardTrial, Damage, Unchecked
from gradtrace_cli.model.trace import Location
from gradtrace_cli.numerics.arithmetic import is_plain
from gradtrace_cli.source.positions import TORCH, CodePosition
from gradtrace_cli.source.returns import return_line
from gradtrace_cli.torch_compat.nodes import needed_tensors
from gradtrace_cli.torch_compat.tensors import is_transforming, storage_key
from gradtrace_cli.torch_compat.wrappers import is_distributed

_PLACES_FOR_EACH_CLASS = 3
_MOST_ELEMENTS = 1 << 26


@dataclass
class _Application:
    function: Any
    where: CodePosition
    arguments: list[Any]  # tensors are copies
    storages: list[int | None]  # of the originals
    result: Identity | None = None


class BackwardTrials(Probe):
    provides = (BackwardTrial,)
    costly = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._tried: dict[type, set[CodePosition]] = defaultdict(set)
        self._waiting: list[_Application] = []

    def prepare_operation(self, call: OperationCall) -> None:
        function, where = call.operation.custom, call.origin.where
        if (
            function is None
            or function.__module__.startswith("torch.")
            or not torch.is_grad_enabled()
            or is_transforming()
        ):
            return
        places = self._tried[function]
        tensors = list(tensors_in(call.args, depth=1))
        if where in places or len(places) == _PLACES_FOR_EACH_CLASS or not any(t.requires_grad for t in tensors):
            return
        places.add(where)
        storages = [storage_key(value) if isinstance(value, Tensor) else None for value in call.args]
        arguments = [_snapshot(value) for value in (*call.args, *call.kwargs.values())]
        self._waiting.append(_Application(function, where, arguments, storages))

    def after_operation(self, call: OperationCall) -> None:
        if call.operation.custom is not None and self._waiting and self._waiting[-1].result is None:
            made = [output for output in call.outputs if output.grad_fn is not None]
            self._waiting[-1].result = self.records.identify(made[0]) if made else None

    def before_backward(self, checked: CheckedCall) -> Iterator[BackwardTrial | Unchecked]:
        waiting, self._waiting = self._waiting, []
        for application in waiting:
            node = checked.built.node_of(application.result) if application.result else None
            if node is None:  # it may be in the graph of a later call
                self._tried[application.function].discard(application.where)
                continue
            try:
                yield self._trial(application, node, checked.built.graph)
            except Exception as error:  # the user's code may fail in any way on copies
                reason = error if isinstance(error, CannotRun) else f"it raised {type(error).__name__} on copies"
                yield Unchecked("wrong_backward", f"{application.function.__name__}: {reason}")

    def _trial(self, application: _Application, node: int, graph: LiveGraph) -> BackwardTrial:
        function, tensors = application.function, list(tensors_in(application.arguments, depth=1))
        if is_distributed():
            raise CannotRun("it may wait for other ranks")
        if sum(t.numel() for t in tensors) > _MOST_ELEMENTS or not all(
            is_plain(t) and not t.is_complex() for t in tensors
        ):
            raise CannotRun("its arguments are too large, complex or not dense")
        names = _argument_names(function, len(application.arguments))
        trial, spy = BackwardTrial(node), Spy(self._line_of)
        with isolated([function]) as reset, torch.autocast(tensors[0].device.type, enabled=False):
            call, gradients = _in_widest_type(application, reset, spy)
            for at, gradient in gradients.items():
                mismatch = None if gradient is None or not gradient.any() else find_mismatch(call, at, gradient)
                if mismatch is not None:
                    trial.mismatches.append(
                        replace(mismatch, argument=names[at], location=return_line(function.backward, at))
                    )
        for damaged, location in spy.damaged.items():
            damage = Damage(location or return_line(function.backward), None)
            if damaged is not None:
                damage.argument, damage.also_saved_by = (
                    names[damaged],
                    _saver(graph, node, application.storages[damaged]),
                )
            trial.damage.append(damage)
        return trial

    def _line_of(self, frame: FrameType | None) -> Location | None:
        while frame is not None and self.forward.positions.code_of(frame).kind <= TORCH:
            frame = frame.f_back
        return frame and self.forward.positions.code_of(frame).location(frame.f_lineno)


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor) and is_plain(value) and value.numel() <= _MOST_ELEMENTS:
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value


def _in_widest_type(
    application: _Application, reset: Callable[[], None], spy: Spy
) -> tuple[CopiedCall, dict[int, Tensor | None]]:
    """float64 makes the differences exact, but a kernel or a constant inside may insist on another type."""
    arguments = [copied(value) for value in application.arguments]
    for dtype in (torch.float64, torch.float32):
        with suppress(RuntimeError, TypeError, ValueError, AssertionError):
            call = CopiedCall(application.function, arguments, reset, dtype)
            return call, call.backward(call.incoming, spy)
    raise CannotRun("it runs in neither float64 nor float32")


def _argument_names(function: Any, count: int) -> list[str]:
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
