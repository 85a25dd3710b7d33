"""Tapes the first forward pass behind each backward line, and runs the experiments on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.events import CheckedCall, OperationCall, not_callable
from gradtrace_cli.capture.probes.faults.build_sites import BuildSites
from gradtrace_cli.capture.records import ModuleCall, tensors_in
from gradtrace_cli.capture.session import Session
from gradtrace_cli.experiments.entries import Slot, TapeEntry, leading_to, substituted
from gradtrace_cli.experiments.experiment import Experiment, Experimenter
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.selections import Selections
from gradtrace_cli.experiments.tape import Tape
from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Site
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import storage_key
from gradtrace_cli.torch_compat.wrappers import assignable_state, is_distributed

_MOST_ENTRIES = 20_000
_MOST_CALLS = 3  # enough for a GAN's two or three lines
_COMPARISONS = ("sub", "rsub", "gather")  # in a loss that is written by hand


class Taping(Experimenter):
    """The probe that records the tape."""

    def __init__(self, session: Session, experiments: Sequence[type[Experiment]]) -> None:
        super().__init__(session, experiments)
        self._selections = Selections()
        self._lines_taped: set[CodePosition] = set()
        self._is_taping = True
        self.start_afresh()

    def start_afresh(self) -> None:
        self._entries: list[TapeEntry] = []
        self._slots: dict[int, Slot] = {}  # by the key of a tensor
        self._model_outputs: list[Slot] = []
        self._obstacle: str | None = None

    def after_operation(self, call: OperationCall) -> None:
        if not self._is_taping or self._obstacle is not None:
            return
        tensors, outputs = [*tensors_in(call.args), *tensors_in(call.kwargs)], call.outputs
        if call.origin.call is None and any(isinstance(output, nn.Parameter) for output in outputs):
            return  # a parameter is taken as it is now, since it may have moved to a device after it was made
        learns = any(tensor.requires_grad for tensor in tensors)
        if not learns:
            self._selections.add(call)
        in_forward = torch.is_grad_enabled() and (learns or call.origin.call is not None)
        if outputs and (in_forward or any(map(self._made_on_tape, tensors))):
            self._add(call, tensors, outputs)

    def _add(self, call: OperationCall, tensors: list[Tensor], outputs: list[Tensor]) -> None:
        if call.writes and all(isinstance(output, nn.Parameter) for output in outputs):  # an initialisation
            return
        if any(output.is_meta for output in outputs):  # a model is being built, to have its weights loaded later
            return
        if call.function is not_callable or not all(map(is_plain, outputs)):
            self._obstacle = "the model runs in TorchScript, or on tensors that are not plain and dense"
        elif len(self._entries) == _MOST_ENTRIES:
            self._obstacle = f"the forward pass has more than {_MOST_ENTRIES:,} operations"
        else:
            self._entries.append(self._entry(call, tensors, outputs))

    def after_module(self, call: ModuleCall, output: Tensor) -> None:
        if call.parent is None and output.dim() and self._made_on_tape(output):
            self._model_outputs.append(self._slot(output))

    def before_backward(self, checked: CheckedCall) -> Iterable[object]:
        if not self._is_taping or not checked.call.roots:
            return []
        is_new = checked.where not in self._lines_taped
        self._lines_taped.add(checked.where)
        try:
            return self._experiment(checked) if is_new else []
        except Exception as error:  # the loss may be a tensor of any subclass
            return self.none_can_run(_explain(error))
        finally:
            self.start_afresh()
            if not is_new or len(self._lines_taped) == _MOST_CALLS:
                self._is_taping = False
                self._selections.forget()

    def _experiment(self, checked: CheckedCall) -> list[object]:
        if self._obstacle is not None or is_distributed():
            raise CannotRun(self._obstacle or "the forward pass may wait for other ranks")
        return self.evidence_from(self._tape(checked), _explain)

    def _tape(self, checked: CheckedCall) -> Tape:
        roots = [self._slot(root) for root in tensors_in(checked.call.roots)]
        modules = checked.built.snapshot.models.modules.values()
        state = {id(value) for module in modules for members in assignable_state(module) for value in members.values()}
        optimized = {id(parameter) for parameter in self.forward.optimized}
        sites = self.session.probe(BuildSites)

        def is_state(tensor: Tensor) -> bool:
            return isinstance(tensor, nn.Parameter) or id(tensor) in state or id(tensor) in optimized

        def built_at(module: nn.Module | None) -> Site | None:
            where = sites.layer_built_at(module) if sites and module else None
            return where.site if where else None

        return Tape(leading_to(self._entries, roots), roots, self._model_outputs, self._selections, is_state, built_at)

    def _made_on_tape(self, tensor: Tensor) -> bool:
        record = self.records.get(tensor)
        return record is not None and record.key in self._slots and self._slots[record.key].held is None

    def _slot(self, tensor: Tensor) -> Slot:
        key = self.records.of(tensor).key
        if key not in self._slots:
            self._slots[key] = Slot(() if tensor.is_nested else tuple(tensor.shape), tensor, tensor.requires_grad)
        return self._slots[key]

    def _entry(self, call: OperationCall, tensors: list[Tensor], outputs: list[Tensor]) -> TapeEntry:
        operation, origin = call.operation, call.origin
        arguments = substituted((tuple(call.args), call.kwargs), Tensor, self._slot)
        inputs: list[Slot] = []
        substituted(arguments, Slot, inputs.append)
        written = [self._slot(tensor) for tensor in operation.written_to(call.args, call.kwargs)]
        owners = {storage_key(tensor): self._slot(tensor).owner for tensor in tensors}
        for output in outputs:
            key = self.records.of(output, origin.where).key
            self._slots.setdefault(key, Slot(tuple(output.shape), memory=owners.get(storage_key(output))))
            self._slots[key].learns = output.requires_grad
        device = outputs[0].device.type
        autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
        module = origin.call.module if origin.call else None
        made = [self._slot(output) for output in outputs]
        entry = TapeEntry(operation, call.function, arguments, inputs, made, written, origin.where, module, autocast)
        entry.has_grad_mode = torch.is_grad_enabled()
        if operations.is_loss(operation.name) or operation.name in _COMPARISONS:
            entry.constants = {self._slot(t): t for t in tensors[:2] if not t.requires_grad and t.numel() > 1}
        return entry


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, CannotRun) else f"the replay raised {type(error).__name__}"
