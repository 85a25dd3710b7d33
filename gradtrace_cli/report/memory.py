"""The table of `memory`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.filesize import decimal

from gradtrace_cli.names.rolling import families, name_of_family
from gradtrace_cli.queries.causes import State
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.memory import Memory, MemoryRow, Owner, Saved
from gradtrace_cli.report.base import Report, Table, places, plain
from gradtrace_cli.report.text import percent, plural

_ROOM_FOR_NAMES = 24
_SPARED = {
    State.RECOMPUTED: "Checkpointing avoids keeping {}, which backward computes again.",
    State.OFFLOADED: "Hooks have moved {} off the device.",
    State.PACKED: "Saved-tensor hooks avoid {} by keeping a smaller form.",
}


def _name(saved: Saved, by: Owner) -> str:
    """What has no name goes by its operation. A module's path is left out where it would only be long."""
    step = saved.step
    if step.name is None:
        return f"({step.op})" if saved.storage.tensors else f"(for {step.op})"
    if saved.storage.buffer is not None:
        return step.name.rpartition(".")[2]
    return "output" if by == "module" and step.name == step.module else step.name


def _names(members: Sequence[Saved], by: Owner) -> str:
    """The largest first, with repeated layers rolled."""
    largest = sorted(members, key=lambda saved: -saved.storage.bytes - saved.storage.spared)
    names = list(dict.fromkeys(_name(saved, by) for saved in largest))
    shown, *others = [name_of_family(family) for family in families(names, str, 2)]
    while others and len(shown) + len(others[0]) < _ROOM_FOR_NAMES:
        shown += f", {others.pop(0)}"
    return f"{shown}, ..." if others else shown


def _module(row: MemoryRow) -> str:
    return {None: "(no module)", "": "(the model itself)"}.get(row.step.module, row.step.module or "")


def _held(rows: Sequence[MemoryRow]) -> int:
    return sum(row.bytes for row in rows)


def _spared(rows: Sequence[MemoryRow]) -> int:
    return sum(row.spared_bytes for row in rows)


class MemoryReport(Report[Memory]):
    """Shows the bytes that are saved for backward, the largest first."""

    limit: int | None = 20

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        held = plural(sum(bool(saved.storage.bytes) for row in answer.rows for saved in row.members), "tensor")
        total = decimal(answer.total_bytes)
        yield plain(
            f"Saved for backward from {names_of_roots(self.trace)}: {total} in {held}, without parameters", "bold"
        )
        if answer.rows:
            yield from ("", *self._table())
        if savings := list(self._savings()):
            yield from ("", *savings)

    def _groups(self) -> list[list[MemoryRow]]:
        """The rows that share each line of the table."""
        rows = self.answer.rows
        if self.answer.by == "line" or self.limit is None:
            return [[row] for row in rows]
        return families(rows, _module, self.limit, lambda row: row.state)

    def _table(self) -> Iterator[RenderableType]:
        """A large row that is not held earns its place too, after those that are."""
        answer, groups = self.answer, self._groups()
        by_size = sorted(groups, key=lambda rows: -_held(rows) - _spared(rows))
        shown = sorted(self.shown(by_size), key=lambda rows: -_held(rows))
        with_states = any(rows[0].state is not State.HELD for rows in shown)
        owner = "made at" if answer.by == "line" else "module"
        table = Table(owner, "tensors", ">size", ">share", "kept as" if with_states else "")
        for where, rows in zip(self._owners(shown), shown, strict=True):
            names = _names([saved for row in rows for saved in row.members], answer.by)
            state = "" if rows[0].state is State.HELD else rows[0].state.value
            table.add_row(where, names, *self._size_and_share(rows), state)
        yield table
        if hidden := by_size[len(shown) :]:
            size = decimal(sum(map(_held, hidden)))
            yield plain(f"{plural(len(hidden), 'smaller row')} with {size} not shown; --all shows them.", "dim")

    def _owners(self, groups: Sequence[list[MemoryRow]]) -> Sequence[RenderableType]:
        if self.answer.by == "module":
            return [name_of_family(list(map(_module, rows))) for rows in groups]
        return places([rows[0].step for rows in groups])

    def _size_and_share(self, rows: list[MemoryRow]) -> tuple[str, str]:
        """What holds no memory shows in brackets how much it would."""
        if size := _held(rows):
            return decimal(size), percent(size / self.answer.total_bytes)
        return f"({decimal(_spared(rows))})", ""

    def _savings(self) -> Iterator[RenderableType]:
        """Says how much checkpoints and hooks have spared."""
        answer = self.answer
        for state, sentence in _SPARED.items():
            if spared := answer.spared_bytes(state):
                yield plain(sentence.format(decimal(spared)))
        if stayed := sum(row.bytes for row in answer.rows if row.state is State.OFFLOADED):
            yield plain(f"{decimal(stayed)} was offloaded to the device that it was on, and so still counts.")
