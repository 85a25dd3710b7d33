from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.leaves import Leaf, Leaves, Unreached
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Row, Table, plain
from gradtrace_cli.report.text import plural, shape_text, trouble_of


def _leaf_values(leaf: Leaf) -> Row:
    return {"name": leaf.name, "dtype": leaf.dtype, "device": leaf.device}


def _unreached_json(missed: Unreached) -> Row:
    why = missed.absence
    return {"name": missed.name, "reason": why.reason, "kind": why.kind, **base.location_json(why.location)}


class LeavesReport(Report[Leaves]):
    columns = ("name", "reached", "shape", "dtype", "device", "norm", "value", "reason", "file", "line")

    def fields(self) -> Row:
        leaves = [
            {**base.info_json(leaf.step), **_leaf_values(leaf), "grad": base.grad_json(leaf.grad)}
            for leaf in self.answer.leaves
        ]
        return {"leaves": leaves, "unreached": list(map(_unreached_json, self.answer.unreached))}

    def csv_rows(self) -> Iterator[Row]:
        for leaf in self.answer.leaves:
            yield {**base.info_csv(leaf.step), **_leaf_values(leaf), "reached": True, **base.grad_csv(leaf.grad)}
        for missed in self.answer.unreached:
            yield {**_unreached_json(missed), "reached": False}

    def blocks(self) -> Iterator[RenderableType]:
        leaves, unreached = self.answer.leaves, self.answer.unreached
        types = {f"{leaf.dtype} on {leaf.device}" for leaf in leaves}
        common_type = f" ({min(types)})" if len(types) == 1 else ""
        yield plain(f"{names_of_roots(self.trace)} depends on {plural(len(leaves), 'leaf')}{common_type}", "bold")
        if leaves:
            yield from ("", *self._reached(mixed_types=len(types) > 1))
        if unreached:
            table = Table("not reached", "why", "where")
            for missed in self.shown(sorted(unreached, key=lambda missed: missed.absence.kind == "frozen")):
                table.add_row(plain(missed.name, "yellow"), missed.absence.reason, base.place(missed.absence.location))
            yield from ("", *table.with_left_out(unreached, "unreached parameters"))

    def _reached(self, mixed_types: bool) -> list[RenderableType]:
        """A long list keeps its order, and drops its healthy rows first."""
        leaves = self.answer.leaves
        kept = set(map(id, self.shown(sorted(leaves, key=lambda leaf: not trouble_of(leaf.grad)))))
        type_header = ["type"] if mixed_types else []
        table = Table("leaf", "shape", *type_header, ">gradient")
        dropped = "leaves, each with a finite gradient that is not zero, are"
        for leaf in leaves:
            if id(leaf) in kept:
                type_cell = [f"{leaf.dtype} {leaf.device}"] if mixed_types else []
                table.add_row(leaf.name, shape_text(leaf.step.shape), *type_cell, base.grad_cell(leaf.grad))
            elif trouble_of(leaf.grad):
                dropped = "leaves"
        return table.with_left_out(leaves, dropped)
