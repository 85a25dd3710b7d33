"""Passes the events of the training loop on to the observer, in such a way that no fault of ours stops the training."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from gradtrace_cli.loop.events import Around, Clipping, CountedCall, LoopSubscriber, OptimizerStep
from gradtrace_cli.monitoring.observer import Observer
from gradtrace_cli.monitoring.optimizers import OpenStep
from gradtrace_cli.torch_compat.training import uncompiled

_NOTHING_AFTER = nullcontext()


class WatchSubscriber(LoopSubscriber):
    """What `watch` puts into the program. It sees no single operation, so the program runs at its own speed."""

    leaves_compiler_on = True

    def __init__(self, observer: Observer, only: Collection[Optimizer], between_steps: Callable[[], None]) -> None:
        """With `only`, other optimizers are left alone. `between_steps` may stop the program."""
        self._observer, self._between_steps = observer, between_steps
        self._only = {id(optimizer): optimizer for optimizer in only}
        self._safely = observer.recorder.safely
        self._safely_uncompiled = uncompiled(self._safely)
        self._stepping: tuple[OptimizerStep, OpenStep] | None = None
        for optimizer in only:
            observer.optimizers.follow(optimizer)

    @contextmanager
    def around_backward(self, counted: CountedCall) -> Iterator[None]:
        prepared = self._safely(self._observer.before_backward, counted.call)
        self._between_steps()  # an update by hand is known only now
        yield
        if prepared is not None:
            self._safely(self._observer.after_backward, counted.call, counted.result, *prepared)

    @contextmanager
    def around_new_group(self, optimizer: Optimizer, group: dict[str, Any]) -> Iterator[None]:
        yield
        if self._is_wanted(optimizer):
            self._safely(self._observer.optimizers.follow, optimizer)

    def step_began(self, step: OptimizerStep) -> None:
        optimizer = step.optimizer
        if self._stepping is not None and step.is_inside(self._stepping[0]):
            self._safely(self._observer.optimizers.mark_as_inner, optimizer)
            return
        self._stepping = None  # if there was one, it has raised
        if not self._is_wanted(optimizer):
            return
        if (opened := self._safely(self._observer.open_step, optimizer, step.has_closure)) is not None:
            self._stepping = step, opened

    @contextmanager
    def around_closure(self, step: OptimizerStep) -> Iterator[None]:
        yield
        if self._stepping is not None and self._stepping[0] is step:
            self._safely(self._observer.read_gradient, self._stepping[1], step.optimizer)

    def step_ended(self, step: OptimizerStep) -> None:
        if self._stepping is not None and self._stepping[0] is step:
            (_, opened), self._stepping = self._stepping, None
            self._safely(self._observer.close_step, opened, step.optimizer)
            self._between_steps()

    def step_skipped(self, optimizer: Optimizer) -> None:
        """It counts too, so that the numbers stay those of the script's own loop."""
        if self._is_wanted(optimizer):
            self._safely(lambda: self._observer.close_step(self._observer.open_step(optimizer), optimizer))
            self._between_steps()

    def around_clipping(self, clipping: Clipping) -> Around:
        self._safely_uncompiled(self._observer.before_clipping)  # the loop shields every event but this one
        return _NOTHING_AFTER

    def loss_scaled(self, scaler: torch.amp.GradScaler, loss: Any, scaled: Any) -> None:
        self._safely(self._observer.note_scaled, scaler, loss, scaled)

    def scale_expired(self, scaler: torch.amp.GradScaler) -> None:
        self._safely(self._observer.forget_scale)

    def graph_capture_began(self) -> None:
        self._observer.recorder.pause(True)

    def graph_capture_ended(self) -> None:
        self._observer.recorder.pause(False)

    def _is_wanted(self, optimizer: Optimizer) -> bool:
        return not self._only or id(optimizer) in self._only
