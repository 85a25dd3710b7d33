"""Reports what happens to each leaf's `.grad`, from backward to the optimizer's step.

The values decide, since a script can change a gradient in ways that no call shows. The calls supply the lines.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.forward import parameters_of
from gradtrace_cli.capture.gradients.arithmetic import rough_norms
from gradtrace_cli.capture.operations import Role
from gradtrace_cli.capture.records import TensorRecord
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model.evidence import GradEvent
from gradtrace_cli.model.trace import Site
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import version_of


@dataclass
class _Entry:
    leaf: TensorRecord
    norm: float = 0.0
    stamp: tuple[int, int] | None = None  # the id and version of the gradient that was measured
    touched_at: CodePosition | None = None  # where the script has since had the gradient in hand


class GradAccount(Probe):
    provides = (GradEvent,)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._entries: dict[int, _Entry] = {}  # by key
        self._unmeasured: tuple[Site, list[_Entry]] | None = None  # the last backward call

    def install(self, patches: Patches) -> None:
        patches.wrap(Optimizer, "zero_grad", self._clear)
        patches.wrap(nn.Module, "zero_grad", self._clear)

    def before_special(self, call: OperationCall) -> None:
        if call.operation.role in (Role.READ_GRAD, Role.SET_GRAD) and call.args[0].is_leaf:
            self._measure_backward()
            self._entry(call.args[0]).touched_at = call.origin.where

    def before_backward(self, checked: CheckedCall) -> Iterable[object]:
        if checked.call.roots:
            self._catch_up(checked.where)
        return ()

    def after_backward(self, checked: CheckedCall) -> Iterable[object]:
        """Measuring waits for whatever comes next, so a gt.trace that ends here does not pay for it."""
        snapshot = checked.built.snapshot
        if checked.seen.ran and checked.is_users and checked.call.accumulate_grad:
            stored = {id(parameter.tensor): parameter.stored for parameter in snapshot.models.parameters}
            reached = [snapshot.objects[leaf] for leaf in snapshot.trace.leaves if snapshot.trace.tensors[leaf].grad]
            self._unmeasured = (checked.where.site, [self._entry(stored.get(id(leaf), leaf)) for leaf in reached])
        return ()

    def before_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        for parameter in parameters_of(optimizer):
            self._entry(parameter)
        self._catch_up(where)

    def after_closure(self, optimizer: Optimizer) -> None:
        self._catch_up(self.session.here())

    def after_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        entries = [self._entry(parameter) for parameter in parameters_of(optimizer)]
        used = {entry.leaf.key: entry.norm for entry in entries}
        self.session.emit(GradEvent("step", where.site, used, self.forward.describe_optimizer(optimizer)))

    def _clear(self, original: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        if not self.session.listening:
            return original(owner, *args, **kwargs)
        where = self.session.here()
        with self.session.aside():
            self._catch_up(where)
            original(owner, *args, **kwargs)
            parameters = parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()
            self.session.emit(
                GradEvent("clear", where.site, _measure([self._entry(p) for p in parameters if p.is_leaf]))
            )
        return None

    def _entry(self, leaf: Tensor) -> _Entry:
        record = self.records.of(leaf)
        return self._entries.get(record.key) or self._entries.setdefault(record.key, _Entry(record))

    def _measure_backward(self) -> None:
        if self._unmeasured is not None:
            (site, entries), self._unmeasured = self._unmeasured, None
            self.session.emit(GradEvent("backward", site, _measure(entries)))

    def _catch_up(self, where: CodePosition) -> None:
        """Report what has changed since the last event."""
        self._measure_backward()
        self._entries = {key: entry for key, entry in self._entries.items() if entry.leaf.tensor is not None}
        suspects = [e for e in self._entries.values() if e.touched_at or e.stamp != _stamp(_gradient(e))]
        before = {entry.leaf.key: (entry.norm, entry.touched_at or where) for entry in suspects}
        changes: dict[CodePosition, dict[int, float]] = defaultdict(dict)
        for key, norm in _measure(suspects).items():
            old_norm, place = before[key]
            if not math.isclose(norm, old_norm, rel_tol=1e-6):
                changes[place][key] = norm
        for place, norms in changes.items():
            self.session.emit(GradEvent("by hand", place.site, norms))


def _gradient(entry: _Entry) -> Tensor | None:
    leaf = entry.leaf.tensor
    return leaf.grad if leaf is not None and leaf.is_leaf else None


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), version_of(gradient))


def _measure(entries: list[_Entry]) -> dict[int, float]:
    gradients = [_gradient(entry) for entry in entries]
    for entry, gradient, norm in zip(entries, gradients, rough_norms(gradients), strict=True):
        entry.norm, entry.stamp, entry.touched_at = norm, _stamp(gradient), None
    return {entry.leaf.key: entry.norm for entry in entries}
