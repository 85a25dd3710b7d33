"""Decides, for each operation, whether a value left the graph there, and in what way."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.operations import Operation, Role
from gradtrace_cli.capture.records import next_order, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model.trace import Location
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.source.numbers import NumberTrails, adds_a_literal
from gradtrace_cli.source.positions import LIBRARY, TORCH, USER, CodePosition, shown_path
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.frames import (
    CUTTING_FUNCTIONS,
    decorated_function,
    is_entering_no_grad,
    is_leaving_block,
)
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import base_of, grad_fn_of

_SWITCHES = re.compile(r"no_grad|inference_mode|set_grad_enabled")
_NAMED_CUTS = {
    "detach": ("detach", ".detach()"),
    "data": ("data", ".data"),
    "deepcopy": ("copy", "copy.deepcopy()"),
    "tensor": ("rebuild", "torch.tensor()"),
    "as_tensor": ("rebuild", "torch.as_tensor()"),
    "Parameter": ("rebuild", "nn.Parameter()"),
    "Variable": ("rebuild", "Variable()"),
    "multinomial": ("sample", "multinomial()"),
    "item": ("number", ".item()"),
    "tolist": ("number", ".tolist()"),
    "float": ("number", "conversion to a Python number"),
    "numpy": ("numpy", ".numpy()"),
    "array": ("numpy", "conversion to a NumPy array"),
}

_CONSTRUCTORS = ("tensor", "as_tensor", "from_numpy", "new_tensor")
_ONLY_INTEGERS = frozenset([int])  # as in a shape or a stride


class Cuts(Probe):
    """A probe that finds where values leave the graph, and passes that on to what is computed from them."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._lineage = self.forward.lineage
        self._numbers = NumberTrails()

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.inference_mode, "__enter__", self._enter_inference_mode)

    def before_special(self, call: OperationCall) -> None:
        role, where, first = call.operation.role, call.origin.where, next(iter(call.args), None)
        if role is Role.GRAD_MODE and not first:
            self._grad_mode_goes_off(call.frame, where, "torch.set_grad_enabled(False)")
        if not isinstance(first, Tensor):
            return
        if role is Role.ESCAPE:
            self._escaped(call.operation, first, where)
        elif role is Role.SET_DATA and isinstance(call.args[1], Tensor):
            self._data_assigned(first, call.args[1], where)
        elif role is Role.DETACH_IN_PLACE and self.records.has_history(first):
            self._lineage.mark(first, self._lineage.cut("detach", ".detach_()", where, where, [first]), where)
        elif role is Role.READ_GRAD and first.is_leaf and first.grad is not None:
            self.records.of(first.grad).from_gradient = True

    def after_operation(self, call: OperationCall) -> None:
        if self._only_extends_graph(call):
            return
        inputs, outputs = _sources_and_results(call)
        live = [tensor for tensor in inputs if self.records.has_history(tensor)]
        may_take_number = len(live) < max(len(inputs), 2)
        escaped = self._escaped_into(call) if may_take_number and outputs else 0
        carried = self._lineage.carried_by(inputs) | escaped
        call.origin.uses_gradient = any(record.from_gradient for record in filter(None, map(self.records.get, inputs)))
        for output in outputs:
            if output.requires_grad and torch.is_grad_enabled() and grad_fn_of(output) is not None:
                call.origin.cuts = carried
                if carried and call.operation.adds:
                    call.origin.added = self._constant_terms(call, inputs, live, escaped)
            else:
                self._mark_without_history(call, inputs, live, output, carried)

    def _mark_without_history(
        self, call: OperationCall, inputs: list[Tensor], live: list[Tensor], output: Tensor, cuts: int
    ) -> None:
        """Such a result has the `cuts` that its operands carried, and a new one if any of them had history."""
        where, uses_gradient = call.origin.where, call.origin.uses_gradient
        if live:
            cuts |= self._cut(call.operation, live, output, where, uses_gradient)
        if call.operation.name in ("detach", "data"):
            cuts = self._lineage.on_purpose(cuts)
        if call.writes:
            self._lineage.mark_written(output, cuts, where)
        elif cuts or output.requires_grad or uses_gradient:
            self._describe_result(call, inputs, output, cuts)

    def backward_returned(self, call: BackwardCall, result: Any, where: CodePosition) -> None:
        roots = [root for root in tensors_in(call.roots) if root.requires_grad]
        if call.accumulate_grad:
            self._lineage.step_began = next_order()
        elif roots:
            of_weights = any(isinstance(tensor, nn.Parameter) for tensor in call.inputs)
            kind = "no_create_graph" if of_weights else "derivative"
            cuts = self._lineage.cut(kind, "autograd.grad() without create_graph=True", where, where, roots)
            for gradient in tensors_in(result):
                self._lineage.mark(gradient, cuts, where)

    def _only_extends_graph(self, call: OperationCall) -> bool:
        """Most operations do, from operands with nothing to them. This spots those cheaply."""
        if type(call.result) is not Tensor or grad_fn_of(call.result) is None or not torch.is_grad_enabled():
            return False
        records = self.records.by_id
        for operand in (*call.args, *call.kwargs.values()) if call.kwargs else call.args:
            record = records.get(id(operand))
            if record is not None:
                if record.cuts or record.from_gradient:
                    return False
            elif isinstance(operand, (list, tuple, dict)) and not _ONLY_INTEGERS.issuperset(map(type, operand)):
                return False
        return not self._numbers.may_reach(call.origin.where)

    def _constant_terms(self, call: OperationCall, inputs: list[Tensor], live: list[Tensor], escaped: int) -> int:
        constants = self._lineage.carried_by(
            t for t in inputs if not self.records.has_history(t) and _adds_something(t)
        )
        if escaped and (len(inputs) > len(live) or not adds_a_literal(call.origin.where)):
            constants |= escaped
        return self._lineage.added_beside(constants, [*live, *call.outputs] if call.writes else live)

    def _describe_result(self, call: OperationCall, inputs: Sequence[Tensor], output: Tensor, cuts: int) -> None:
        record = self.records.of(output, call.origin.where)
        record.cuts |= cuts
        record.from_gradient = call.origin.uses_gradient
        if call.operation.name in ("data", "detach") and inputs:
            record.alias_of = self.records.of(inputs[0])
        elif inputs and output.requires_grad and base_of(output) is not None:
            record.is_untracked_view = not torch.is_grad_enabled() or not self.records.has_history(inputs[0])
            if record.is_untracked_view:
                for cut in self._lineage.cuts_in(cuts):
                    cut.view |= cut.kind == "grad_mode"

    def _cut(
        self,
        operation: Operation,
        live: Sequence[Tensor],
        output: Tensor | None,
        where: CodePosition,
        from_gradient: bool = False,
    ) -> int:
        function = where.library.code.co_name if where.library and where.library.kind == TORCH else ""
        blamed = where
        discrete = output is not None and not (output.is_floating_point() or output.is_complex())
        if function in CUTTING_FUNCTIONS:
            kind, how = CUTTING_FUNCTIONS[function]
        elif operation.name in _NAMED_CUTS and (not discrete or operation.name == "multinomial"):
            kind, how = _NAMED_CUTS[operation.name]
        elif not torch.is_grad_enabled():
            kind, how, blamed = self._lineage.grad_mode_switch or ("grad_mode", "grad mode being off", where)
        elif discrete and operation.in_place:
            kind, how = "truncated", "Writing into an integer tensor"
        elif discrete or output is None:
            kind, how = "discrete", f"{operation.name}()"
        else:
            kind, how = "rebuild", f"{operation.name}()"
        return self._lineage.cut(kind, how, blamed, where, live, from_gradient)

    def _escaped(self, operation: Operation, tensor: Tensor, where: CodePosition) -> None:
        if where.library is not None and where.library.kind == TORCH:  # torch only checks and prints its numbers
            return
        cuts = self._lineage.carried_by([tensor])
        if self.records.has_history(tensor):
            cuts |= self._cut(operation, [tensor], None, where)
        for cut in self._lineage.cuts_in(cuts):
            # `.detach().numpy()` is one idiom, and dropping its first half mends nothing.
            if operation.name == "numpy" and cut.kind == "detach" and cut.where.site.location == where.site.location:
                cut.kind, cut.how = "numpy", ".detach().numpy()"
        if cuts:
            self._numbers.add(where, cuts)

    def _escaped_into(self, call: OperationCall) -> int:
        """The cuts of the Python numbers and arrays that an operation takes."""
        where = call.origin.where
        # All that a library does has one place in the user's source. Only a new tensor is likely to hold the number.
        in_library = where.library is not None and where.library.kind == LIBRARY
        if not self._numbers.reaches or (in_library and call.operation.name not in _CONSTRUCTORS):
            return 0
        if not self._numbers.is_worked_out(where):
            user = self.forward.positions.innermost(call.frame)[0]
            self._numbers.work_out(where, user.f_locals if user else {})
        return self._numbers.cuts_reaching(where)

    def _data_assigned(self, target: Tensor, value: Tensor, where: CodePosition) -> None:
        cuts = self._lineage.carried_by([value])
        if self.records.has_history(value) and value is not target:
            cuts |= self._lineage.cut("copy", "assignment to .data", where, where, [value])
        self._lineage.mark_written(target, cuts, where)

    def _enter_inference_mode(self, original: Callable[..., None], manager: Any) -> None:
        if self.session.listening and manager.mode:
            self._grad_mode_goes_off(sys._getframe(), self.session.here(), "torch.inference_mode()")
        original(manager)

    def _grad_mode_goes_off(self, frame: FrameType | None, where: CodePosition, how: str) -> None:
        """The frames between `frame` and the user's code show how it was done."""
        if not torch.is_grad_enabled():
            return
        switch = ("grad_mode", how, where)
        while frame is not None and self.forward.positions.code_of(frame).kind < USER:
            if is_leaving_block(frame):  # the end of an enable_grad block; the earlier line still holds
                return
            if is_entering_no_grad(frame):
                switch = ("grad_mode", "torch.no_grad()", where)
            elif (decorator := self._decorator_line(decorated_function(frame))) is not None:
                switch = ("grad_mode", f"@{switch[1]}", where.below((decorator,)))
                break
            elif frame.f_code.co_name in CUTTING_FUNCTIONS:
                switch = (*CUTTING_FUNCTIONS[frame.f_code.co_name], where)
                break
            frame = frame.f_back
        self._lineage.grad_mode_switch = switch

    def _decorator_line(self, function: object) -> Location | None:
        code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
        if code is None or self.forward.positions.kind_of_file(code.co_filename) != USER:
            return None
        for line in range(code.co_firstlineno, code.co_firstlineno + 8):
            text = linecache.getline(code.co_filename, line).strip()
            if _SWITCHES.search(text):
                return Location(shown_path(code.co_filename), line, code.co_name, text)
        return None


def _sources_and_results(call: OperationCall) -> tuple[list[Tensor], list[Tensor]]:
    """A tensor that is both read and returned is a result if it is written to, and otherwise a source."""
    inputs, outputs = call.inputs, call.outputs
    if call.writes:  # the destination's own past is not what is being copied into it
        return [tensor for tensor in inputs if not any(tensor is output for output in outputs)], outputs
    return inputs, [output for output in outputs if not any(output is tensor for tensor in inputs)]


def _adds_something(constant: Tensor) -> bool:
    """The log of an indicator that always holds, as probabilistic libraries add, is no lost term."""
    return not is_plain(constant) or bool(constant.any())
