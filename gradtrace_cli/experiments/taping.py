"""Tapes the first forward pass behind each backward line, and has it searched for leaks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.events import CheckedCall, OperationCall, not_callable
from gradtrace_cli.capture.probes.faults.build_sites import BuildSites
from gradtrace_cli.capture.records import ModuleCall, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.leaks import LeakSearch, Prediction
from gradtrace_cli.experiments.selections import Selections
from gradtrace_cli.experiments.tape import Entry, Slot, leading_to, substituted
from gradtrace_cli.model import operations
from gradtrace_cli.model.experiments import FutureTrial, SampleTrial, Unchecked
from gradtrace_cli.model.trace import Site
from gradtrace_cli.numerics.arithmetic import is_plain
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import storage_key
from gradtrace_cli.torch_compat.wrappers import assignable_state, is_distributed

_MOST_ENTRIES = 20_000
_MOST_CALLS = 3  # enough for a GAN's two or three lines
_COMPARISONS = ("sub", "rsub", "gather")  # in a loss that is written by hand


class Leaks(Probe):
    provides = (SampleTrial, FutureTrial)
    costly = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._selections = Selections()
        self._searched: set[CodePosition] = set()
        self._is_taping = True
        self.start_afresh()

    def start_afresh(self) -> None:
        self._entries: list[Entry] = []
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
        if call.writes and all(isinstance(output, nn.Parameter) for output in outputs):  # an initialisation
            return
        if not outputs or not (in_forward or any(self._made_on_tape(tensor) for tensor in tensors)):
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
        is_new = checked.where not in self._searched
        self._searched.add(checked.where)
        try:
            return list(self._search(checked)) if is_new else []
        except Exception as error:  # a changed input may break any assumption of the model's
            reason = str(error) if isinstance(error, CannotRun) else f"the replay raised {type(error).__name__}"
            return [Unchecked("sample_leak", reason), Unchecked("future_leak", reason)]
        finally:
            self.start_afresh()
            if not is_new or len(self._searched) == _MOST_CALLS:
                self._is_taping = False
                self._selections.forget()

    def _search(self, checked: CheckedCall) -> Iterator[object]:
        if self._obstacle is not None or is_distributed():
            raise CannotRun(self._obstacle or "the forward pass may wait for other ranks")
        entries = leading_to(self._entries, [self._slot(root) for root in tensors_in(checked.call.roots)])
        modules = checked.built.snapshot.models.modules.values()
        state = {id(value) for module in modules for members in assignable_state(module) for value in members.values()}
        optimized = {id(parameter) for parameter in self.forward.optimized}
        sites = self.session.probe(BuildSites)

        def is_state(tensor: Tensor) -> bool:
            return isinstance(tensor, nn.Parameter) or id(tensor) in state or id(tensor) in optimized

        def built_at(module: nn.Module | None) -> Site | None:
            where = sites.layer_built_at(module) if sites and module else None
            return where.site if where else None

        return LeakSearch(entries, self._predictions(entries), self._selections, is_state, built_at).run()

    def _predictions(self, entries: list[Entry]) -> list[Prediction]:
        """What the losses take, or failing that what is last compared with data, or what the model returned."""
        compared = [entry for entry in entries if entry.constants and any(slot.learns for slot in entry.inputs)]
        losses = [entry for entry in compared if operations.is_loss(entry.name)] or compared[-1:]
        found = []
        for entry in losses:
            slot = next(slot for slot in entry.inputs if slot.learns)
            found.append(Prediction(slot, entry, next(iter(entry.constants.values()))))
        used = {slot for entry in entries for slot in entry.inputs}
        found = found or [Prediction(slot) for slot in self._model_outputs if slot in used][-1:]
        if not found:
            raise CannotRun("no prediction was found")
        return found

    def _made_on_tape(self, tensor: Tensor) -> bool:
        record = self.records.get(tensor)
        return record is not None and record.key in self._slots and self._slots[record.key].held is None

    def _slot(self, tensor: Tensor) -> Slot:
        key = self.records.of(tensor).key
        if key not in self._slots:
            self._slots[key] = Slot(() if tensor.is_nested else tuple(tensor.shape), tensor, tensor.requires_grad)
        return self._slots[key]

    def _entry(self, call: OperationCall, tensors: list[Tensor], outputs: list[Tensor]) -> Entry:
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
        entry = Entry(operation, call.function, arguments, inputs, made, written, origin.where, module, autocast)
        if operations.is_loss(operation.name) or operation.name in _COMPARISONS:
            entry.constants = {self._slot(t): t for t in tensors[:2] if not t.requires_grad and t.numel() > 1}
        return entry
