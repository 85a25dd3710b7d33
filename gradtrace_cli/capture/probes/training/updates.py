"""Measures what each optimizer step does to a sample of each parameter, and whether that lasts."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.forward import parameters_of
from gradtrace_cli.capture.live_graph import type_name
from gradtrace_cli.capture.records import TensorRecord
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Site
from gradtrace_cli.model.updates import UpdateOutcome, WeightUpdate
from gradtrace_cli.numerics.updates import StepEffect, StepSamples, can_sample, copied_sample, effects_of
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.patches import Patches


@dataclass
class _Stepped:
    record: TensorRecord
    before: Tensor
    after: Tensor
    last_write: object  # the parameter's, when the step ended
    was_read: bool = False  # by the script, before anything overwrote it


class Updates(Probe):
    """The probe that measures each step's change to the weights, and notices when the script then undoes it."""

    provides = (WeightUpdate, UpdateOutcome)
    costly = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._before: dict[int, Tensor] = {}  # by id of the parameter, while its optimizer steps
        self._stepped: dict[int, _Stepped] = {}  # by key, since the last backward call
        self._schedulers: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.wrap(LRScheduler, "__init__", self._add_scheduler)

    def before_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        self._before.update((id(p), copied_sample(p)) for p in parameters_of(optimizer) if can_sample(p))

    def after_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        measured, samples = [], []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                before = self._before.pop(id(parameter), None)
                if before is not None and parameter.grad is not None and can_sample(parameter.grad):
                    record, after = self.records.of(parameter), copied_sample(parameter)
                    self._stepped[record.key] = _Stepped(record, before, after, record.last_write)
                    measured.append((parameter, group.get("lr")))
                    samples.append(StepSamples(before, after, copied_sample(parameter.grad)))
        for (parameter, rate), effect in zip(measured, effects_of(samples), strict=True):
            if 0 < effect.grad_rms < math.inf:
                self.session.emit(self._described(parameter, optimizer, rate, effect))

    def _described(self, parameter: Tensor, optimizer: Optimizer, rate: Any, effect: StepEffect) -> WeightUpdate:
        record = self.records.of(parameter)
        update = WeightUpdate(record.key, None if rate is None else float(rate), *effect)
        update.dtype, update.scheduled_at = type_name(parameter.dtype), self._schedulers.get(optimizer)
        update.typed_at = record.cast_at.site if record.cast_at else None
        update.is_stock = type(optimizer).__module__.startswith("torch.optim.")
        return update

    def after_operation(self, call: OperationCall) -> None:
        """Reptile and federated clients also put their weights back, but only after taking the result."""
        if not self._stepped or call.operation.is_view:
            return
        outputs = call.outputs
        if any(output.grad_fn is not None for output in outputs):
            return
        for tensor in call.inputs:
            record = self.records.get(tensor)
            stepped = self._stepped.get((record.alias_of or record).key) if record else None
            is_unwritten = stepped is not None and stepped.record.last_write is stepped.last_write
            if stepped is not None and is_unwritten and not any(tensor is output for output in outputs):
                stepped.was_read = True

    def before_backward(self, checked: CheckedCall) -> Iterable[object]:
        stepped, self._stepped = self._stepped, {}
        for key, found in stepped.items():
            self.session.emit(UpdateOutcome(key, _overwritten_at(found)))
        return ()

    def _add_scheduler(
        self, original: Callable[..., None], scheduler: object, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(scheduler, optimizer, *args, **kwargs)
        self._schedulers[optimizer] = self.session.here().site


def _overwritten_at(stepped: _Stepped) -> Site | None:
    """Where the script put the old weights back or drew new ones, without having read what the step made."""
    parameter, write = stepped.record.tensor, stepped.record.last_write
    if parameter is None or write is None or write is stepped.last_write or stepped.was_read:
        return None
    now = copied_sample(parameter)
    if now.shape != stepped.before.shape or torch.equal(stepped.before, stepped.after):
        return None
    undone = torch.equal(now, stepped.before)
    redrawn = write[0] in operations.FILLS and bool((now != stepped.after).all())
    return write[1].site if undone or redrawn else None
