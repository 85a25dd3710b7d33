"""Which line's, or which module's, saved tensors hold the memory until backward."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.causes import SavedStorage, State
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.printing import Flat, Renamed
from gradtrace_cli.queries.question import Answer, Flag, Question

Owner = Literal["line", "module"]


@dataclass
class Saved:
    """A saved storage, under the name and line that users know it by."""

    step: Flat[TensorInfo]
    storage: Flat[SavedStorage]


@dataclass
class MemoryRow:
    """The storages that one line or module saved, and that are kept in the same way."""

    step: Flat[TensorInfo]  # of the largest storage
    bytes: int
    spared_bytes: int
    state: State
    count: int
    members: Annotated[list[Saved], Renamed("storages")]  # largest first


@dataclass
class Memory(Answer):
    """The answer of `memory`."""

    by: Owner
    total_bytes: int
    recomputed_bytes: int
    offloaded_bytes: int
    rows: list[MemoryRow]  # largest first

    columns = ("file", "line", "module", "name", "op", "shape", "state", "count", "bytes", "spared_bytes")

    def spared_bytes(self, state: State) -> int:
        return _spared_bytes(self.rows, state)


def _spared_bytes(rows: list[MemoryRow], state: State) -> int:
    return sum(row.spared_bytes for row in rows if row.state is state)


@dataclass
class MemoryQuestion(Question[Memory]):
    """List the bytes saved for backward, by line or module."""

    by: Annotated[Owner, Flag("--by", None, "A row for each line, or for each module.")] = "line"
    depth: Annotated[int | None, Flag("--depth", "N", "One row for each module with N parts in its path.", 1)] = None
    detailed = True

    def __post_init__(self) -> None:
        if self.by not in ("line", "module"):
            raise GradtraceError(f"Memory is listed by line or by module, and not by {self.by!r}.")
        if self.depth is not None and self.by != "module":
            raise GradtraceError("--depth picks the modules for --by module. Add that, or leave it out.")

    def answer(self, inquiry: Inquiry) -> Memory:
        trace, groups = inquiry.trace, defaultdict(list)
        for storage in sorted(inquiry.saved_storages(), key=lambda storage: (-storage.bytes, -storage.spared)):
            step = _describe(trace, storage)
            groups[self._owner(step), storage.state].append(Saved(step, storage))
        rows = [self._row(state, members) for (_, state), members in groups.items()]
        rows.sort(key=lambda row: (-row.bytes, -row.spared_bytes))
        recomputed, offloaded = _spared_bytes(rows, State.RECOMPUTED), _spared_bytes(rows, State.OFFLOADED)
        return Memory(trace, inquiry.remarks, self.by, sum(row.bytes for row in rows), recomputed, offloaded, rows)

    def _row(self, state: State, members: list[Saved]) -> MemoryRow:
        step = replace(members[0].step, module=self._module(members[0].step))
        held = sum(member.storage.bytes for member in members)
        spared = sum(member.storage.spared for member in members)
        return MemoryRow(step, held, spared, state, len(members), members)

    def _owner(self, step: TensorInfo) -> Hashable:
        """One line of the user's, such as `model(ids)`, can stand for all of a library's model."""
        if self.by == "module":
            return self._module(step)
        library = None if step.library is None or step.library.in_torch else step.library
        return step.file, step.line, library

    def _module(self, step: TensorInfo) -> str | None:
        return step.module and ".".join(step.module.split(".")[: self.depth])


def _describe(trace: Trace, storage: SavedStorage) -> TensorInfo:
    """Under the best name of any tensor in it, and at the line that made it."""

    def rank(index: int) -> tuple[bool, bool, int, bool, int]:
        name, size = trace.tensors[index].name or "", math.prod(trace.tensors[index].shape or ())
        is_module = name.partition("#")[0] in trace.names.modules
        return not name, is_module, -size, not name.isidentifier(), index

    usable = [index for index in storage.tensors if trace.tensors[index].name or trace.tensors[index].node is not None]
    if usable:
        step = describe_tensor(trace, min(usable, key=rank))
    else:  # such as a dropout mask, which only its node knows
        node = trace.nodes[storage.node]
        step = TensorInfo(node.op, None, None, None, id=node.id, label=node.id, shape=storage.shape, library=None)
    site, name = storage.site, storage.buffer or step.name
    library = site.library if site.frames else None
    return replace(
        step, name=name, label=name or step.label, module=storage.module, location=site.location, library=library
    )
