from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.grads import Grads
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Row, Table, places, plain
from gradtrace_cli.report.text import number, shape_text

_MOST_TENSORS_IN_FULL = 4


class GradsReport(Report[Grads]):
    columns = ("name", "op", "module", "shape", "norm", "value", "file", "line")
    limit: int | None = 60

    def fields(self) -> Row:
        rows = [
            {**base.info_json(row.step), "grad": base.grad_json(row.grad), "aliases": row.aliases}
            for row in self.answer.tensors
        ]
        return {"tensors": rows}

    def csv_rows(self) -> Iterator[Row]:
        return ({**base.info_csv(row.step), **base.grad_csv(row.grad)} for row in self.answer.tensors)

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        shown = self.shown(answer.tensors)
        table = Table("tensor", "shape", ">gradient", "made at")
        for row, where in zip(shown, places([row.step for row in shown]), strict=True):
            table.add_row(row.step.label, shape_text(row.step.shape), base.grad_cell(row.grad), where)
        yield from table.with_left_out(answer.tensors, "tensors", "use --all or --of NAME")
        if not answer.chosen and any(row.grad is None for row in shown):
            yield plain("For a gradient of none, --of NAME finds it or says why there is none.", "dim")
        in_full = answer.chosen and len(shown) <= _MOST_TENSORS_IN_FULL
        for row in shown:
            values = row.grad.values if row.grad else None
            if in_full and values and len(values) > 1:
                yield from ("", plain(f"{row.step.label}: {'  '.join(map(number, values))}"))
            if row.why_not:
                yield from ("", plain(row.why_not, "yellow"))
