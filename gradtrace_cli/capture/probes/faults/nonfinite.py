"""Finds the first operation of the forward pass to make a NaN or inf, and follows where that goes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.forward import parameters_of
from gradtrace_cli.capture.guard import random_state_kept
from gradtrace_cli.capture.probes.faults.unread_values import Computed, UnreadValues, can_be_nonfinite, is_finite
from gradtrace_cli.capture.records import ModuleCall, origin_of, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model import operations
from gradtrace_cli.model.evidence import ForwardValues, NonFinite, SingularValue
from gradtrace_cli.numerics.transfers import fetched
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.accelerators import has_float64
from gradtrace_cli.torch_compat.nodes import saved_tensors
from gradtrace_cli.torch_compat.tensors import Gradients, grad_fn_of

_OPERANDS = {"self": "input", "result": "result", "other": "second operand"}
# On a GPU these check their operands inside the kernel. After a failure there, nothing more can be read.
_ASSERTING = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson", "assert_async")
_ASSERT_AVOIDED = "{} was given NaN, so it ran on the CPU. On the device its assert would have hidden the cause."


class RiskyValues(Probe):
    """A cheap probe for NaN and inf. It checks risky operations on the CPU, and what is made from bad values."""

    provides: ClassVar[tuple[type, ...]] = (ForwardValues,)
    checks_everything = False

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._last_step: dict[int, CodePosition] = {}  # by the key of a parameter
        self._found_any = False
        self._unread = UnreadValues(self._follow)
        self._calls: dict[int, tuple[NonFinite, ModuleCall | None]] = {}  # by id: the module that each was made in

    def after_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        self._last_step.update((self.records.of(parameter).key, where) for parameter in parameters_of(optimizer))

    def after_operation(self, call: OperationCall) -> None:
        if self._found_any or call.operation.risky:
            self._follow(Computed.of(call))

    def _follow(self, computed: Computed) -> None:
        operation, origin = computed.operation, computed.origin
        known = [record.nonfinite for record in map(self.records.get, computed.inputs) if record and record.nonfinite]
        faults = [found for found in known if found.source != "mask"]
        origin.nonfinite = faults[0] if faults else None
        if "empty" in operation.name or (operation.is_view and not known):
            return
        for output in computed.outputs:
            if not (self.checks_everything or known or (operation.risky and output.is_cpu)):
                continue
            if computed.is_finite(output):
                if known and (record := self.records.get(output)):
                    record.nonfinite = None
                continue
            found = faults[0] if faults else self._cause_of(computed, output, known)
            self.records.of(output, origin.where).nonfinite = origin.nonfinite = found
            self._found_any = True

    def _cause_of(self, computed: Computed, output: Tensor, masks: list[NonFinite]) -> NonFinite:
        """For a bad result whose operands held nothing worse than the -inf of some masks."""
        if masks and not computed.has_nan(output):
            return masks[0]
        found = self._first(computed, output)
        if masks:
            found = replace(found, masked_at=masks[0].site)
        self._calls[id(found)] = (found, computed.origin.call)
        return found

    def after_backward(self, checked: CheckedCall) -> Iterable[ForwardValues]:
        built, values = checked.built, ForwardValues()
        for at, origin in enumerate(built.origins if self._found_any else ()):
            if origin is not None and origin.nonfinite:
                values.nodes[at] = self._with_module(origin.nonfinite, built)
        for root in _root_tensors(checked):
            record = self.records.get(root)
            if values.root is None and record is not None:
                values.root = record.nonfinite
            values.root_is_zero = root.numel() == 1 and not root.is_meta and root.item() == 0
        if not built.trace.roots and checked.seen.raised("bad_value"):
            values.root = self._first_nan_still_held()
        values.root = values.root and self._with_module(values.root, built)
        self._calls.clear()
        return [values]

    def _first_nan_still_held(self) -> NonFinite | None:
        """For a script that died before it had a loss."""
        found = [record.nonfinite for record in list(self.records.by_id.values()) if record.nonfinite]
        return next((bad for bad in found if bad.nans and bad.source != "data"), None)

    def _with_module(self, found: NonFinite, built: TraceBuilder) -> NonFinite:
        call = self._calls.get(id(found), (found, None))[1]
        return replace(found, module=built.trace.calls[built.calls[call]].module) if call in built.calls else found

    def _first(self, computed: Computed, output: Tensor) -> NonFinite:
        name, where, values = computed.operation.name, computed.origin.where, computed.values_of(output)
        has_nan = computed.has_nan(output)
        for tensor in computed.inputs:
            record = self.records.get(tensor)
            if tensor is output or (record and record.nonfinite) or computed.is_finite(tensor):
                continue
            if not has_nan and not computed.values_of(tensor).isposinf().any() and not tensor.requires_grad:
                return _describe(name, where, values, "mask")
            return self._unexplained(tensor, computed.values_of(tensor), where)
        return _from_finite_tensors(computed, values, has_nan)

    def _unexplained(self, tensor: Tensor, values: Tensor, used_at: CodePosition) -> NonFinite:
        """For an input that went bad out of sight."""
        record = self.records.of(tensor, used_at)
        node = grad_fn_of(tensor)
        origin = origin_of(node.metadata) if node else None
        if record.key in self._last_step:
            record.nonfinite = _describe("step", self._last_step[record.key], values, "step")
        elif origin is not None:
            record.nonfinite = _describe("an operation at or before this line", origin.where, values, "made")
        else:
            record.nonfinite = _describe("data", record.where or used_at, values, "data")
        return record.nonfinite


class AllValues(RiskyValues):
    """The thorough probe for NaN and inf. It checks every result, and what a node saved if its derivative is bad."""

    provides = (ForwardValues, SingularValue)
    checks_everything = True
    costly = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._suspects: list[tuple[int, str, Tensor]] = []  # a node, its operand, and what `_singular_point` gave

    def prepare_operation(self, call: OperationCall) -> None:
        if not self._unread.waiting:
            return
        if call.operation.name in _ASSERTING:
            self._unread.read()
            self._raise_as_the_cpu_would(call)
        elif call.writes:
            self._unread.keep_values(call.operation.written_to(call.args, call.kwargs))

    def after_operation(self, call: OperationCall) -> None:
        result = call.result
        is_usual = not (self._found_any or self._unread.waiting) and type(result) is Tensor and result.is_cpu
        if not (is_usual and (call.operation.is_view or is_finite(result))):
            self._unread.add(call)

    def before_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        self._unread.read()  # the step writes to the parameters

    def before_backward(self, checked: CheckedCall) -> Iterable[object]:
        self._unread.read()
        return ()

    def start_afresh(self) -> None:
        self._unread.read()  # after a call that was not judged

    def after_node(self, checked: CheckedCall, node: int, results: Gradients, gradients: Gradients) -> None:
        name = operations.SINGULAR_AT.get(checked.seen.trace.nodes[node].op)
        if name is None or gradients[0] is None:
            return
        for result in results:
            if result is None or not can_be_nonfinite(result) or (result.is_cpu and is_finite(result)):
                continue
            # Reading a checkpointed value would use it up, and those are not among the saved tensors.
            value = dict(saved_tensors(checked.built.graph.nodes[node])).get(name)
            if value is not None and can_be_nonfinite(gradients[0]) and value.numel():
                self._suspects.append((node, _OPERANDS[name], _singular_point(value, result, gradients[0])))

    def after_backward(self, checked: CheckedCall) -> Iterable[ForwardValues]:
        suspects, self._suspects = self._suspects, []
        points = fetched([point for _, _, point in suspects])
        for (node, operand, _), (is_singular, value) in zip(suspects, points, strict=True):
            if is_singular:
                checked.seen.evidence.append(SingularValue(node, operand, value))
        return super().after_backward(checked)

    def _raise_as_the_cpu_would(self, call: OperationCall) -> None:
        records = (self.records.get(tensor) for tensor in call.inputs if not tensor.is_cpu)
        if not any(record and record.nonfinite and record.nonfinite.nans for record in records):
            return
        args = [_copy_on_cpu(value) for value in call.args]
        kwargs = {name: _copy_on_cpu(value) for name, value in call.kwargs.items() if name != "generator"}
        try:
            with random_state_kept():
                inspect.unwrap(call.function)(*args, **kwargs)
        except RuntimeError:
            self.forward.remarks.add(_ASSERT_AVOIDED.format(call.operation.name))
            raise


def _root_tensors(checked: CheckedCall) -> list[Tensor]:
    """The trace's roots, or those of the call if one of them is an edge with no tensor at hand."""
    roots = [checked.built.snapshot.objects.get(root) for root in checked.built.trace.roots]
    return list(tensors_in(roots if all(root is not None for root in roots) else checked.call.roots))


