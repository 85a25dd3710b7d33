"""Turns the program's backward calls and optimizer steps into readings. `subscriber.py` calls the methods."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtrace_cli.monitoring.activations import STEPS_APART, ActivitySampler
from gradtrace_cli.monitoring.additions import Additions
from gradtrace_cli.monitoring.by_hand import ByHand
from gradtrace_cli.monitoring.meter import MOST_CALLS, OptimizerMeter
from gradtrace_cli.monitoring.naming import Naming
from gradtrace_cli.monitoring.optimizers import FollowedOptimizers, OpenStep
from gradtrace_cli.monitoring.readings import Loss, Reading
from gradtrace_cli.monitoring.recorder import HistoryRecorder
from gradtrace_cli.monitoring.terms import TermReader
from gradtrace_cli.monitoring.tracked import TrackedScalars
from gradtrace_cli.names.spelling import Variable
from gradtrace_cli.numerics.gauge import Numbers
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.training import batch_size_of, scale_of, uncompiled
from gradtrace_cli.torch_compat.wrappers import has_compiled_anything, is_compiler_loaded


class Observer:
    """What `watch` knows of the loop between two steps: its losses, its scale and its optimizers."""

    def __init__(
        self,
        recorder: HistoryRecorder,
        naming: Naming,
        losses: Sequence[Variable] = (),
        tracked: Sequence[Variable] = (),
    ) -> None:
        """`losses` are the variables to take the loss from, in place of the roots of each backward call."""
        self.recorder, self.calls = recorder, 0
        self.optimizers = FollowedOptimizers(naming, recorder.gauge)
        self.sampler: ActivitySampler | None = None  # from a step to the next backward call, now and then
        self._naming, self._gauge, self._loss_variables = naming, recorder.gauge, losses
        self._by_hand: ByHand | None = ByHand(naming, recorder.gauge)  # until an optimizer steps
        self._scale: Numbers | None = None  # from GradScaler's `scale` to its `update`
        self._scaled: tuple[weakref.ref[Tensor], Numbers] | None = None  # a scaled loss, and its value before
        self._unsynced: deque[Loss] = deque(maxlen=MOST_CALLS)  # FSDP writes `.grad` only at the last micro-batch
        self._returned: list[Loss] = []  # the latest autograd.grad, whose result the script may put in `.grad`
        self._next_sample = 1
        self._additions = Additions(naming, recorder.safely)
        self._terms = TermReader(naming, recorder.gauge, self._additions)
        self.tracked = TrackedScalars(tracked, naming, recorder.gauge, recorder.warn)

    def before_backward(self, call: BackwardCall) -> tuple[Loss, list[OptimizerMeter]]:
        self.calls += 1
        self.close_step_by_hand()
        self.tracked.look()
        if self.sampler is not None:
            self.recorder.add_activity(self.sampler.finish(call.roots))
            self.sampler = None
        meters = self.optimizers.meters() if call.accumulate_grad else []
        for meter in meters:
            meter.before_backward()
        return self._loss_of(call), meters

    def after_backward(self, call: BackwardCall, result: object, loss: Loss, meters: list[OptimizerMeter]) -> None:
        losses = [*self._unsynced, loss]
        reached = [meter for meter in meters if meter.after_backward(losses, self._scale)]
        if not call.accumulate_grad:
            self._returned = [loss]
        elif reached:
            self._unsynced.clear()
        else:
            self._unsynced.append(loss)
        if self._by_hand is not None:
            held = {key for meter in self.optimizers.meters() for key in meter.identities}
            self._by_hand.after_backward(call, result, loss, held, self._scale)

    def before_clipping(self) -> None:
        for meter in self.optimizers.meters():
            meter.before_clipping()

    def forget_scale(self) -> None:
        self._scale = None

    def note_scaled(self, scaler: torch.amp.GradScaler, loss: object, scaled: object) -> None:
        """A scale that has grown for long can make the loss itself overflow, and then no division gives it back."""
        scale = scale_of(scaler)
        self._scale = None if scale is None else self._gauge.value(scale)
        if isinstance(loss, Tensor) and isinstance(scaled, Tensor) and _is_number(loss):
            self._scaled = weakref.ref(scaled), self._gauge.value(loss)

    def open_step(self, optimizer: Optimizer, has_closure: bool = False) -> OpenStep:
        self._by_hand = None
        followed = self.optimizers.follow(optimizer)
        followed.is_inner = False
        step = OpenStep(followed, self.optimizers.meter_of(followed), self._gauge, self.recorder.pace)
        if not has_closure:
            self.read_gradient(step, optimizer)
        return step

    def read_gradient(self, step: OpenStep, optimizer: Optimizer) -> None:
        if step.reading is None:
            step.read_gradient(optimizer, self._returned or list(self._unsynced))

    def close_step(self, step: OpenStep, optimizer: Optimizer) -> None:
        self.read_gradient(step, optimizer)
        self._unsynced.clear()
        self.tracked.look()
        self._add(step.finish())

    def close_step_by_hand(self) -> None:
        reading = self._by_hand.close() if self._by_hand else None
        if reading is not None:
            self._add(reading)

    def remove_hooks(self) -> None:
        self._additions.stop()
        if self.sampler is not None:
            self.sampler.hook.remove()

    def _add(self, reading: Reading) -> None:
        reading.tracked = self.tracked.take()
        self._terms.has_several_calls |= len(reading.losses) > 1
        self.recorder.add(reading)
        if self.recorder.steps >= self._next_sample:
            self._next_sample = (self.recorder.steps // STEPS_APART + 1) * STEPS_APART
            self._start_sampling()

    def _start_sampling(self) -> None:
        if is_compiler_loaded() and has_compiled_anything():
            self.recorder.remarks.add("Activations were not sampled, since a hook would change the compiled code.")
        elif self.sampler is None:
            self.sampler = ActivitySampler(self._naming, self._gauge, uncompiled(self.recorder.safely))

    def _loss_of(self, call: BackwardCall) -> Loss:
        pairs = zip(call.roots, call.seeds, strict=True)
        scalars = [(root, seed) for root, seed in pairs if isinstance(root, Tensor) and _is_number(root)]
        batch_size = batch_size_of(scalars[0][0]) if scalars else None
        if named := self._named_losses():
            return Loss(self.calls, list(map(self._gauge.value, named)), None, batch_size, *self._terms.read(named))
        terms = self._terms.read([root for root, _ in scalars])
        if self._scaled is not None and len(scalars) == 1 and scalars[0][0] is self._scaled[0]():
            return Loss(self.calls, [self._scaled[1]], None, batch_size, *terms)
        if not scalars:
            self.recorder.remarks.add(
                "backward() was not called on a scalar, so the loss is unknown. Name it with --to."
            )
        roots = [self._gauge.value(root, seed) for root, seed in scalars]
        return Loss(self.calls, roots, self._scale, batch_size, *terms)

    def _named_losses(self) -> list[Tensor]:
        if not self._loss_variables:
            return []
        with self._naming.scope() as scope:
            values = [scope.look_up(variable) for variable in self._loss_variables]
        for variable, value in zip(self._loss_variables, values, strict=True):
            if not isinstance(value, Tensor) or not _is_number(value):
                self.recorder.warn(
                    f"--to {variable} was not a scalar tensor at a backward call, so the tensor that backward() was "
                    "called on is used as the loss."
                )
                return []
        return values  # type: ignore[return-value]


def _is_number(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and tensor.is_floating_point()
