"""Copies the arguments of the first few calls of each custom Function, and runs the experiments on each call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.records import Identity, tensors_in
from gradtrace_cli.capture.session import Session
from gradtrace_cli.experiments.experiment import Experimenter, FunctionCall, FunctionExperiment
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import is_transforming, storage_key
from gradtrace_cli.torch_compat.wrappers import is_distributed

_PLACES_FOR_EACH_CLASS = 3
_MOST_ELEMENTS = 1 << 26


@dataclass
class _Waiting:
    """A call whose node has yet to be found in a graph."""

    function: Any
    where: CodePosition
    arguments: list[Any]  # tensors are copies
    storages: list[int | None]  # of the originals
    result: Identity | None = None


class FunctionCalls(Experimenter):
    """The probe that records calls of custom Functions."""

    def __init__(self, session: Session, experiments: Sequence[type[FunctionExperiment]]) -> None:
        super().__init__(session, experiments)
        self._tried: dict[type, set[CodePosition]] = defaultdict(set)
        self._waiting: list[_Waiting] = []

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
        self._waiting.append(_Waiting(function, where, arguments, storages))

    def after_operation(self, call: OperationCall) -> None:
        if call.operation.custom is not None and self._waiting and self._waiting[-1].result is None:
            made = [output for output in call.outputs if output.grad_fn is not None]
            self._waiting[-1].result = self.records.identify(made[0]) if made else None

    def before_backward(self, checked: CheckedCall) -> Iterator[object]:
        waiting, self._waiting = self._waiting, []
        for call in waiting:
            node = checked.built.node_of(call.result) if call.result else None
            if node is None:  # it may be in the graph of a later call
                self._tried[call.function].discard(call.where)
            elif (obstacle := _obstacle(call.arguments)) is not None:
                yield from self.none_can_run(f"{call.function.__name__}: {obstacle}")
            else:
                graph, positions = checked.built.graph, self.forward.positions
                taped = FunctionCall(call.function, call.arguments, call.storages, node, graph, positions)
                yield from self.evidence_from(taped, partial(_explain, call.function))


def _obstacle(arguments: list[Any]) -> str | None:
    if is_distributed():
        return "it may wait for other ranks"
    tensors = list(tensors_in(arguments, depth=1))
    is_dense_and_real = all(is_plain(tensor) and not tensor.is_complex() for tensor in tensors)
    if not is_dense_and_real or sum(tensor.numel() for tensor in tensors) > _MOST_ELEMENTS:
        return "its arguments are too large, complex or not dense"
    return None


def _explain(function: type, error: Exception) -> str:
    reason = error if isinstance(error, CannotRun) else f"it raised {type(error).__name__} on copies"
    return f"{function.__name__}: {reason}"


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor) and is_plain(value) and value.numel() <= _MOST_ELEMENTS:
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value
