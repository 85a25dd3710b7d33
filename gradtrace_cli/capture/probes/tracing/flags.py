"""Notes where parameters are made and frozen, and which tensors have hooks or keep their gradient."""

from __future__ import annotations

from torch import Tensor, nn

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.operations import Role
from gradtrace_cli.capture.records import HOOKED_KEY
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import grad_fn_of


class TensorFlags(Probe):
    """A probe that follows `requires_grad`, `retain_grad` and the hooks of tensors."""

    def after_operation(self, call: OperationCall) -> None:
        if call.operation.name == "Parameter":
            record = self.records.of(call.result, call.origin.where)
            if not call.result.requires_grad:
                record.frozen_at = call.origin.where

    def before_special(self, call: OperationCall) -> None:
        role, tensor = call.operation.role, next(iter(call.args), None)
        if role is Role.SET_REQUIRES_GRAD and isinstance(tensor, Tensor):
            turns_on = call.args[1] if len(call.args) > 1 else call.kwargs.get("requires_grad", True)
            self._note_flag(tensor, turns_on, call.origin.where)
        elif role is Role.NEEDS_HISTORY and isinstance(tensor, Tensor) and (node := grad_fn_of(tensor)) is not None:
            node.metadata[HOOKED_KEY] = True
            if call.operation.name == "retain_grad":
                alive = [record for record in self.forward.retained if record.tensor is not None]
                self.forward.retained = [*alive, self.records.of(tensor)]

    def _note_flag(self, tensor: Tensor, turns_on: bool, where: CodePosition) -> None:
        record = self.records.of(tensor, where)
        if not turns_on:
            if tensor.requires_grad:
                record.frozen_at = where
        elif record.frozen_at is not None:
            record.ever_unfrozen = True
        elif not isinstance(tensor, nn.Parameter) and tensor.is_leaf and record.cuts:
            record.where = where  # the line that made a new leaf of a value with a past
