"""Makes tensors require grad for `--from`, and keeps the script from noticing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.operations import Operation, Role
from gradtrace_cli.capture.records import TensorRecord, TensorRecords, tensors_in
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, base_of, grad_fn_of, next_creation_order


class Promotions:
    def __init__(self, records: TensorRecords) -> None:
        self._all_records = records
        self.records: dict[TensorRecord, str] = {}  # each with the name that was asked for
        self.last_written: dict[TensorRecord, int] = {}  # nodes made before this used an earlier value of the tensor

    def promote(self, tensor: Tensor, name: str) -> None:
        if not tensor.requires_grad and not tensor.is_inference():
            tensor.requires_grad_(True)
            self.records[self._all_records.of(tensor)] = name

    def is_only_reason(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these tensors, which require grad, would not in a plain run."""
        if not self.records or not tensors or any(t.is_leaf and not self._is_promoted(t) for t in tensors):
            return False
        pending, seen = [grad_fn_of(tensor) for tensor in tensors], set()
        while pending:
            node = pending.pop()
            if type(node) is AccumulateGrad and not self._is_promoted(node.variable):
                return False
            if node is not None and node not in seen:
                seen.add(node)
                pending += [child for child, _ in node.next_functions]
        return True

    def drop_gradients(self) -> None:
        """Or an optimizer would train a frozen parameter, and clipping would count it."""
        for freed in [record for record in self.records if record.tensor is None]:
            del self.records[freed]
        for leaf in self._leaves():
            leaf.grad = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For starting DataLoader workers, which cannot send tensors that have history."""
        leaves = [leaf.requires_grad_(False) for leaf in self._leaves() if leaf.requires_grad]
        try:
            yield
        finally:
            for leaf in leaves:
                leaf.requires_grad_(True)

    def undo_in_worker(self) -> None:
        """What was computed from a promoted tensor has history too, which only grad mode can hide."""
        if self.records:
            torch.set_grad_enabled(False)

    def shielded(
        self, operation: Operation, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run an operation that was legal before gradtrace made a tensor require grad."""
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if kwargs.get("out") is not None:
            with torch.no_grad():
                return function(*args, **kwargs)
        if first is None or not first.requires_grad:
            return function(*args, **kwargs)
        if operation.role is Role.ESCAPE or (operation.name == "deepcopy" and not first.is_leaf):
            return function(first.detach(), *args[1:], **kwargs)
        if operation.role is Role.SET_REQUIRES_GRAD:
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if first.is_leaf and wanted:
                self.records.pop(self._all_records.of(first), None)  # it is the script's own from here on
            elif not first.is_leaf and self.is_only_reason([first]):
                if wanted:
                    first.retain_grad()  # the script takes it for a leaf, and may read its .grad
                return first
        elif (operation.in_place or kwargs.get("inplace")) and operation.role is Role.COMPUTE:
            base = first if self._is_promoted(first) else base_of(first)
            if base is not None and base.is_leaf and self._is_promoted(base):
                return self._written(base, lambda: function(*args, **kwargs), list(tensors_in((args[1:], kwargs))))
        return function(*args, **kwargs)

    def _written(self, leaf: Tensor, write: Callable[[], Any], operands: list[Tensor]) -> Any:
        record, learning = self._all_records.of(leaf), [tensor for tensor in operands if tensor.requires_grad]
        if learning and torch.is_grad_enabled() and not self.is_only_reason(learning):
            # The write gives it a real history, which a leaf cannot have. A copy takes over as the leaf.
            earlier = leaf.requires_grad_(False).clone()
            self.promote(earlier, self.records.pop(record))
            leaf.copy_(earlier)
            return write()
        self.last_written[record] = next_creation_order()
        with torch.no_grad():
            return write()

    def _is_promoted(self, tensor: Tensor) -> bool:
        return self._all_records.get(tensor) in self.records

    def _leaves(self) -> list[Tensor]:
        return [tensor for record in self.records if (tensor := record.tensor) is not None and tensor.is_leaf]
