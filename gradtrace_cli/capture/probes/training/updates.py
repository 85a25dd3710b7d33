"""Measures what each optimizer step does to a sample of each parameter, and whether that lasts."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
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
from gradtrace_cli.numerics.arithmetic import is_plain
from gradtrace_cli.numerics.transfers import fetched
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.patches import Patches

_SAMPLE = 1024


@dataclass
class _Stepped:
    record: TensorRecord
    before: Tensor
    after: Tensor
    last_write: object
    was_read: bool = False


class Updates(Probe):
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
        self._before.update((id(p), _sample(p)) for p in parameters_of(optimizer) if _can_sample(p))

    def after_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        measured, rows = [], []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                before = self._before.pop(id(parameter), None)
                if before is not None and parameter.grad is not None and _can_sample(parameter.grad):
                    record, after = self.records.of(parameter), _sample(parameter)
                    self._stepped[record.key] = _Stepped(record, before, after, record.last_write)
                    measured.append((parameter, record, group.get("lr")))
                    rows.append((before, after, _sample(parameter.grad)))
        for (parameter, record, rate), (grad_rms, weight_rms, change_rms, moved) in zip(
            measured, _all_statistics(rows), strict=True
        ):
            if 0 < grad_rms < math.inf:
                update = WeightUpdate(
                    record.key, None if rate is None else float(rate), grad_rms, weight_rms, change_rms, moved
                )
                update.dtype, update.scheduled_at = type_name(parameter.dtype), self._schedulers.get(optimizer)
                update.typed_at = record.cast_at.site if record.cast_at else None
                update.is_stock = type(optimizer).__module__.startswith("torch.optim.")
                self.session.emit(update)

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


def _can_sample(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    stride = len(flat) // _SAMPLE | 1  # an odd one, which does not stay in one column
    return flat[::stride].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def _all_statistics(samples: list[tuple[Tensor, Tensor, Tensor]]) -> list[list[float]]:
    """Samples of one kind are stacked, so that the kernels do not grow with the number of parameters."""
    by_kind: dict[object, list[int]] = defaultdict(list)
    for position, (before, _, _) in enumerate(samples):
        by_kind[len(before), before.dtype, before.device].append(position)
    rows: dict[int, Tensor] = {}
    for positions in by_kind.values():
        stacks = map(torch.stack, zip(*(samples[position] for position in positions), strict=True))
        rows.update(zip(positions, _statistics(*stacks), strict=True))
    return fetched([rows[position] for position in range(len(samples))])


def _statistics(before: Tensor, after: Tensor, gradient: Tensor) -> Tensor:
    """By row, where there is a gradient: the RMS of it, the weight and the change, and the fraction that moved."""
    has_gradient = gradient != 0
    columns = torch.stack([gradient, before, after - before]).double() * has_gradient
    count = has_gradient.sum(1).clamp_min(1)
    moved = ((after != before) & has_gradient).sum(1) / count
    return torch.cat([(columns.square().sum(2) / count).sqrt(), moved.double().unsqueeze(0)]).T


def _overwritten_at(stepped: _Stepped) -> Site | None:
    parameter, write = stepped.record.tensor, stepped.record.last_write
    if parameter is None or write is None or write is stepped.last_write or stepped.was_read:
        return None
    now = _sample(parameter)
    if now.shape != stepped.before.shape or torch.equal(stepped.before, stepped.after):
        return None
    undone = torch.equal(now, stepped.before)
    redrawn = write[0] in operations.FILLS and bool((now != stepped.after).all())
    return write[1].site if undone or redrawn else None
