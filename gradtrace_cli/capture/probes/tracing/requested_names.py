"""Acts on the names in the user's question while the program runs, since by the backward call it is too late.

`--from x` must require grad before it is used, and `--to aux` must be held even if the script drops it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.probes.tracing.promotions import Promotions
from gradtrace_cli.capture.records import ModuleCall, TensorRecord
from gradtrace_cli.capture.session import Session
from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Location
from gradtrace_cli.names.indexing import shorter_names
from gradtrace_cli.names.spelling import Purpose, Spelling, function_matches, parse_name
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.torch_compat.wrappers import own_members, unwrap_module


@dataclass
class _Request:
    spelling: Spelling
    purpose: Purpose
    modules: list[nn.Module] = field(default_factory=list)
    held: dict[int, Tensor] = field(default_factory=dict)
    # By function or module: how many values it has had in this step, and the latest.
    counts: dict[object, tuple[int, object, int]] = field(default_factory=dict)


def _frames_at(where: CodePosition, file: str, line: int) -> list[Location]:
    return [frame for frame in where.site.frames if frame.line == line and frame.file.endswith(os.path.normpath(file))]


class RequestedNames(Promotions):
    """A probe that looks out for the tensors which the question names, and has them require grad in time."""

    def __init__(self, session: Session, names: Iterable[tuple[str, Purpose]]) -> None:
        super().__init__(session)
        self._requests = [
            _Request(parse_name(text), purpose) for name, purpose in names for text in (name, *shorter_names(name))
        ]
        spellings = [request.spelling for request in self._requests]
        self.forward.requested += [spelling.variable for spelling in spellings if spelling.variable]
        self._roots = {variable.root for variable in self.forward.requested}
        self._locals = {spelling.local[1] for spelling in spellings if spelling.local}
        self._on_lines = [request for request in self._requests if request.spelling.line]
        # From a tensor without history to the named integer tensor that it was made from.
        self._integer_roots: dict[TensorRecord, TensorRecord] = {}

    @property
    def held(self) -> list[Tensor]:
        return [tensor for request in self._requests for tensor in request.held.values()]

    def start_afresh(self) -> None:
        for request in self._requests:
            request.held.clear()
            request.counts.clear()
        super().start_afresh()

    def see_frame(self, frame: FrameType) -> None:
        """A function can reach a variable only if its code names it, which is quick to rule out."""
        code = self.forward.positions.code_of(frame)
        if not code.names.isdisjoint(self._roots):
            self.see_scope(Scope.of_frames([frame]))

    def see_scope(self, scope: Scope) -> None:
        for request in self._requests:
            variable = request.spelling.variable
            value = scope.look_up(variable, run_properties=False) if variable else None
            if isinstance(value, Tensor) and request.spelling.pick is None:
                self._offer(request, value)
            elif isinstance(value, nn.Module) and not any(value is module for module in request.modules):
                request.modules.append(value)

    def see_variable(self, function: str, name: str, tensor: Tensor) -> None:
        if name not in self._locals:
            return
        for request in self._requests:
            local = request.spelling.local
            if local and local[1] == name and function_matches(function, local[0]):
                self._offer_in_turn(request, function, tensor)

    def before_model(self, model: nn.Module) -> None:
        model = unwrap_module(model)
        for request in self._requests:
            found: Any = model
            for part in request.spelling.stem.split("."):
                found = own_members(found).get(part) if isinstance(found, nn.Module) else None
            if isinstance(found, Tensor):
                self._offer(request, found)
            elif found is not None and not any(found is module for module in request.modules):
                request.modules.append(found)

    def after_module(self, call: ModuleCall, output: Tensor) -> None:
        for request in self._requests:
            named = any(call.module is module for module in request.modules)
            if named if call.inner is None else request.spelling.stem == call.inner[0]:
                self._offer_in_turn(request, call.inner or id(call.module), output, repeats_count=True)

    def after_operation(self, call: OperationCall) -> None:
        for request in self._on_lines:
            self._offer_line(request, call)
        if self._integer_roots:
            self._follow_integers(call)

    def _offer_line(self, request: _Request, call: OperationCall) -> None:
        where = call.origin.where
        frames = _frames_at(where, *request.spelling.line) if request.spelling.line else []
        if frames and request.purpose is Purpose.HOLD:
            request.held.update((id(output), output) for output in call.outputs)
        # Not inside a call on that line, which may be making a module's buffers.
        elif request.purpose is Purpose.DIFFERENTIATE and where.site.location in frames and not where.library:
            for output in call.outputs:
                self.records.of(output, where)
                self._offer(request, output)

    def _follow_integers(self, call: OperationCall) -> None:
        records = map(self.records.get, call.inputs)
        root = next((self._integer_roots[record] for record in records if record in self._integer_roots), None)
        if root is None:
            return
        for output in call.outputs:
            if call.operation.name in operations.LOOKUPS:
                self.promote(output, f"{call.operation.name}()'s result")
            if output.requires_grad:
                self.forward.made_from_integers[root].append(self.records.identify(output))
            else:
                self._integer_roots[self.records.of(output)] = root

    def _offer_in_turn(self, request: _Request, owner: object, tensor: Tensor, repeats_count: bool = False) -> None:
        """For `h#2`, only the second value. Which one is `h#-1` cannot be known yet, so that takes them all."""
        pick = request.spelling.pick or 0
        if pick > 0 and request.purpose is Purpose.DIFFERENTIATE:
            count, latest, slot = request.counts.get(owner, (0, None, 0))
            identity = self.records.identify(tensor)[0]
            count += repeats_count or identity is not latest or tensor.output_nr != slot
            request.counts[owner] = (count, identity, tensor.output_nr)
            if count != pick:
                return
        self._offer(request, tensor)

    def _offer(self, request: _Request, tensor: Tensor) -> None:
        if request.purpose is Purpose.HOLD:
            if request.spelling.pick is None:
                request.held.clear()
            request.held[id(tensor)] = tensor
        elif request.purpose is Purpose.FOLLOW:
            self.forward.lineage.follow(tensor)
        elif tensor.is_floating_point() or tensor.is_complex():
            self.promote(tensor, request.spelling.text)
        else:
            record = self.records.of(tensor)
            self._integer_roots[record] = record
            self.forward.made_from_integers.setdefault(record, [])
