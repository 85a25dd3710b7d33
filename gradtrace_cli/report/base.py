"""What every result can do: print as a table, and give itself as JSON or CSV."""

from __future__ import annotations

import csv
import html
import io
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from gradtrace_cli.model.trace import Grad, Location
from gradtrace_cli.queries.common.describe import TensorInfo, describe_use, label_of
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report.text import grad_text, printable

SCHEMA = 1

Row = dict[str, Any]
T = TypeVar("T")
A = TypeVar("A", bound=Answer)


class Report(Generic[A]):
    """Shows an answer. By itself it lists the answer's `rows`, which are dataclasses of plain values."""

    limit: int | None = 30  # rows in the table; None shows all
    columns: Sequence[str] = ()  # of the CSV; by default, the keys of its first row

    def __init__(self, answer: A) -> None:
        self.answer = answer
        self.trace, self.remarks = answer.trace, answer.remarks

    def __getattr__(self, name: str) -> Any:
        """Users of the API read the answer's values from the report, as in `t.paths("x").rows`."""
        return getattr(self.__dict__.get("answer"), name)

    @property
    def exit_code(self) -> int:
        return 0

    def fields(self) -> Row:
        """The JSON keys of this result."""
        return {"rows": list(self.csv_rows())}

    def csv_rows(self) -> Iterator[Row]:
        return map(vars, self.rows)

    def blocks(self) -> Iterator[RenderableType]:
        rows = list(self.csv_rows())
        listing = table(*next(iter(rows), ()))
        for row in self.shown(rows):
            listing.add_row(*(plain(str(value)) for value in row.values()))
        yield listing
        yield from left_out(len(rows) - listing.row_count, "rows")

    def to_dict(self) -> Row:
        trace = self.trace
        edits = [
            {
                **info_json(describe_use(trace, edit.edge)),
                "edit": edit.edit,
                "tensor": label_of(trace, trace.edges[edit.edge].tensor),
                "before": grad_json(edit.before),
                "after": grad_json(edit.after),
            }
            for edit in trace.edits
        ]
        return {"schema": SCHEMA, **self.fields(), "edits": edits, "remarks": self.remarks}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False) + "\n"

    def to_csv(self) -> str:
        out = io.StringIO()
        columns = self.columns or list(next(self.csv_rows(), ()))
        writer = csv.DictWriter(out, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in self.csv_rows())
        return out.getvalue()

    def __rich_console__(self, console: Console, options: object) -> Iterator[RenderableType]:
        yield from self.blocks()
        if self.trace.edits:
            shown = self.shown(self.trace.edits)
            edits = table("edit", "at", ">before", ">after")
            for edit in shown:
                at = describe_use(self.trace, edit.edge).location
                edits.add_row(plain(edit.edit), place(at), grad_cell(edit.before), grad_cell(edit.after))
            yield from section(edits, len(self.trace.edits) - len(shown), "edited edges")

    def __str__(self) -> str:
        console = Console(file=io.StringIO(), width=80, color_system=None, force_jupyter=False)
        lines = ["".join(piece.text for piece in line).rstrip() for line in console.render_lines(self, pad=False)]
        return "\n".join([*lines, *(f"note: {printable(remark)}" for remark in self.remarks)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f'<pre style="line-height:1.25">{html.escape(str(self))}</pre>'

    def shown(self, rows: Sequence[T]) -> Sequence[T]:
        return rows if self.limit is None else rows[: self.limit]


def _csv_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip()[:1] in tuple("=+-@") else printable(value)


# JSON and CSV


def number_json(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else str(value)


def grad_json(grad: Grad | None) -> Row | None:
    if grad is None:
        return None
    found: Row = {"norm": number_json(grad.norm), "shape": list(grad.shape)}
    if (values := grad.values) is not None:
        found["values"] = values if grad.finite else list(map(number_json, values))
    return found if grad.finite else {**found, "nan_count": grad.nans, "inf_count": grad.infs}


def location_json(location: Location | None) -> Row:
    return {"file": location.file if location else None, "line": location.line if location else None}


def info_json(step: TensorInfo) -> Row:
    return {
        "op": step.op,
        "name": step.name,
        "module": step.module,
        **location_json(step.location),
        "id": step.id,
        "label": step.label,
        "shape": None if step.shape is None else list(step.shape),
        "library": step.library and location_json(step.library),
    }


def grad_csv(grad: Grad | None) -> Row:
    """The norm, and for a scalar also the value with its sign."""
    values = grad.values if grad else None
    return {"norm": grad.norm if grad else None, "value": values[0] if values and len(values) == 1 else None}


def info_csv(step: TensorInfo) -> Row:
    return {**info_json(step), "shape": None if step.shape is None else "x".join(map(str, step.shape))}


# Tables. Every cell is a Text, so that nothing of the user's is read as markup.


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(*headers: str) -> Table:
    """A header that starts with > is that of a column of numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        numeric = header.startswith(">")
        made.add_column(header.lstrip(">"), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    return made


def grad_cell(grad: Grad | None) -> Text:
    style = "yellow" if grad is None or grad.norm == 0 else "" if grad.finite else "bold red"
    return Text(grad_text(grad), style)


def place(location: Location | None) -> Text:
    return plain(str(location or ""), "dim")


def places(rows: Sequence[TensorInfo]) -> list[Text]:
    """The "where" column. If one line of the user's, such as `model(ids)`, is behind several rows, the library's
    line says more. torch's own line is left to the JSON: everyone knows where Linear multiplies."""
    rows_at = Counter(row.location for row in rows)

    def cell(row: TensorInfo) -> Text:
        if row.library is None or row.library.in_torch:
            return place(row.location)
        return place(row.library) if rows_at[row.location] > 1 else plain(f"{row.location} {row.library}", "dim")

    return [cell(row) for row in rows]


def left_out(count: int, what: str, how: str = "--all shows them") -> list[Text]:
    return [Text(f"{count:,} more {what} not shown; {how}.", "dim")] if count > 0 else []


def section(rows: Table, hidden: int, what: str) -> list[RenderableType]:
    """A table after a blank line, and what it leaves out."""
    return ["", rows, *left_out(hidden, what)]
