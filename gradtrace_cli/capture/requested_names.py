"""Acts on the names in the user's question while the program runs, since by the backward call it is too late.

`--from x` must require grad before it is used, and `--to aux` must be held even if the script drops it.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradtrace_cli.capture.lineage import Lineage
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.promotions import Promotions
from gradtrace_cli.capture.records import ModuleCall, NodeMetadata, TensorRecord, TensorRecords
from gradtrace_cli.model.spelling import Spelling, function_matches, parse_name
from gradtrace_cli.model.trace import Location
from gradtrace_cli.source.positions import Code, CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.torch_compat.wrappers import own_members, unwrap_module

_LOOKUPS = ("embedding", "embedding_bag")


class Purpose(Enum):
    DIFFERENTIATE = auto()
    HOLD = auto()
    FOLLOW = auto()


@dataclass
class _Want:
    spelling: Spelling
    purpose: Purpose
    modules: list[nn.Module] = field(default_factory=list)
    held: dict[int, Tensor] = field(default_factory=dict)
    # By function or module: how many values it has had in this step, and the latest.
    counts: dict[object, tuple[int, object, int]] = field(default_factory=dict)


def _frames_at(where: CodePosition, file: str, line: int) -> list[Location]:
    return [frame for frame in where.site.frames if frame.line == line and frame.file.endswith(os.path.normpath(file))]


class Wanted:
    def __init__(self, records: TensorRecords, lineage: Lineage) -> None:
        self._records = records
        self._lineage = lineage
        self._wants: list[_Want] = []
        self._on_lines = False
        self._locals: set[str] = set()
        self._roots: set[str] = set()
        self.promotions = Promotions(records)
        self.promoted = self.promotions.records
        self.shielded, self.undo = self.promotions.shielded, self.promotions.undo_in_worker
        self.integer_roots: dict[
            TensorRecord, TensorRecord
        ] = {}  # a tensor without history -> the named integer it was made from
        self.made_from_integer: dict[TensorRecord, list[tuple[NodeMetadata | TensorRecord, int]]] = {}

    def __bool__(self) -> bool:
        return bool(self._wants)

    def add(self, name: str, purpose: Purpose) -> None:
        self._wants.append(_Want(parse_name(name), purpose))
        self._on_lines |= self._wants[-1].spelling.line is not None
        self._roots.update(variable.root for want in self._wants if (variable := want.spelling.variable))
        self._locals.update(local[1] for want in self._wants if (local := want.spelling.local))

    @property
    def watches_operations(self) -> bool:
        return self._on_lines or bool(self.integer_roots)

    @property
    def held(self) -> list[Tensor]:
        return [tensor for want in self._wants for tensor in want.held.values()]

    def start_afresh(self) -> None:
        for want in self._wants:
            want.held.clear()
            want.counts.clear()
        self.promotions.drop_gradients()

    def see_frame(self, frame: FrameType) -> None:
        """A function can reach a variable only if its code names it, which is quick to rule out."""
        code = frame.f_code
        names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        if any(root in known for root in self._roots for known in names):
            self.see_scope(Scope.of_frames([frame]))

    def see_scope(self, scope: Scope) -> None:
        for want in self._wants:
            variable = want.spelling.variable
            value = scope.look_up(variable, run_properties=False) if variable else None
            if isinstance(value, Tensor) and want.spelling.pick is None:
                self._offer(want, value)
            elif isinstance(value, nn.Module) and not any(value is module for module in want.modules):
                want.modules.append(value)

    def see_value(self, code: Code, name: str, tensor: Tensor) -> None:
        if name in self._locals:
            self.see_local(code.function, name, tensor)

    def see_local(self, function: str, name: str, tensor: Tensor) -> None:
        for want in self._wants:
            local = want.spelling.local
            if local and local[1] == name and function_matches(function, local[0]):
                self._offer_in_turn(want, function, tensor)

    def see_model(self, model: nn.Module) -> None:
        model = unwrap_module(model)
        for want in self._wants:
            found: Any = model
            for part in want.spelling.stem.split("."):
                found = own_members(found).get(part) if isinstance(found, nn.Module) else None
            if isinstance(found, Tensor):
                self._offer(want, found)
            elif found is not None and not any(found is module for module in want.modules):
                want.modules.append(found)

    def see_output(self, call: ModuleCall, output: Tensor) -> None:
        for want in self._wants:
            named = any(call.module is module for module in want.modules)
            if named if call.inner is None else want.spelling.stem == call.inner[0]:
                self._offer_in_turn(want, call.inner or id(call.module), output, repeats_count=True)

    def see_operation(
        self, operation: Operation, inputs: Sequence[Tensor], outputs: Sequence[Tensor], where: CodePosition
    ) -> None:
        for want in self._wants:
            frames = _frames_at(where, *line) if (line := want.spelling.line) else []
            if frames and want.purpose is Purpose.HOLD:
                want.held.update((id(output), output) for output in outputs)
            # Not inside a call on that line, which may be making a module's buffers.
            elif (
                frames and want.purpose is Purpose.DIFFERENTIATE and where.site.location in frames and not where.library
            ):
                for output in outputs:
                    self._records.of(output, where)
                    self._offer(want, output)
        records = [self._records.get(tensor) for tensor in inputs]
        root = next((self.integer_roots[record] for record in records if record in self.integer_roots), None)
        for output in outputs if root else ():
            assert root is not None
            if operation.name in _LOOKUPS:
                self.promotions.promote(output, f"{operation.name}()'s result")
            if output.requires_grad:
                self.made_from_integer[root].append((self._lineage.identify(output), output.output_nr))
            else:
                self.integer_roots[self._records.of(output)] = root

    def _offer_in_turn(self, want: _Want, owner: object, tensor: Tensor, repeats_count: bool = False) -> None:
        """For `h#2`, only the second value. Which one is `h#-1` cannot be known yet, so that takes them all."""
        pick = want.spelling.pick or 0
        if pick > 0 and want.purpose is Purpose.DIFFERENTIATE:
            count, latest, slot = want.counts.get(owner, (0, None, 0))
            identity = self._lineage.identify(tensor)
            count += repeats_count or identity is not latest or tensor.output_nr != slot
            want.counts[owner] = (count, identity, tensor.output_nr)
            if count != pick:
                return
        self._offer(want, tensor)

    def _offer(self, want: _Want, tensor: Tensor) -> None:
        if want.purpose is Purpose.HOLD:
            if want.spelling.pick is None:
                want.held.clear()
            want.held[id(tensor)] = tensor
        elif want.purpose is Purpose.FOLLOW:
            self._lineage.follow(tensor)
        elif tensor.is_floating_point() or tensor.is_complex():
            self.promotions.promote(tensor, want.spelling.text)
        else:
            record = self._records.of(tensor)
            self.integer_roots[record] = record
            self.made_from_integer.setdefault(record, [])
