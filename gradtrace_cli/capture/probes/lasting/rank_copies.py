"""Notes this rank's weights from step to step, and what kept them like the other ranks' or failed to.

It sends nothing and waits for no one. The ranks' notes are compared once the run is over.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.forward import parameters_of
from gradtrace_cli.capture.probes.lasting.follower import Follower
from gradtrace_cli.capture.probes.lasting.steps import rate_of
from gradtrace_cli.capture.records import TensorRecord, tensors_in
from gradtrace_cli.capture.session import Session
from gradtrace_cli.loop.distributed import COLLECTIVES
from gradtrace_cli.loop.events import NOTHING, Around, CountedCall, ModelCall, OptimizerStep
from gradtrace_cli.model.copies import HeldParameter, Moment, RankReport
from gradtrace_cli.model.history import MISSING
from gradtrace_cli.model.trace import Location
from gradtrace_cli.numerics.gauge import Gauge, Numbers
from gradtrace_cli.torch_compat.shards import piece_of
from gradtrace_cli.torch_compat.tensors import is_freed, storage_key
from gradtrace_cli.torch_compat.training import shard_of
from gradtrace_cli.torch_compat.wrappers import is_distributed, unwrap_module

_CALLS_APART = 32  # a rank that makes no steps is measured at this many calls in a row, and then at one in as many
_MOST_MOMENTS = 2_000

_Evasion = tuple[str, Location | None]


@dataclass
class _Wrapper:
    ddp: weakref.ref[DistributedDataParallel]
    parts: set[int]  # the ids of the modules inside
    suspended_at: Location | None = None
    evasion: _Evasion | None = None  # of the latest pass with grad mode on


class RankCopies(Follower):
    """The probe that measures the parameters of which other ranks may have copies."""

    provides = (RankReport,)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._report, self._gauge = RankReport(0), Gauge()
        self._records: dict[TensorRecord, HeldParameter] = {}  # in the report's order
        self._left_alone: set[TensorRecord] = set()  # DDP was told to ignore them
        self._wrappers: list[_Wrapper] = []
        self._used: dict[TensorRecord, tuple[Numbers, int, float]] = {}  # a step's norms, the place in them, the rate
        self._unfetched: list[tuple[Moment, list[tuple[Numbers, int, float]]]] = []
        self._evasions: list[_Evasion | None] = []  # at the latest step
        self._steps = 0
        self._step_at: Location | None = None
        self._is_in_forward = False

    def model_wrapped(self, wrapper: DistributedDataParallel) -> None:
        self.safely(self._add_wrapper, wrapper)

    def sync_suspended(self, wrapper: DistributedDataParallel) -> None:
        for known in self._wrappers:
            if known.ddp() is wrapper:
                known.suspended_at = self.here().site.location

    def around_model(self, call: ModelCall) -> Around:
        if torch.is_grad_enabled() and self.session.listening:
            self._is_in_forward = True
            for wrapper in self._wrappers:
                self.safely(self._see_pass, wrapper, call.model)
        return NOTHING

    def tensors_exchanged(self, name: str, arguments: list[Any]) -> None:
        if not self._report.splits_model:
            self.safely(self._see_exchange, name, list(tensors_in(arguments)))

    def after_operation(self, call: OperationCall) -> None:
        if call.operation.name.removesuffix("_autograd") in COLLECTIVES:  # as an operator
            self.tensors_exchanged(call.operation.name, call.inputs)

    @contextmanager
    def around_backward(self, counted: CountedCall) -> Iterator[None]:
        self._is_in_forward = False
        if _has_other_ranks():
            self.safely(self._add_moment)
        yield

    def step_began(self, step: OptimizerStep) -> None:
        if not step.has_closure:
            self.safely(self._see_step, step)

    def step_ended(self, step: OptimizerStep) -> None:
        if step.has_closure:
            self.safely(self._see_step, step)

    def sum_up(self, has_ended: bool) -> None:
        self._gauge.fetch()
        unfetched, self._unfetched = self._unfetched, []
        for moment, used in unfetched:
            moment.grads, moment.rates = [norms[at] for norms, at, _ in used], [rate for _, _, rate in used]

    def _add_wrapper(self, ddp: DistributedDataParallel) -> None:
        group = tuple(torch.distributed.get_process_group_ranks(ddp.process_group))
        for name, parameter in ddp.module.named_parameters():
            if name in ddp.parameters_to_ignore:
                self._left_alone.add(self.records.of(parameter))
            elif parameter.requires_grad:
                held = self._held(parameter)
                held.group, held.wrapper = group, len(self._wrappers)
        self._wrappers.append(_Wrapper(weakref.ref(ddp), set(map(id, ddp.module.modules()))))
        self._report.wrappers.append(self.here().site.location)

    def _held(self, parameter: Tensor) -> HeldParameter:
        record = self.records.of(parameter)
        if record not in self._records:
            made_at = record.where.site.location if record.where else None
            held = self._records[record] = HeldParameter(record.key, tuple(parameter.shape), made_at)
            if (mesh := getattr(parameter, "device_mesh", None)) is not None:
                held.group, held.shard = tuple(mesh.mesh.flatten().tolist()), shard_of(parameter)
            self._report.parameters.append(held)
        return self._records[record]

    def _see_pass(self, wrapper: _Wrapper, model: nn.Module) -> None:
        ddp = wrapper.ddp()
        if ddp is not None and (model is ddp or any(child is ddp for child in model.children())):
            wrapper.evasion = None if ddp.require_backward_grad_sync else ("no_sync", wrapper.suspended_at)
        elif id(unwrap_module(model)) in wrapper.parts:
            wrapper.evasion = ("bypass", self._line_outside(wrapper))

    def _line_outside(self, wrapper: _Wrapper) -> Location | None:
        """If a method of the model was called, the line that called it."""
        positions = self.forward.positions
        for frame in positions.user_frames(sys._getframe()):
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if id(owner) not in wrapper.parts or not hasattr(type(owner), code.co_name):
                return positions.locate(frame).site.location
        return None

    def _see_exchange(self, name: str, tensors: list[Tensor]) -> None:
        """Losses and counts are exchanged for the log, and weights to average or compare them."""
        if not self._is_in_forward and not any(tensor.requires_grad for tensor in tensors):
            return
        weights = {storage_key(tensor) for tensor in self.forward.optimized}
        if all(tensor.numel() > 1 and storage_key(tensor) not in weights for tensor in tensors):
            least_axes = 2 if name == "all_reduce" else 1
            self._report.splits_model |= any(t.is_floating_point() and t.dim() >= least_axes for t in tensors)

    def _see_step(self, step: OptimizerStep) -> None:
        if step.outer is not None or not self._report.moments:
            return
        self._steps, self._step_at = self._steps + 1, self.here().site.location
        self._evasions = [wrapper.evasion for wrapper in self._wrappers]
        for group in step.optimizer.param_groups:
            norms, rate = self._gauge.norms([p.grad for p in group["params"]]), rate_of(group.get("lr")) or 0.0
            self._used.update((self.records.of(p), (norms, at, rate)) for at, p in enumerate(group["params"]))

    def _add_moment(self) -> None:
        moments, call = self._report.moments, self.forward.backward_calls + 1
        is_due = call <= _CALLS_APART or call % _CALLS_APART == 0 or not moments or moments[-1].steps < self._steps
        if not is_due or len(moments) == _MOST_MOMENTS:
            return
        if not moments:
            self._report.rank = torch.distributed.get_rank()
            self.session.emit(self._report)
        self._find_parameters()
        tensors = [record.tensor for record in self._records]
        weights = self._gauge.norms([None if tensor is None or is_freed(tensor) else tensor for tensor in tensors])
        moments.append(Moment(call, self._steps, self._step_at, weights, [], [], self._evasions))
        self._unfetched.append((moments[-1], [self._used.get(record, ([MISSING], 0, 0.0)) for record in self._records]))
        if len(self._unfetched) == _CALLS_APART:
            self.sum_up(has_ended=False)

    def _find_parameters(self) -> None:
        for optimizer, (_, where) in list(self.forward.optimizers.items()):
            for parameter in parameters_of(optimizer):
                has_copies = piece_of(parameter) is None  # FSDP1 and ZeRO keep each weight on one rank
                if has_copies and parameter.requires_grad and self.records.of(parameter) not in self._left_alone:
                    self._held(parameter).optimizer_at = where.site.location


def _has_other_ranks() -> bool:
    return is_distributed() and torch.distributed.get_world_size() > 1
