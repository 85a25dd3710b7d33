"""What every result can do: print as a table, and give itself as JSON or CSV."""

from __future__ import annotations

import csv
import html
import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.text import Text

from gradtrace_cli.model.trace import Grad, Location
from gradtrace_cli.queries.common.describe import TensorInfo, describe_use, label_of
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report.endings import path_shorteners
from gradtrace_cli.report.table import Labelled, Shortener
from gradtrace_cli.report.table import Table as Table
from gradtrace_cli.report.table import left_out as left_out
from gradtrace_cli.report.table import plain as plain
from gradtrace_cli.report.text import grad_text, printable, trouble_of
from gradtrace_cli.report.wrapping import as_they_are, wrapped

SCHEMA = 1
SCREEN = 24  # rows; with its title and footnotes, an answer is then about 30 lines
_TROUBLE_STYLES = {None: "", "zero": "yellow", "nonfinite": "bold red"}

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
        table = Table(*next(iter(rows), ()))
        for row in self.shown(rows):
            table.add_row(*map(str, row.values()))
        yield from table.with_left_out(rows, "rows")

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

    def lines(self, width: int, completed: Callable[[Text], Text] = lambda text: text) -> Iterator[Text]:
        """`completed` fills in the commands that the report suggests."""
        shorteners = path_shorteners(self.trace.names)
        for block in [*self.blocks(), *self._edit_blocks()]:
            if isinstance(block, Labelled):
                block.rewrite(completed)
            yield from _lines_of(completed(block) if isinstance(block, Text) else block, width, shorteners)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        return as_they_are(self.lines(options.max_width), console)

    def _edit_blocks(self) -> Iterator[RenderableType]:
        if self.trace.edits:
            table = Table("edit", "at", ">before", ">after")
            edits = self.shown(self.trace.edits)
            for edit, at in zip(edits, places([describe_use(self.trace, edit.edge) for edit in edits]), strict=True):
                table.add_row(edit.edit, at, grad_cell(edit.before), grad_cell(edit.after))
            yield from ("", *table.with_left_out(self.trace.edits, "edited edges"))

    def __str__(self) -> str:
        lines = [line.plain.rstrip() for line in self.lines(80)]
        return "\n".join([*lines, *(f"note: {printable(remark)}" for remark in self.remarks)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f'<pre style="line-height:1.25">{html.escape(str(self))}</pre>'

    def shown(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[: self.limit]


def _lines_of(block: RenderableType, width: int, shorteners: Sequence[Shortener]) -> Iterable[Text]:
    if isinstance(block, Padding):
        return [Text(" " * block.left) + line for line in _lines_of(block.renderable, width - block.left, shorteners)]
    if isinstance(block, Table):
        return block.lines(width, shorteners)
    text = block if isinstance(block, Text) else plain(str(block))
    if text.cell_len <= width or "gradtrace " in text.plain:  # a command keeps the names that it was given
        return wrapped(text, width)
    return min(wrapped(text, width), wrapped(shorteners[0](text), width), key=len)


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


def info_json(info: TensorInfo) -> Row:
    return {
        "op": info.op,
        "name": info.name,
        "module": info.module,
        **location_json(info.location),
        "id": info.id,
        "label": info.label,
        "shape": None if info.shape is None else list(info.shape),
        "library": location_json(info.library) if info.library else None,
    }


def grad_csv(grad: Grad | None) -> Row:
    """The norm, and for a scalar also the value with its sign."""
    values = grad.values if grad else None
    return {"norm": grad.norm if grad else None, "value": values[0] if values and len(values) == 1 else None}


def info_csv(info: TensorInfo) -> Row:
    return {**info_json(info), "shape": None if info.shape is None else "x".join(map(str, info.shape))}


# Tables


def grad_cell(grad: Grad | None) -> Text:
    return Text(grad_text(grad), _TROUBLE_STYLES[trouble_of(grad)])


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
