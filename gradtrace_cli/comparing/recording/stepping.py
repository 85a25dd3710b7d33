"""Cuts a run into steps, and records the gradients and the update of each.

A step ends when the weights are next used, and not when an optimizer returns. So it takes in several optimizers that
step one after the other, and whatever the script does to its weights by hand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtrace_cli.capture.forward import parameters_of
from gradtrace_cli.comparing.recording.plainer import switch_off_tf32
from gradtrace_cli.comparing.recording.roles import Getter
from gradtrace_cli.comparing.recording.state import RunState
from gradtrace_cli.comparing.recording.values import Values
from gradtrace_cli.comparing.records import Print, Settings, Step
from gradtrace_cli.loop.events import CountedCall, LoopSubscriber, OptimizerStep
from gradtrace_cli.model.trace import NOWHERE, Site
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.steps import scale_still_in
from gradtrace_cli.torch_compat.tensors import storage_key
from gradtrace_cli.torch_compat.training import scale_of

# The backward calls after which a run is ended although no weight has changed.
_MOST_CALLS, _MOST_CALLS_WITHOUT_OPTIMIZER = 1024, 64


class Stepping(LoopSubscriber):
    """The subscriber to the loop."""

    leaves_compiler_on = True

    def __init__(
        self, state: RunState, at_step_end: Callable[[bool], None], fail: Callable[[Exception], NoReturn]
    ) -> None:
        """`at_step_end` is told whether to stop.

        `fail` gets an error of gradtrace's own, which the script's `except Exception` must not.
        """
        self._state, self._at_step_end, self._fail = state, at_step_end, fail
        self.in_backward: Callable[[], AbstractContextManager[object]] = nullcontext
        self.outputs: list[int] = []  # for each call of a model in this step, the value that it returned first
        self._made_at: dict[int, Site] = {}  # by id of the optimizer
        self._begin_step()

    @property
    def roots(self) -> list[int]:
        return self._step.roots

    def before_forward(self) -> None:
        """The weights are about to be used."""
        step, state = self._step, self._state
        most = _MOST_CALLS if self._made_at else _MOST_CALLS_WITHOUT_OPTIMIZER
        if not self._is_stepping and (step.is_update or len(step.backward_sites) >= most):
            self.end_step(is_last=not step.is_update)
        if "math" in state.order.side.plainer or state.plainer.wide is not None:
            switch_off_tf32()

    def before_training_pass(self) -> None:
        """A long evaluation must not use up the room for the values of the pass that follows it."""
        state = self._state
        if state.values.is_crowded_without_graph and not self._step.backward_sites:
            self._step.idle_passes += len(self.outputs)
            state.values = Values(len(state.recording.steps), state.printer, state.weights, state.origins)
            self.outputs = []

    def see_writes(self, tensors: Sequence[Tensor], position: CodePosition) -> None:
        for key in map(storage_key, tensors if self._step.backward_sites else ()):
            if key in self._weight_storages:
                self._step.written_at = position.site
                self._end_draws()
            elif key in self._gradient_storages and not self._step.is_update:
                self._step.rewritten_at = position.site

    def see_assignment(self, tensor: Tensor, is_to_gradient: bool, position: CodePosition) -> None:
        """Of its `.grad`, or else of its `.data`."""
        if not is_to_gradient:
            self.see_writes([tensor], position)
        elif self._step.backward_sites and not self._step.is_update:
            self._step.rewritten_at = position.site

    def end_run(self) -> None:
        """The script has ended by itself."""
        if not self._step.backward_sites and not self._state.recording.steps:
            self._step.roots = [at for at, row in enumerate(self._state.values.rows) if row.is_output]
        if self._step.roots or self._step.is_update:
            self.end_step()

    def end_step(self, is_last: bool = False) -> None:
        state, step = self._state, self._step
        with self._own_work():
            self._settle()
            step.gradients = step.gradients if step.settings else step.after_backward
            step.after = self._prints(state.weights.tensors.__getitem__, is_precise=True)
            step.buffers = self._buffers()
            state.printer.fetch()
            state.values.finish(step, state.weights.models.path_of)
            kept = set(map(id, step.values))
            step.idle_passes += sum(id(state.values.rows[at]) not in kept for at in self.outputs)
            self._end_draws()
            state.recording.steps.append(step)
            state.recording.idle_models = state.weights.idle_models()
            number = len(state.recording.steps)
            if number < state.order.steps:
                state.role.share_weights(number - 1, [at for at in step.after if step.after[at] != step.before.get(at)])
            state.weights.step = number
            state.values = Values(number, state.printer, state.weights, state.origins)
            self._begin_step()
            self._at_step_end(is_last)

    def see_new_model(self) -> None:
        """Call before its first forward pass, which may change its buffers."""
        first = self._state.recording.first_buffers
        for name, _, buffer in self._state.weights.buffers():
            if name not in first:
                first[name] = self._state.printer.of_parameter(buffer)

    @contextmanager
    def around_backward(self, counted: CountedCall) -> Iterator[None]:
        if not self._state.is_at_home or self._closures > 1:
            yield
            return
        self.before_forward()
        with self._own_work():
            self._before_backward(counted)
        with self.in_backward():
            yield
        with self._own_work():
            self._after_backward(counted)

    @contextmanager
    def around_new_group(self, optimizer: Optimizer, group: dict[str, Any]) -> Iterator[None]:
        yield
        self._made_at.setdefault(id(optimizer), self._state.place().position.site)
        self._state.weights.optimized.update((id(tensor), tensor) for tensor in parameters_of(optimizer))

    def around_clearing(self, owner: Optimizer | nn.Module) -> AbstractContextManager[object]:
        if self._step.backward_sites and not self._made_at and self._state.is_at_home:
            self.end_step()
        return nullcontext()

    def loss_scaled(self, scaler: torch.amp.GradScaler, loss: Any, scaled: Any) -> None:
        with self._own_work():
            self._step.scale = float(scale) if (scale := scale_of(scaler)) is not None else 1.0

    def step_began(self, step: OptimizerStep) -> None:
        if step.outer is not None or not self._state.is_at_home:
            return
        if step.has_closure or id(step.optimizer) in self._stepped:
            self.before_forward()
        self._stepped.add(id(step.optimizer))
        self._is_stepping, self._closures = True, 0
        if not step.has_closure:
            self._take_gradients(step.optimizer)

    @contextmanager
    def around_closure(self, step: OptimizerStep) -> Iterator[None]:
        """Only the first call is recorded. LBFGS makes more, and they count as part of its update."""
        if step.outer is not None:
            yield
            return
        self._closures += 1
        yield
        if self._closures == 1:
            self._take_gradients(step.optimizer)

    def step_ended(self, step: OptimizerStep) -> None:
        if step.outer is None and self._state.is_at_home:
            self._state.is_paused, self._is_stepping, self._closures = False, False, 0

    def step_failed(self, step: OptimizerStep) -> None:
        self.step_ended(step)

    def step_skipped(self, optimizer: Optimizer) -> None:
        self._step.is_skipped = True
        self._end_draws()

    @contextmanager
    def around_unscaling(self, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> Iterator[None]:
        before = self._step.rewritten_at
        yield
        self._step.rewritten_at = before

    def _end_draws(self) -> None:
        """What is drawn after the update, such as the next batch, belongs to the next step."""
        draws, number = self._state.draws, len(self._state.recording.steps)
        if draws.step == number:
            self._step.draws = draws.made
            draws.begin_step(number + 1)

    def _begin_step(self) -> None:
        self._step, self.outputs = Step(), []
        self._stepped: set[int] = set()
        self._is_stepping, self._closures = False, 0
        self._weight_storages: set[int | None] = set()
        self._gradient_storages: set[int | None] = set()

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        try:
            with self._state.own_work():
                yield
        except Exception as ours:
            self._fail(ours)

    def _settle(self) -> None:
        state = self._state
        state.rank()
        new = state.weights.settle()
        state.role.settle(new)
        if new or not self._step.before:
            self._step.before = self._prints(state.weights.tensors.__getitem__, is_precise=True)

    def _before_backward(self, counted: CountedCall) -> None:
        state, step, place = self._state, self._step, self._state.place()
        for root in (root for root in counted.call.roots if isinstance(root, Tensor)):
            step.roots.append(state.values.index_of(root, place))
            state.note_unseen_precision(root)
        if not step.backward_sites:
            gradients = [tensor.grad for tensor in state.weights.tensors if tensor.grad is not None]
            step.carried = any(
                bool(gradient.to_dense().any()) for gradient in gradients if not hasattr(gradient, "placements")
            )
        step.backward_sites.append(place.position.site)

    def _after_backward(self, counted: CountedCall) -> None:
        state, step, call = self._state, self._step, counted.call
        for tensor in state.weights.optimized.values():
            if tensor.grad is not None:  # it was used where nothing is seen, as in another thread
                state.weights.find(tensor)
        self._settle()
        tensors = state.weights.tensors
        if call.accumulate_grad:
            step.after_backward = self._prints(lambda index: tensors[index].grad)
        else:
            returned = dict(zip(map(id, call.inputs), counted.result, strict=True))
            step.after_backward |= self._prints(lambda index: returned.get(id(tensors[index])))
        step.rewritten_at = None
        self._weight_storages = set(map(storage_key, tensors)) - {None}
        self._gradient_storages = {storage_key(tensor.grad) for tensor in tensors if tensor.grad is not None} - {None}
        state.draws.end_micro_batch()

    def _take_gradients(self, optimizer: Optimizer) -> None:
        """The optimizer's own operations, which come next, are not recorded."""
        state, step = self._state, self._step
        with self._own_work():
            held = {id(tensor) for tensor in parameters_of(optimizer) if tensor.grad is not None}
            for tensor in parameters_of(optimizer):
                if id(tensor) in held:
                    state.weights.find(tensor)
            self._settle()
            tensors, scale = state.weights.tensors, scale_still_in(optimizer)

            def gradient(index: int) -> Tensor | None:
                found = tensors[index].grad if id(tensors[index]) in held else None
                return found if found is None or scale is None else found / scale

            step.gradients |= self._prints(gradient)
            step.settings += self._settings_of(optimizer)
            self._end_draws()
            overflowed = getattr(optimizer, "found_inf", None)  # GradScaler leaves the skipping to a fused optimizer
            step.is_skipped |= overflowed is not None and bool(overflowed)
            if not step.is_skipped:
                indices = [index for index, tensor in enumerate(tensors) if id(tensor) in held]
                state.role.share_gradients(len(state.recording.steps), indices, scale)
        state.is_paused = True

    def _settings_of(self, optimizer: Optimizer) -> Iterator[Settings]:
        state = self._state
        indices = {id(tensor): index for index, tensor in enumerate(state.weights.tensors)}
        for group in optimizer.param_groups:
            values = {name: _shown(value) for name, value in group.items() if name not in ("params", "param_names")}
            held = [indices[id(tensor)] for tensor in group["params"] if id(tensor) in indices]
            made_at = self._made_at.get(id(optimizer), NOWHERE)
            yield Settings(type(optimizer).__name__, values, held, made_at, state.place().position.site)

    def _prints(self, get: Getter, is_precise: bool = False) -> dict[int, Print]:
        state = self._state
        return {slot: state.printer.of_parameter(tensor, is_precise) for slot, tensor in state.role.by_slot(get)}

    def _buffers(self) -> dict[str, Print]:
        """Each goes by the first weight of its module, so that it pairs as that does."""
        state, found = self._state, {}
        for name, first, buffer in state.weights.buffers():
            key = name if first is None else f"{state.role.slot_of(first)} {name.rpartition('.')[2]}"
            state.recording.buffer_names[key] = name
            found[key] = state.printer.of_parameter(buffer)
        return found


def _shown(value: object) -> str:
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_shown, value))})"
    is_number = type(value) in (int, float) or (isinstance(value, Tensor) and value.numel() == 1)
    return f"{float(value):.6g}" if is_number else str(value)[:40]  # type: ignore[arg-type]
