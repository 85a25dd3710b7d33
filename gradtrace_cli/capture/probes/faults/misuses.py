"""Notes a tensor that is taken for a leaf and is none, or for one with history and has none."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.operations import Operation, Role
from gradtrace_cli.capture.records import Identity, origin_of
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model.evidence import Misuse
from gradtrace_cli.source.positions import TORCH, CodePosition
from gradtrace_cli.torch_compat.tensors import grad_fn_of

_ABOUT_A_TENSOR = ("no_history", "not_leaf", "leaf_overwritten")


class Misuses(Probe):
    """A probe that notes a tensor which is mistaken for a leaf, or for one with history."""

    provides = (Misuse,)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._grad_reads: dict[CodePosition, Identity] = {}
        self._failed: tuple[Operation, Tensor, CodePosition] | None = None  # the last operation to raise

    def before_special(self, call: OperationCall) -> None:
        where = call.origin.where
        if call.operation.role is not Role.READ_GRAD or (where.library and where.library.kind == TORCH):
            return
        if grad_fn_of(call.args[0]) is not None and not call.args[0].retains_grad:
            self._grad_reads[where] = self.records.identify(call.args[0])

    def operation_failed(self, call: OperationCall) -> None:
        first = next(iter(call.args), None)
        self._failed = (call.operation, first, call.origin.where) if isinstance(first, Tensor) else None

    def after_backward(self, checked: CheckedCall) -> Iterator[Misuse]:
        built, error = checked.built, checked.seen.error
        reads, self._grad_reads = self._grad_reads, {}
        for where, (holder, slot) in reads.items():
            origin = origin_of(holder) if isinstance(holder, dict) else None
            yield Misuse("grad", built.index_of_holder(holder, slot), where.site, bool(origin and origin.uses_gradient))
        if self._failed is not None and error is not None and error.cause in _ABOUT_A_TENSOR:
            operation, tensor, where = self._failed
            if error.cause != "no_history" or operation.role is Role.NEEDS_HISTORY:
                yield Misuse(operation.name, built.index_of(tensor), where.site)
