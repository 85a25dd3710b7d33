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


class DiffReport(Report[Diff]):
    columns = ("row", "name", "only_in", "consumer", "norm_a", "norm_b", "change", "method", "file", "line")
    limit: int | None = 15

    @property
    def exit_code(self) -> int:
        return int(self.answer.differs)

    def fields(self) -> Row:
        answer = self.answer
        return {
            "differs": answer.differs,
            "rtol": answer.rtol,
            "compared": answer.compared,
            "first": answer.first and base.info_json(answer.first),
            "leaves": [vars(leaf) for leaf in answer.leaves],
            "edges": [
                {"source": e.source, "consumer": base.info_json(e.consumer), "only_in": e.only_in} for e in answer.edges
            ],
            "grads": [
                {
                    **base.info_json(row.step),
                    "a": base.grad_json(row.a),
                    "b": base.grad_json(row.b),
                    "change": base.number_json(row.change),
                    "method": row.method,
                }
                for row in answer.grads
            ],
        }

    def csv_rows(self) -> Iterator[Row]:
        answer = self.answer
        yield from ({"row": "leaf", **vars(leaf)} for leaf in answer.leaves)
        for edge in answer.edges:
            yield {
                **base.info_csv(edge.consumer),
                "row": "edge",
                "name": edge.source,
                "consumer": edge.consumer.label,
                "only_in": edge.only_in,
            }
        for row in answer.grads:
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
        answer = self.answer
        if answer.first is None:
            yield plain(
                f"No differences in {plural(answer.compared, 'tensor')}, within --rtol {answer.rtol:g}.", "bold green"
            )
            return
        where = ", ".join(
            str(part)
            for part in (answer.first.op, answer.first.module and f"in {answer.first.module}", answer.first.location)
            if part
        )
        yield plain(f"Going backward, the runs first part at {answer.first.label} ({where}).", "bold")
        if answer.leaves:
            table, leaves = base.table("leaf", "only in", "in the other run"), self.shown(answer.leaves)
            for leaf in leaves:
                table.add_row(plain(leaf.name), leaf.only_in.upper(), plain(leaf.reason))
            yield from base.section(table, len(answer.leaves) - len(leaves), "leaves")
        if answer.edges:
            table, edges = base.table("edge", "only in", "where"), self.shown(answer.edges)
            for edge in edges:
                table.add_row(
                    plain(f"{edge.source} → {edge.consumer.label}"),
                    edge.only_in.upper(),
                    base.place(edge.consumer.location),
                )
            yield from base.section(table, len(answer.edges) - len(edges), "edges")
        if answer.grads:
            yield from self._gradients()

    def _gradients(self) -> Iterator[RenderableType]:
        answer = self.answer
        named = [row for row in answer.grads if row.step.name or row is answer.grads[0] or self.limit is None]
        table, rows = base.table("gradient, in backward order", ">A", ">B", ">change"), self.shown(named)
        for row in rows:
            table.add_row(plain(row.step.label), base.grad_cell(row.a), base.grad_cell(row.b), _change_text(row))
        yield from base.section(table, len(answer.grads) - len(rows), "changed gradients")
        text = f"{len(answer.grads):,} of {answer.compared:,} changed by more than --rtol {answer.rtol:g}."
        if any(row.method == "estimate" for row in rows):
            text += " A change marked ~ is estimated from random projections, to within about a third."
        yield plain(text, "dim")
