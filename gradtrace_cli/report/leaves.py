from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.leaves import Leaf, Leaves
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Row, plain
from gradtrace_cli.report.text import shape_text


def _is_suspect(leaf: Leaf) -> bool:
    return leaf.grad is None or leaf.grad.norm == 0 or not leaf.grad.finite


class LeavesReport(Report[Leaves]):
    columns = ("name", "reached", "shape", "dtype", "device", "norm", "value", "reason", "file", "line")

    def fields(self) -> Row:
        leaves = [
            {
                **base.info_json(leaf.step),
                "name": leaf.name,
                "dtype": leaf.dtype,
                "device": leaf.device,
                "grad": base.grad_json(leaf.grad),
            }
            for leaf in self.answer.leaves
        ]
        return {"leaves": leaves, "unreached": list(self._unreached_rows())}

    def _unreached_rows(self) -> Iterator[Row]:
        for missed in self.answer.unreached:
            absence = missed.absence
            yield {
                "name": missed.name,
                "reason": absence.reason,
                "kind": absence.kind,
                **base.location_json(absence.location),
            }

    def csv_rows(self) -> Iterator[Row]:
        for leaf in self.answer.leaves:
            kind = {"name": leaf.name, "reached": True, "dtype": leaf.dtype, "device": leaf.device}
            yield {**base.info_csv(leaf.step), **kind, **base.grad_csv(leaf.grad)}
        yield from ({**row, "reached": False} for row in self._unreached_rows())

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        kinds = {f"{leaf.dtype} on {leaf.device}" for leaf in answer.leaves}
        count = f"{len(answer.leaves):,} {'leaf' if len(answer.leaves) == 1 else 'leaves'}"
        yield plain(
            f"{names_of_roots(self.trace)} depends on {count}" + (f" ({min(kinds)})" if len(kinds) == 1 else ""), "bold"
        )
        # A long list keeps its order, and loses only healthy rows while there are any.
        kept = set(map(id, self.shown(sorted(answer.leaves, key=lambda leaf: not _is_suspect(leaf)))))
        table = base.table("leaf", "shape", *(["type"] if len(kinds) > 1 else []), ">gradient")
        for leaf in answer.leaves:
            if id(leaf) in kept:
                kind = [plain(f"{leaf.dtype} {leaf.device}")] if len(kinds) > 1 else []
                table.add_row(plain(leaf.name), plain(shape_text(leaf.step.shape)), *kind, base.grad_cell(leaf.grad))
        if answer.leaves:
            yield from ("", table)
        healthy = not any(_is_suspect(leaf) for leaf in answer.leaves if id(leaf) not in kept)
        yield from base.left_out(
            len(answer.leaves) - len(kept),
            "leaves, each with a finite gradient that is not zero, are" if healthy else "leaves",
        )
        if answer.unreached:
            shown = self.shown(sorted(answer.unreached, key=lambda missed: missed.absence.kind == "frozen"))
            table = base.table("not reached", "why", "where")
            for missed in shown:
                table.add_row(
                    plain(missed.name, "yellow"), plain(missed.absence.reason), base.place(missed.absence.location)
                )
            yield from ("", table)
            yield from base.left_out(len(answer.unreached) - len(shown), "unreached parameters")
