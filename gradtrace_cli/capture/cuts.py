"""Decides, for each operation, whether a value left the graph there, and in what way."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor

from gradtrace_cli.capture.lineage import Lineage, bits
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import Origin, TensorRecords
from gradtrace_cli.model.trace import Location
from gradtrace_cli.source.numbers import NumberTrails, adds_a_literal
from gradtrace_cli.source.positions import USER, CodePosition, Positions, shown_path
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
# Library functions that cut on the user's behalf, by the name that the user knows.
_LIBRARY_CUTS = {
    "sample": ("sample", ".sample()"),
    "load": ("copy", "load_state_dict()"),
    "_load_from_state_dict": ("copy", "load_state_dict()"),
    "_save_to_state_dict": ("copy", "state_dict()"),
    "__deepcopy__": ("copy", "copy.deepcopy()"),
    "vector_to_parameters": ("copy", "vector_to_parameters()"),
}
_NUMERIC_LIBRARIES = re.compile(r"[/\\](numpy|scipy|sklearn|statistics\.py)")


class Cuts:
    def __init__(self, positions: Positions, records: TensorRecords, lineage: Lineage) -> None:
        self._positions = positions
        self._records = records
        self._lineage = lineage
        self.escapes = NumberTrails()
        self._switch: tuple[str, str, CodePosition] | None = None

    def grad_mode_goes_off(
        self, frame: FrameType | None, where: CodePosition, how: str = "torch.set_grad_enabled(False)"
    ) -> None:
        """`frame` is torch's own, in the context manager."""
        while frame is not None and self._positions.code_of(frame).kind < USER:
            name = frame.f_code.co_name
            if name == "__exit__":  # the end of an enable_grad block; the earlier line still holds
                return
            if name == "__enter__" and isinstance(frame.f_locals.get("self"), torch.no_grad):
                how = "torch.no_grad()"
            elif frame.f_code.co_filename.endswith("_contextlib.py"):  # newer torch renames the decorator's frame
                decorator = self._decorator_line(frame.f_locals.get("func"))
                if decorator is not None:
                    self._switch = ("grad_mode", f"@{how}", where.below((decorator,)))
                    return
            elif name in _LIBRARY_CUTS:
                self._switch = (*_LIBRARY_CUTS[name], where)
                return
            frame = frame.f_back
        self._switch = ("grad_mode", how, where)

    def blame_grad_mode_on(self, kind: str, how: str, where: CodePosition) -> None:
        """For what switches grad mode off without a call that can be seen."""
        self._switch = (kind, how, where)

    def _decorator_line(self, function: object) -> Location | None:
        code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
        if code is None or self._positions.kind_of_file(code.co_filename) != USER:
            return None
        for line in range(code.co_firstlineno, code.co_firstlineno + 8):
            text = linecache.getline(code.co_filename, line).strip()
            if _SWITCHES.search(text):
                return Location(shown_path(code.co_filename), line, code.co_name, text)
        return None

    def computed(
        self,
        operation: Operation,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        written: bool,
        origin: Origin,
        frame: FrameType | None,
    ) -> None:
        records, lineage, where = self._records, self._lineage, origin.where
        live = [tensor for tensor in inputs if records.has_history(tensor)]
        if written:
            # The destination's own past is not what is being copied into it.
            live = [tensor for tensor in live if not any(tensor is output for output in outputs)]
            inputs = [tensor for tensor in inputs if not any(tensor is output for output in outputs)]
        carried = lineage.carried_by(inputs)
        escaped = self._escaped_into(where, frame) if len(live) < max(len(inputs), 2) else 0
        for output in outputs:
            if not written and any(output is tensor for tensor in inputs):
                continue
            if output.requires_grad and torch.is_grad_enabled() and grad_fn_of(output) is not None:
                origin.cuts = carried | escaped
                if origin.cuts and operation.adds:
                    constants = lineage.carried_by(tensor for tensor in inputs if not records.has_history(tensor))
                    constants |= escaped if escaped and len(inputs) == len(live) and not adds_a_literal(where) else 0
                    constants |= escaped if len(inputs) > len(live) else 0
                    origin.added = lineage.added_beside(constants, [*live, *outputs] if written else live)
                continue
            cuts = carried | escaped | (self._cut(operation, live, output, where) if live else 0)
            if operation.name in ("detach", "data"):
                cuts = lineage.on_purpose(cuts)
            if written:
                lineage.mark_written(output, cuts, where)
            elif cuts or output.requires_grad:
                lineage.mark(output, cuts, where)
                self._describe_result(operation, inputs, output, cuts)

    def _describe_result(self, operation: Operation, inputs: Sequence[Tensor], output: Tensor, cuts: int) -> None:
        record = self._records.of(output)
        if operation.name in ("data", "detach") and inputs:
            record.alias_of = self._records.of(inputs[0])
        elif inputs and output.requires_grad and base_of(output) is not None:
            record.hollow = not torch.is_grad_enabled() or not self._records.has_history(inputs[0])
            for bit in bits(cuts if record.hollow else 0):
                self._lineage.cuts[bit].view |= self._lineage.cuts[bit].kind == "grad_mode"

    def _cut(self, operation: Operation, live: Sequence[Tensor], output: Tensor | None, where: CodePosition) -> int:
        function = where.library.code.co_name if where.library else ""
        place = where
        discrete = output is not None and not (output.is_floating_point() or output.is_complex())
        if function in _LIBRARY_CUTS:
            kind, how = _LIBRARY_CUTS[function]
        elif operation.name in _NAMED_CUTS and not (discrete and operation.name != "multinomial"):
            kind, how = _NAMED_CUTS[operation.name]
        elif not torch.is_grad_enabled():
            kind, how, place = self._switch or ("grad_mode", "grad mode being off", where)
        elif discrete or output is None:
            stored = operation.in_place and output is not None and not output.is_floating_point()
            kind, how = (
                ("truncated", "Writing into an integer tensor") if stored else ("discrete", f"{operation.name}()")
            )
        else:
            kind, how = "rebuild", f"{operation.name}()"
        return self._lineage.cut(kind, how, place, where, live)

    def escaped(self, operation: Operation, tensor: Tensor, where: CodePosition) -> None:
        # What a library does with a number, mostly checks and logs, cannot be read off the user's source.
        if where.library is not None and not _NUMERIC_LIBRARIES.search(where.library.code.co_filename):
            return
        cuts = self._lineage.carried_by([tensor])
        if self._records.has_history(tensor):
            cuts |= self._cut(operation, [tensor], None, where)
        if cuts:
            self.escapes.add(where, cuts)

    def _escaped_into(self, where: CodePosition, frame: FrameType | None) -> int:
        if not self.escapes.reaches:
            return 0
        if not self.escapes.is_worked_out(where):
            user = self._positions.innermost(frame)[0]
            self.escapes.work_out(where, user.f_locals if user else {})
        return self.escapes.cuts_reaching(where)

    def overwritten(self, target: Tensor, value: Tensor, where: CodePosition) -> None:
        """`target.data = value`."""
        cuts = self._lineage.carried_by([value])
        if self._records.has_history(value) and value is not target:
            cuts |= self._lineage.cut("copy", "assignment to .data", where, where, [value])
        self._lineage.mark_written(target, cuts, where)
