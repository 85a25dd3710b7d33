"""What every result can do: print as a table, and give itself as JSON or CSV."""

from __future__ import annotations

import html
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.text import Text

from gradtrace_cli.model.collector import collector_paused
from gradtrace_cli.model.trace import Grad, Location, Trace
from gradtrace_cli.queries.common.describe import TensorInfo, describe_use, label_of
from gradtrace_cli.queries.printing import Flat
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report import serializer
from gradtrace_cli.report.endings import path_shorteners
from gradtrace_cli.report.table import Labelled, Shortener
from gradtrace_cli.report.table import Table as Table
from gradtrace_cli.report.table import left_out as left_out
from gradtrace_cli.report.table import plain as plain
from gradtrace_cli.report.text import grad_text, number, printable, trouble_of
from gradtrace_cli.report.wrapping import as_they_are, wrapped

SCHEMA = 1
SCREEN = 24  # rows; with its title and footnotes, an answer is then about 30 lines
_TROUBLE_STYLES = {None: "", "zero": "yellow", "nonfinite": "bold red"}

T = TypeVar("T")
A = TypeVar("A", bound=Answer)


class PrintedEdit(NamedTuple):
    """An edge that --edit changed, with its gradient before and after."""

    step: Flat[TensorInfo]
    edit: str
    tensor: str
    before: Grad | None
    after: Grad | None


class JsonDocument(NamedTuple):
    """All that --json prints: the answer's own keys, between those that every command has."""

    schema: int
    answer: Flat[Answer]
    edits: list[PrintedEdit]
    remarks: list[str]


def _edits(trace: Trace) -> Iterator[PrintedEdit]:
    for edit in trace.edits:
        tensor = label_of(trace, trace.edges[edit.edge].tensor)
        yield PrintedEdit(describe_use(trace, edit.edge), edit.edit, tensor, edit.before, edit.after)


class Report(Generic[A]):
    """An answer as users get it: a table, JSON or CSV.

    JSON and CSV come from the answer's type. The table has the CSV's cells, unless a subclass lays out `blocks` itself.
    """

    limit: int | None = 30  # rows in the table; None shows all

    def __init__(self, answer: A) -> None:
        self.answer = answer
        self.trace, self.remarks = answer.trace, answer.remarks

    def __getattr__(self, name: str) -> Any:
        """Users of the API read the answer's values from the report, as in `t.paths("x").rows`."""
        return getattr(self.__dict__.get("answer"), name)

    @property
    def exit_code(self) -> int:
        return 0

    def blocks(self) -> Iterator[RenderableType]:
        """The lines and tables that are shown, from top to bottom."""
        columns, rows = serializer.as_cells(self.answer)
        if not rows:
            yield "There is nothing to list."
            return
        numeric = {column for row in rows for column, cell in row.items() if type(cell) in (int, float)}
        table = Table(*(f">{column}" if column in numeric else column for column in columns))
        for row in self.shown(rows):
            table.add_row(*(_plain_cell(row.get(column)) for column in columns))
        yield from table.with_left_out(rows, "rows")

    def to_dict(self) -> dict[str, Any]:
        document = JsonDocument(SCHEMA, self.answer, list(_edits(self.trace)), self.remarks)
        with collector_paused():
            return dict(serializer.as_json(document))

    def to_json(self) -> str:
        with collector_paused():
            return json.dumps(self.to_dict(), allow_nan=False, check_circular=False) + "\n"

    def to_csv(self) -> str:
        with collector_paused():
            return serializer.as_csv(self.answer)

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
    has_command = "gradtrace " in text.plain or "gradtrace_cli " in text.plain  # it keeps the names that it was given
    if text.cell_len <= width or has_command:
        return wrapped(text, width)
    return min(wrapped(text, width), wrapped(shorteners[0](text), width), key=len)


def _plain_cell(value: object) -> str:
    if value is None:
        return "-"
    return number(value) if isinstance(value, float) else str(value)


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
