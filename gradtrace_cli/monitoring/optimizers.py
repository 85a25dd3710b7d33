"""Keeps a meter for each optimizer of the program, and reads it at each step."""

from __future__ import annotations

import time
import weakref
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

from torch import Tensor
from torch.optim import Optimizer

from gradtrace_cli.model.history import Track
from gradtrace_cli.monitoring.meter import OptimizerMeter
from gradtrace_cli.monitoring.naming import Naming
from gradtrace_cli.monitoring.pace import Pace
from gradtrace_cli.monitoring.readings import Loss, Reading
from gradtrace_cli.numerics.gauge import Gauge
from gradtrace_cli.numerics.updates import Update
from gradtrace_cli.torch_compat.shards import groups_of
from gradtrace_cli.torch_compat.steps import scale_still_in
from gradtrace_cli.torch_compat.zero import is_inside_zero


@dataclass
class Followed:
    """What is known of one optimizer, which it does not keep alive."""

    optimizer: weakref.ref[Optimizer]
    label: str
    meter: OptimizerMeter | None = None
    steps: int = 0
    is_inner: bool = False  # it steps only within the step of another, which is the one that counts


class FollowedOptimizers:
    """The optimizers that are being watched, for as long as the program has them."""

    def __init__(self, naming: Naming, gauge: Gauge) -> None:
        self._naming, self._gauge = naming, gauge
        self._followed: dict[int, Followed] = {}

    def follow(self, optimizer: Optimizer) -> Followed:
        key = id(optimizer)
        if key not in self._followed:
            label = " at ".join(filter(None, (type(optimizer).__name__, self._naming.here())))
            # A meter holds the parameters, so it must go when their optimizer does.
            self._followed[key] = Followed(weakref.ref(optimizer, lambda _: self._followed.pop(key, None)), label)
        return self._followed[key]

    def mark_as_inner(self, optimizer: Optimizer) -> None:
        self.follow(optimizer).is_inner = True

    def forget(self) -> None:
        self._followed.clear()

    def meters(self) -> list[OptimizerMeter]:
        return [self.meter_of(followed) for followed in list(self._followed.values()) if not followed.is_inner]

    def meter_of(self, followed: Followed) -> OptimizerMeter:
        """A new one whenever a parameter is added, replaced or unfrozen."""
        optimizer, meter = followed.optimizer(), followed.meter
        if meter is not None and not meter.has_pieces and _has_only(optimizer, meter.identities):
            return meter
        groups = [] if optimizer is None else groups_of(optimizer)
        if meter is not None and not _has_newcomer(groups, meter.identities):
            return meter
        followed.meter = self._new_meter(followed.label, groups, meter.identities if meter else set())
        if meter is not None:
            followed.meter.losses += meter.losses
        return followed.meter

    def _new_meter(self, label: str, groups: list[list[Tensor]], known: set[int]) -> OptimizerMeter:
        # One that has learned stays, since a GAN freezes each of its models in turn.
        members = [(at, p) for at, group in enumerate(groups) for p in group if _can_learn(p) or id(p) in known]
        tensors = self._naming.in_order([tensor for _, tensor in members])
        parameters = self._naming.described(tensors, {id(tensor): at for at, tensor in members})
        return OptimizerMeter(tensors, Track(label, parameters), self._gauge)


def _has_only(optimizer: Optimizer | None, known: set[int]) -> bool:
    """The usual case, which is quick to tell: nothing in it is new, frozen or a flat buffer."""
    groups = map(itemgetter("params"), getattr(optimizer, "param_groups", ()))
    return known.issuperset(map(id, chain.from_iterable(groups)))


def _has_newcomer(groups: list[list[Tensor]], known: set[int]) -> bool:
    return any(_can_learn(tensor) for group in groups for tensor in group if id(tensor) not in known)


def _can_learn(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


class OpenStep:
    """A step that has begun. Its gradient is read at once or, if it has a closure, when that first returns."""

    def __init__(self, followed: Followed, meter: OptimizerMeter, gauge: Gauge, pace: Pace) -> None:
        self.reading: Reading | None = None
        self._followed, self._meter, self._gauge, self._pace = followed, meter, gauge, pace
        began = time.perf_counter()
        is_due = pace.is_due(followed.steps) and bool(meter.parameters)
        self._update = Update(meter.weights(), gauge) if is_due else None
        self._seconds = time.perf_counter() - began

    def read_gradient(self, optimizer: Optimizer, stray: list[Loss]) -> None:
        """`stray` stands for the losses, if no backward call has reached these parameters."""
        fused_scale = scale_still_in(optimizer)
        scale = None if fused_scale is None else self._gauge.value(fused_scale)
        self.reading = reading = self._meter.read(scale, thorough=self._update is not None)
        reading.losses = reading.losses or stray
        if is_inside_zero(optimizer):  # it has yet to clip them
            reading.used = None
        for group in optimizer.param_groups:
            if (rate := group.get("lr")) is None:
                reading.rates = []
                break
            reading.rates.append(self._gauge.value(rate) if isinstance(rate, Tensor) else float(rate))

    def finish(self) -> Reading:
        assert self.reading is not None
        if self._update is not None:
            began = time.perf_counter()
            self._update.finish()
            self._pace.spent(self._seconds + time.perf_counter() - began)
        self.reading.update, self.reading.is_first = self._update, self._followed.steps == 0
        self._followed.steps += 1
        self._meter.expects_thorough = self._pace.would_be_due(self._followed.steps)
        return self.reading
