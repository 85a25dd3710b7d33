from __future__ import annotations

import math
from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.diff import Diff, GradChange
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Row, plain
from gradtrace_cli.report.text import percent, plural

_MARKS = {"exact": "", "estimate": "~", "norms": "≥"}


def _change_text(row: GradChange) -> str:
    if math.isinf(row.change):
        return "shape" if row.a and row.b and row.a.size != row.b.size else "-"
    return _MARKS[row.method] + percent(row.change)


class DiffReport(Diff, Report):
    columns = ("row", "name", "only_in", "consumer", "norm_a", "norm_b", "change", "method", "file", "line")
    limit: int | None = 15

    @property
    def exit_code(self) -> int:
        return int(self.differs)

    def fields(self) -> Row:
        return {
            "differs": self.differs,
            "rtol": self.rtol,
            "compared": self.compared,
            "first": self.first and base.info_json(self.first),
            "leaves": [vars(leaf) for leaf in self.leaves],
            "edges": [
                {"source": e.source, "consumer": base.info_json(e.consumer), "only_in": e.only_in} for e in self.edges
            ],
            "grads": [
                {
                    **base.info_json(row.step),
                    "a": base.grad_json(row.a),
                    "b": base.grad_json(row.b),
                    "change": base.number_json(row.change),
                    "method": row.method,
                }
                for row in self.grads
            ],
        }

    def csv_rows(self) -> Iterator[Row]:
        yield from ({"row": "leaf", **vars(leaf)} for leaf in self.leaves)
        for edge in self.edges:
            yield {
                **base.info_csv(edge.consumer),
                "row": "edge",
                "name": edge.source,
                "consumer": edge.consumer.label,
                "only_in": edge.only_in,
            }
        for row in self.grads:
            norms = {"norm_a": row.a and row.a.norm, "norm_b": row.b and row.b.norm}
            yield {
                **base.info_csv(row.step),
                **norms,
                "row": "grad",
                "name": row.step.label,
                "change": row.change,
                "method": row.method,
            }

    def blocks(self) -> Iterator[RenderableType]:
        if self.first is None:
            yield plain(
                f"No differences in {plural(self.compared, 'tensor')}, within --rtol {self.rtol:g}.", "bold green"
            )
            return
        where = ", ".join(
            str(part)
            for part in (self.first.op, self.first.module and f"in {self.first.module}", self.first.location)
            if part
        )
        yield plain(f"Going backward, the runs first part at {self.first.label} ({where}).", "bold")
        if self.leaves:
            table, leaves = base.table("leaf", "only in", "in the other run"), self.shown(self.leaves)
            for leaf in leaves:
                table.add_row(plain(leaf.name), leaf.only_in.upper(), plain(leaf.reason))
            yield from base.section(table, len(self.leaves) - len(leaves), "leaves")
        if self.edges:
            table, edges = base.table("edge", "only in", "where"), self.shown(self.edges)
            for edge in edges:
                table.add_row(
                    plain(f"{edge.source} → {edge.consumer.label}"),
                    edge.only_in.upper(),
                    base.place(edge.consumer.location),
                )
            yield from base.section(table, len(self.edges) - len(edges), "edges")
        if self.grads:
            yield from self._gradients()

    def _gradients(self) -> Iterator[RenderableType]:
        named = [row for row in self.grads if row.step.name or row is self.grads[0] or self.limit is None]
        table, rows = base.table("gradient, in backward order", ">A", ">B", ">change"), self.shown(named)
        for row in rows:
            table.add_row(plain(row.step.label), base.grad_cell(row.a), base.grad_cell(row.b), _change_text(row))
        yield from base.section(table, len(self.grads) - len(rows), "changed gradients")
        text = f"{len(self.grads):,} of {self.compared:,} changed by more than --rtol {self.rtol:g}."
        if any(row.method == "estimate" for row in rows):
            text += " A change marked ~ is estimated from random projections, to within about a third."
        yield plain(text, "dim")
