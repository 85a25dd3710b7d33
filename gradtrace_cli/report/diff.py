"""The tables of `diff` on two traces."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding

from gradtrace_cli.queries.diff import Diff, GradChange, NotCompared
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Table, left_out, plain
from gradtrace_cli.report.text import percent, plural

_MARKS = {"exact": "", "estimate": "~", "norms": "≥"}


def _change_text(row: GradChange) -> str:
    if math.isinf(row.change):
        return "shape" if row.a and row.b and row.a.size != row.b.size else "-"
    return _MARKS[row.method] + percent(row.change)


def not_compared_lines(items: Sequence[NotCompared], limit: int | None) -> Iterator[RenderableType]:
    if items:
        yield from ("", "Not compared:")
        yield from (Padding(plain(f"{item.what}: {item.reason}."), (0, 0, 0, 2)) for item in items[:limit])
        yield from left_out(len(items) - len(items[:limit]), "items")


class DiffReport(Report[Diff]):
    """Shows where two traces first part, and the leaves, edges and gradients that differ."""

    limit: int | None = 15

    @property
    def exit_code(self) -> int:
        return int(self.answer.differs)

    def blocks(self) -> Iterator[RenderableType]:
        yield from self._differences()
        yield from not_compared_lines(self.answer.not_compared, self.limit)

    def _differences(self) -> Iterator[RenderableType]:
        answer = self.answer
        first = answer.first
        if first is None:
            compared = plural(answer.compared, "tensor")
            yield plain(f"No differences in the gradients of {compared}, within --rtol {answer.rtol:g}.", "bold green")
            return
        module = f"in {first.module}" if first.module and first.module != first.label else None
        where = ", ".join(str(part) for part in (first.op, module, first.location) if part)
        yield plain(f"In the backward pass, the runs first differ at {first.label} ({where}).", "bold")
        if answer.leaves:
            table = Table("leaf", "only in", "in the other run")
            for leaf in self.shown(answer.leaves):
                table.add_row(leaf.name, leaf.only_in.upper(), leaf.reason)
            yield from ("", *table.with_left_out(answer.leaves, "leaves"))
        if answer.edges:
            table = Table("edge", "only in", "where")
            for edge in self.shown(answer.edges):
                consumer = edge.consumer
                table.add_row(f"{edge.source} → {consumer.label}", edge.only_in.upper(), base.place(consumer.location))
            yield from ("", *table.with_left_out(answer.edges, "edges"))
        if answer.grads:
            yield from self._gradients()

    def _gradients(self) -> Iterator[RenderableType]:
        answer = self.answer
        rows = self.shown(
            [row for row in answer.grads if row.step.name or row is answer.grads[0] or self.limit is None]
        )
        table = Table("gradient, in backward order", ">A", ">B", ">change")
        for row in rows:
            table.add_row(row.step.label, base.grad_cell(row.a), base.grad_cell(row.b), _change_text(row))
        yield from ("", *table.with_left_out(answer.grads, "changed gradients"))
        text = f"{len(answer.grads):,} of {answer.compared:,} changed by more than --rtol {answer.rtol:g}."
        if any(row.method == "estimate" for row in rows):
            text += " A change marked ~ is estimated from random projections, to within about a third."
        yield plain(text, "dim")
