"""Notes where parameters are made and frozen, and which tensors have hooks or keep their gradient."""

from __future__ import annotations

from torch import Tensor, nn

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.operations import Role
from gradtrace_cli.capture.records import HOOKED_KEY
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.torch_compat.tensors import grad_fn_of


class TensorFlags(Probe):
    def after_operation(self, call: OperationCall) -> None:
        if call.operation.name == "Parameter":
            record = self.records.of(call.result, call.origin.where)
            if not call.result.requires_grad:
                record.frozen_at = call.origin.where

    def before_special(self, call: OperationCall) -> None:
        role, tensor, where = call.operation.role, next(iter(call.args), None), call.origin.where
        if role is Role.SET_REQUIRES_GRAD and isinstance(tensor, Tensor):
            record = self.records.of(tensor, where)
            turns_on = call.args[1] if len(call.args) > 1 else call.kwargs.get("requires_grad", True)
            if not turns_on and tensor.requires_grad:
                record.frozen_at = where
            elif turns_on and record.frozen_at is not None:
                record.ever_unfrozen = True
            elif turns_on and not isinstance(tensor, nn.Parameter) and tensor.is_leaf and record.cuts:
                record.where = where  # the line that made a new leaf of a value with a past
        elif role is Role.NEEDS_HISTORY and isinstance(tensor, Tensor) and (node := grad_fn_of(tensor)) is not None:
            node.metadata[HOOKED_KEY] = True
            if call.operation.name == "retain_grad":
                alive = [record for record in self.forward.retained if record.tensor is not None]
                self.forward.retained = [*alive, self.records.of(tensor)]
