"""Shows a gradient's norm at each position of an axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.names.spelling import consecutive_runs
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.grads import Grads, NamedGrad
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Table, plain
from gradtrace_cli.report.sparklines import is_logarithmic, sparkline
from gradtrace_cli.report.text import number, plural, shape_text

_LINE_WIDTH = 32
_BAR_WIDTH = 24
_MOST_POSITIONS = 12
_MOST_RUNS = 6


def along_blocks(answer: Grads, limit: int | None) -> Iterator[RenderableType]:
    """A line for each tensor. A lone tensor also gets a row for each position, as does every tensor with no limit."""
    rows = [row for row in answer.tensors if row.along or answer.chosen]
    shown = rows[:limit]
    yield plain(f"The gradient of {names_of_roots(answer.trace)}, along axis {answer.axis}", "bold")
    yield from (
        "",
        *_overview(shown, answer.listing.with_stats).with_left_out(rows, "tensors", "use --all or --of NAME"),
    )
    if keys := list(_keys([row.along for row in shown if row.along])):
        yield plain(" ".join(keys), "dim")
    for row in shown if len(shown) == 1 or limit is None else ():
        if row.along and any(row.along):
            yield from ("", *_positions(row, limit and _MOST_POSITIONS))


def _overview(rows: Sequence[NamedGrad], with_stats: bool) -> Table:
    table = Table("tensor", "shape", ">gradient", *([">rms", ">ratio"] if with_stats else []), "by position", ">peak")
    for row in rows:
        stats = ["-" if value is None else number(value, 3) for value in (row.rms, row.ratio)] if with_stats else []
        table.add_row(row.name, shape_text(row.shape), base.grad_cell(row.grad), *stats, *_line_and_peak(row))
    return table


def _line_and_peak(row: NamedGrad) -> list[Text]:
    if not row.along:
        return [plain("no such axis" if row.grad else "", "dim")]
    peak = _largest_first(row.along)[0]
    return [
        Text(sparkline(row.along, _LINE_WIDTH), "cyan"),
        Text(f"at {row.positions[peak]}" if any(row.along) else ""),
    ]


def _keys(series: Sequence[Sequence[float]]) -> Iterator[str]:
    norms = [norm for along in series for norm in along]
    if 0 in norms:
        yield "_ is exactly zero."
    if not all(map(math.isfinite, norms)):
        yield "! is NaN or inf."
    if any(len(along) > _LINE_WIDTH for along in series):
        yield "A cell shows the largest of its positions."
    if any(is_logarithmic(list(filter(math.isfinite, along))) for along in series):
        yield "A range over 100× is drawn on a log scale."


def _positions(row: NamedGrad, most: int | None) -> Iterator[RenderableType]:
    norms = row.along or []
    nonzero = [at for at in _largest_first(norms) if norms[at] != 0]
    shown, bar = sorted(nonzero[:most]), bar_maker(norms, _BAR_WIDTH)
    table = Table(f">position in {row.name}", ">norm", "")
    for at in shown:
        table.add_row(str(row.positions[at]), number(norms[at]), bar(norms[at]))
    yield from table.with_left_out(nonzero, "smaller positions")
    zeros = [position for position, norm in zip(row.positions, norms, strict=True) if norm == 0]
    if zeros:
        yield plain(f"It is zero at {plural(len(zeros), 'position')} of {len(norms):,}: {spelled_runs(zeros)}.")


def spelled_runs(positions: Sequence[int]) -> str:
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in consecutive_runs(positions)]
    return ", ".join(runs) if len(runs) <= _MOST_RUNS else f"{', '.join(runs[:_MOST_RUNS])} and others"


def _largest_first(norms: Sequence[float]) -> list[int]:
    return sorted(range(len(norms)), key=lambda at: -math.inf if math.isnan(norms[at]) else -norms[at])