def _from_finite_tensors(computed: Computed, values: Tensor, has_nan: bool) -> NonFinite:
    """Describes a bad result that no tensor explains: it came from a bad number, or the operation made it."""
    name, where = computed.operation.name, computed.origin.where
    arguments = [computed.values_of(value) if isinstance(value, Tensor) else value for value in computed.arguments]
    numbers = [value for value in arguments if isinstance(value, float)]
    if not has_nan and any(map(math.isinf, numbers)):
        return _describe(name, where, values, "mask")
    if not computed.inputs or any(map(math.isnan, numbers)):
        return _describe(name, where, values, "data")
    return _describe(name, where, values, "made", _operands(arguments[: 1 if "softmax" in name else None], values))


def _copy_on_cpu(value: object) -> object:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _singular_point(value: Tensor, result: Tensor, gradient: Tensor) -> Tensor:
    """Whether a finite gradient gave a result that is not, and the smallest saved value there. Nothing is read."""
    # The 2 of `x / 2` is saved in float64, which a device may not have.
    dtype = result.real.dtype if value.dtype is torch.float64 and not has_float64(result.device) else value.dtype
    if value.is_cpu and not value.dim():  # a copy to a device would wait for it
        value = result.new_full((), value.item(), dtype=dtype)
    value, bad = value.detach().to(dtype).to(result.device), ~result.isfinite()
    sizes = torch.where(bad, value.abs(), math.inf) if value.shape == result.shape else value.abs()
    smallest = value.flatten().index_select(0, sizes.argmin().reshape(1))
    is_singular = bad.any() & gradient.isfinite().all()
    return torch.cat([is_singular.reshape(1), smallest.real])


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
