"""Tapes the first forward passes behind each backward line, and runs the experiments on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.operations import Role
from gradtrace_cli.capture.probes.faults.build_sites import BuildSites
from gradtrace_cli.capture.records import ModuleCall, tensors_in
from gradtrace_cli.capture.session import Session
from gradtrace_cli.experiments.draws import RandomState, may_draw
from gradtrace_cli.experiments.entries import Slot, leading_to
from gradtrace_cli.experiments.experiment import Experiment, Experimenter, explain_failure
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.prelude import Prelude
from gradtrace_cli.experiments.selections import Selections
from gradtrace_cli.experiments.tape import Tape, require_replayable
from gradtrace_cli.experiments.writer import TapeWriter, is_opaque
from gradtrace_cli.model.trace import Site
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.tensors import is_transforming
from gradtrace_cli.torch_compat.wrappers import assignable_state

_MOST_LINES = 3  # enough for a GAN's two or three


class Taping(Experimenter):
    """The probe that records the tape."""

    def __init__(self, session: Session, experiments: Sequence[type[Experiment]]) -> None:
        super().__init__(session, experiments)
        self._selections = Selections()
        self._calls_of: Counter[CodePosition] = Counter()  # by the line that calls backward
        self._last_call = max(experiment.at_call for experiment in experiments)
        self._is_taping = True
        self._random_state: RandomState | None = None  # before the operation that is running
        self.latest: Tape | None = None  # of the backward call that is being judged
        self.start_afresh()

    def start_afresh(self) -> None:
        self._writer, self._prelude = TapeWriter(self.records), Prelude(self.records)
        self._model_outputs: list[Slot] = []

    def after_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        self._prelude = Prelude(self.records)  # what it has was computed from weights that are gone

    def prepare_operation(self, call: OperationCall) -> None:
        if not self._is_taping or self._writer.obstacle is not None or is_transforming():
            return
        if call.operation.role is Role.COMPUTE:
            self._random_state = RandomState.for_call(call.kwargs) if may_draw(call) else None
            if call.writes and self._is_in_forward(call):
                self._writer.save_before_writing(call)

    def after_operation(self, call: OperationCall) -> None:
        if not self._is_taping or self._writer.obstacle is not None:
            return
        outputs = call.outputs
        is_parameter = type(call.result) is not Tensor and any(isinstance(output, nn.Parameter) for output in outputs)
        if is_parameter and call.origin.call is None:
            return  # a parameter is taken as it is now, since it may have moved to a device after it was made
        if not any(tensor.requires_grad for tensor in call.tensors):
            self._selections.add(call)
        if not outputs:  # as with a collective, which writes to its operand without saying so
            if is_opaque(call) and any(map(self._writer.has_made, call.inputs)):
                self._writer.obstacle = f"{call.operation.name} may change a tensor in a way that cannot be repeated"
            return
        before, self._random_state = self._random_state, None
        drawn = before and before.if_drawn_from(call.kwargs)
        (self._writer if self._is_in_forward(call) else self._prelude).add(call, drawn)
        if self._prelude.is_full:
            self._prelude = Prelude(self.records)

    def _is_in_forward(self, call: OperationCall) -> bool:
        tensors = call.tensors
        is_in_model = any(tensor.requires_grad for tensor in tensors) or _is_in_a_model(call.origin.call)
        return (is_in_model and torch.is_grad_enabled()) or any(map(self._writer.has_made, tensors))

    def after_module(self, call: ModuleCall, output: Tensor) -> None:
        if call.parent is None and output.dim() and self._writer.has_made(output):
            self._model_outputs.append(self._writer.slot(output))

    def before_backward(self, checked: CheckedCall) -> Iterable[object]:
        if not self._is_taping or not checked.call.roots:
            return []
        self._calls_of[checked.where] += 1
        number = self._calls_of[checked.where]
        due = [experiment for experiment in self._experiments if experiment.at_call == number]
        try:
            self.latest = self._tape(checked)
            return self.evidence_from(self.latest, explain_failure, due) if due else []
        except Exception as error:  # the loss may be a tensor of any subclass
            return self.none_can_run(explain_failure(error), due) if due else []
        finally:
            self.start_afresh()
            if self._has_taped_enough():
                self._is_taping = False
                self._selections.forget()

    def backward_returned(self, call: BackwardCall, result: Any, where: CodePosition) -> None:
        self.latest = None

    def _has_taped_enough(self) -> bool:
        counts = self._calls_of.values()
        if len(counts) >= _MOST_LINES and min(counts) >= self._last_call:
            return True
        return len(counts) > _MOST_LINES or max(counts) > self._last_call  # the loop has come round with no new line

    def _tape(self, checked: CheckedCall) -> Tape:
        if self._writer.obstacle is not None:
            raise CannotRun(self._writer.obstacle)
        roots = [self._writer.slot(root) for root in tensors_in(checked.call.roots)]
        modules = checked.built.snapshot.models.modules.values()
        state = {id(value) for module in modules for members in assignable_state(module) for value in members.values()}
        optimized = {id(parameter) for parameter in self.forward.optimized}
        sites = self.session.probe(BuildSites)

        def is_state(tensor: Tensor) -> bool:
            return isinstance(tensor, nn.Parameter) or id(tensor) in state or id(tensor) in optimized

        def built_at(module: nn.Module | None) -> Site | None:
            where = sites.layer_built_at(module) if sites and module else None
            return where.site if where else None

        self._prelude.hold_what_lives()
        entries = leading_to(self._writer.entries, roots)
        tape = Tape(entries, roots, self._model_outputs, self._selections, is_state, built_at, self._prelude)
        require_replayable(tape)
        return tape


def _is_in_a_model(call: ModuleCall | None) -> bool:
    """A module with no weights that is called by itself prepares the data, as torchvision's transforms do."""
    while call is not None and call.parent is not None:
        call = call.parent
    return call is not None and next(call.module.parameters(), None) is not None
