"""Keeps the values that a loss was made of. By the backward call most are freed, or overwritten by `+=`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.probes.tracing.modules import name_as_local
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.names.spelling import Key, spell_accessor
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import grad_fn_of, version_of

_VALUE_KEY = "gradtrace.value"
_LONGEST_VECTOR = 1 << 14  # one value for each sample of a batch
_MOST_REDUCED = 1 << 18  # elements that are kept of what is summed or averaged, for each sample's own loss
_MOST_SEARCHES = 64  # for dictionaries of losses, from one place in one step
_MOST_ENTRIES = 64


@dataclass(slots=True)
class Kept:
    """A tensor's values without its history. They are shared with the program, which may write to them."""

    values: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> Kept:
        return cls(tensor.detach(), version_of(tensor))

    @property
    def intact(self) -> Tensor | None:
        return self.values if version_of(self.values) == self.version else None


class LossValues(Probe):
    """A probe that keeps the values of the terms of a loss."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._searches: Counter[CodePosition] = Counter()

    def after_operation(self, call: OperationCall) -> None:
        result = call.result
        if not isinstance(result, Tensor) or result.dim() > 1 or result.numel() > _LONGEST_VECTOR:
            return
        node = grad_fn_of(result)
        if node is None or result.output_nr:
            return
        if result.numel() != 1:
            node.metadata[_VALUE_KEY] = Kept.of(result)
        elif type(result) is Tensor and result.is_cpu:
            node.metadata[_VALUE_KEY] = result.item()
        else:  # .item() would wait for the device
            node.metadata[_VALUE_KEY] = Kept.of(result.detach().clone())
        if call.operation.name in ("sum", "mean") and result.numel() == 1:
            _keep_reduced(call.inputs[0])
        if call.operation.adds:
            self._name_dictionary_entries(call)

    def start_afresh(self) -> None:
        self._searches.clear()

    def _name_dictionary_entries(self, call: OperationCall) -> None:
        """A function's `losses["reg"]` is assigned to no variable, and is gone by the backward call."""
        where = call.origin.where
        self._searches[where] += 1
        if self._searches[where] > _MOST_SEARCHES:
            return
        frame, code, _, _ = self.forward.positions.innermost(call.frame)
        if frame is None or code is None or frame.f_locals is frame.f_globals:
            return
        for name, entries in list(frame.f_locals.items()):
            if issubclass(type(entries), dict) and name.isidentifier() and dict.__len__(entries) <= _MOST_ENTRIES:
                for key, value in dict.items(entries):
                    if type(key) in (str, int) and _is_scalar_with_history(value):
                        name_as_local(self.session, code.function, name + spell_accessor(Key(key)), value, where)


def _keep_reduced(tensor: Tensor) -> None:
    node = grad_fn_of(tensor)
    if node is not None and not tensor.output_nr and tensor.dim() > 1 and tensor.numel() <= _MOST_REDUCED:
        node.metadata[_VALUE_KEY] = Kept.of(tensor)


def _is_scalar_with_history(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and grad_fn_of(value) is not None


def value_of(snapshot: Snapshot, tensor: int) -> Tensor | None:
    """What a tensor of the graph held when it was made, if that is known."""
    found = snapshot.trace.tensors[tensor]
    kept = None if found.node is None or found.slot else snapshot.graph.nodes[found.node].metadata.get(_VALUE_KEY)
    if isinstance(kept, Kept):
        return kept.intact
    if isinstance(kept, float):
        return torch.tensor(kept, dtype=torch.float64, device="cpu")
    held = snapshot.objects.get(tensor)
    return held.detach() if held is not None and snapshot.graph.find(held) == tensor else None
