"""Finds the first operation of the forward pass to make a NaN or inf, and follows what it poisons."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import Origin, TensorRecords, origin_of
from gradtrace_cli.model.evidence import NonFinite
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import grad_fn_of


def is_finite(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    if not plain or not tensor.is_floating_point() or tensor.is_meta or tensor.element_size() < 2:
        return True
    tensor = tensor.detach()
    # One sum settles nearly every tensor. It can overflow by itself, so a bad one is checked properly.
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


class Values:
    def __init__(self, records: TensorRecords, everything: bool) -> None:
        """Short of `everything`, only risky operations on the CPU are checked, until one of them finds something."""
        self._records = records
        self.everything = everything
        self.last_step: dict[int, CodePosition] = {}  # by the key of a parameter's record

    def computed(
        self,
        operation: Operation,
        arguments: Sequence[object],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        origin: Origin,
    ) -> None:
        records = self._records
        known = [record.poison for tensor in inputs if (record := records.get(tensor)) and record.poison]
        faults = [poison for poison in known if poison.source != "mask"]
        origin.poison = faults[0] if faults else None
        if "empty" in operation.name or (operation.is_view and not known):
            return
        for output in outputs:
            if not (self.everything or known or (operation.risky and output.is_cpu)):
                continue
            if is_finite(output):
                if known and (record := records.get(output)):
                    record.poison = None
                continue
            if faults:
                poison = faults[0]
            elif known and not output.isnan().any():
                poison = known[0]
            else:
                poison = self._first(operation, arguments, inputs, output, origin.where)
                poison = replace(poison, masked_at=known[0].site) if known else poison
            records.of(output, origin.where).poison = origin.poison = poison

    def _first(
        self,
        operation: Operation,
        arguments: Sequence[object],
        inputs: Sequence[Tensor],
        output: Tensor,
        where: CodePosition,
    ) -> NonFinite:
        has_nan = bool(output.isnan().any())
        for tensor in inputs:
            record = self._records.get(tensor)
            if tensor is output or (record and record.poison) or is_finite(tensor):
                continue
            if not has_nan and not tensor.isposinf().any() and not tensor.requires_grad:
                return _describe(operation.name, where, output, "mask")
            return self._unexplained(tensor, where)
        if not has_nan and any(isinstance(value, float) and math.isinf(value) for value in arguments):
            return _describe(operation.name, where, output, "mask")
        if not inputs or any(isinstance(value, float) and math.isnan(value) for value in arguments):
            return _describe(operation.name, where, output, "data")
        return _describe(
            operation.name,
            where,
            output,
            "made",
            _operands(arguments[: 1 if "softmax" in operation.name else None], output),
        )

    def _unexplained(self, tensor: Tensor, used_at: CodePosition) -> NonFinite:
        """For an input that went bad out of sight."""
        record = self._records.of(tensor, used_at)
        node = grad_fn_of(tensor)
        origin = origin_of(node.metadata) if node else None
        if record.key in self.last_step:
            record.poison = _describe("step", self.last_step[record.key], tensor, "step")
        elif origin is not None:
            record.poison = _describe("an operation at or before this line", origin.where, tensor, "made")
        else:
            record.poison = _describe("data", record.where or used_at, tensor, "data")
        return record.poison


def _describe(op: str, where: CodePosition, tensor: Tensor, source: str, operands: tuple[str, ...] = ()) -> NonFinite:
    tensor = tensor.detach()
    nans, infs = int(tensor.isnan().sum()), int(tensor.isinf().sum())
    value = "nan" if nans else "inf" if tensor.isposinf().any() else "-inf"
    dtype = str(tensor.dtype).removeprefix("torch.")
    return NonFinite(op, where.site, nans, infs, tensor.numel(), value, dtype, operands, source)


def _operands(arguments: Sequence[object], output: Tensor) -> tuple[str, ...]:
    """The inputs at the first bad element, for an operation that works element by element."""
    bad = output.isnan() if output.isnan().any() else output.isinf()
    index = tuple(bad.nonzero()[0].tolist())
    operands = []
    for value in arguments:
        if isinstance(value, Tensor):
            try:
                element = value.detach().broadcast_to(output.shape)[index].item()
            except RuntimeError:
                return ()
            if value is output:  # overwritten in place
                return ()
            operands.append(f"{element:.4g}")
        elif isinstance(value, (int, float)) and not isinstance(value, bool):
            operands.append(f"{value:.4g}")
    return tuple(operands)
