"""Fits a list of tensors on one screen, as a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.names.rolling import families, name_of_family
from gradtrace_cli.queries.common.listing import E, Entry, Listing, ModuleGroup
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Table, plain
from gradtrace_cli.report.outliers import outliers
from gradtrace_cli.report.sparklines import sparkline
from gradtrace_cli.report.text import number, plural, shape_text, short_count, trouble_of

_TREND_WIDTH = 12
_NARROW_TREND_WIDTH = 8
_LONG_NAME = 40


@dataclass
class _Line(Generic[E]):
    """One row of the table."""

    members: list[E]
    factor: float | None = None  # of an outlier, over the median of its family

    @property
    def is_wrong(self) -> bool:
        return trouble_of(self.members[0].grad) is not None


# The cells of a further column, given the entries of each row.
Column = Callable[[Sequence[Sequence[E]]], Sequence[Text | str]]
_ByHeader = dict[str, Sequence[Text | str]]


def listing_blocks(
    listing: Listing[E], room: int | None, noun: str, more: Mapping[str, Column[E]] | None = None
) -> list[RenderableType]:
    """A table of at most `room` rows, with what it leaves out. `noun` heads it, and `more` adds columns by header."""
    if listing.groups is not None:
        grouped = Listing(listing.groups, None, listing.is_sorted, listing.with_stats)
        return _blocks(grouped, room, "module", {">tensors": _member_counts, ">elements": _elements}, {})
    # RMS allows for size, and with it there is no room for a shape.
    return _blocks(listing, room, noun, {} if listing.with_stats else {"shape": _shapes}, more or {})


def _blocks(
    listing: Listing[E], room: int | None, noun: str, before: Mapping[str, Column[E]], after: Mapping[str, Column[E]]
) -> list[RenderableType]:
    """`before` and `after` are the columns on either side of the gradients."""
    lines = _lines(listing, room)
    rows = [line.members for line in lines]
    names, is_rolled = list(map(_name, rows)), any(len(row) > 1 for row in rows)
    columns = {
        **_name_columns(noun, names, rows, is_rolled),
        **{header: column(rows) for header, column in before.items()},
        **(
            _rolled_columns(lines, names, listing.with_stats)
            if is_rolled
            else _single_columns(lines, listing.with_stats)
        ),
        **{header: column(rows) for header, column in after.items()},
    }
    spare = next((header for header in ("shape", ">elements", ">count") if header in columns), None)
    table = Table(*columns, spare=spare if is_rolled else None)
    for cells in zip(*columns.values(), strict=True):
        table.add_row(*cells)
    return [table, *(plain(text, "dim") for text in _footnotes(listing, lines, noun, is_rolled))]


def _name_columns(noun: str, names: list[str], rows: Sequence[Sequence[Entry]], is_rolled: bool) -> _ByHeader:
    columns: _ByHeader = {noun: names}
    if is_rolled and any("*" in name for name in names):  # a range shows its own count
        columns[">count"] = [f"{len(row):,}" for row in rows]
    return columns


def _single_columns(lines: Sequence[_Line[E]], with_stats: bool) -> _ByHeader:
    """The numbers of a table in which each row is one tensor."""
    columns: _ByHeader = {">gradient": [_marked(line.factor) + _gradients(line.members) for line in lines]}
    if with_stats:
        columns[">rms"] = [_span([entry.rms for entry in line.members]) for line in lines]
        columns[">ratio"] = _ratios(lines)
    return columns


def _rolled_columns(lines: Sequence[_Line[E]], names: list[str], with_stats: bool) -> _ByHeader:
    """The numbers of a table in which a row may stand for several tensors, and so shows ranges and a trend."""
    # Three ranges do not fit a row, and the RMS says what the norm would.
    header, sizes = (">rms", _rms) if with_stats else (">gradient", _gradients)
    width = _NARROW_TREND_WIDTH if max(map(len, names)) > _LONG_NAME else _TREND_WIDTH
    columns: _ByHeader = {
        header: [_marked(line.factor) + sizes(line.members) for line in lines],
        "": [_trend(line.members, with_stats, width) for line in lines],
    }
    if with_stats:
        columns[">ratio"] = _ratios(lines)
    return columns


def _ratios(lines: Sequence[_Line[E]]) -> list[str]:
    return [_span([entry.ratio for entry in line.members]) for line in lines]


def _lines(listing: Listing[E], room: int | None) -> list[_Line[E]]:
    """A long list is rolled, with what is wrong first. If it is still too long, it drops healthy rows."""
    entries = listing.entries
    if room is None or len(entries) <= room or listing.is_sorted:
        return [_Line([entry]) for entry in entries[:room]]
    rolled = families(entries, lambda entry: entry.name, room, _kind)
    lines = sorted(map(_Line, rolled), key=lambda line: _urgency(line.members[0]))
    lines = _with_outliers_apart(lines, listing.with_stats, most=max(room - len(lines), room // 4))
    by_worth = sorted(lines, key=lambda line: (_urgency(line.members[0]), line.factor is None))
    kept = set(map(id, by_worth[:room]))
    return [line for line in lines if id(line) in kept]


def _with_outliers_apart(lines: list[_Line[E]], by_rms: bool, most: int) -> list[_Line[E]]:
    """Gives the furthest outliers of the healthy rows a row of their own, below that of their family."""
    found = [
        (line.members[at], factor)
        for line in lines
        if not line.is_wrong
        for at, factor in outliers(_sizes(line.members, by_rms)).items()
    ]
    found.sort(key=lambda outlier: -abs(math.log(outlier[1])))
    factors = {id(entry): factor for entry, factor in found[:most]}
    apart = []
    for line in lines:
        apart.append(_Line([entry for entry in line.members if id(entry) not in factors]))
        apart += [_Line([entry], factors[id(entry)]) for entry in line.members if id(entry) in factors]
    return apart


def _kind(entry: Entry) -> object:
    """A gradient that is zero, missing or not finite must not hide in the range of a healthy row."""
    return trouble_of(entry.grad), entry.grad is None, entry.is_leaf


def _urgency(entry: Entry) -> int:
    if entry.grad is None and not entry.is_leaf:  # such as a metric, which the loss was never meant to depend on
        return 3
    return {"nonfinite": 0, "zero": 1, None: 2}[trouble_of(entry.grad)]


def _sizes(row: Sequence[Entry], by_rms: bool) -> list[float]:
    """Of healthy gradients, by the measure that the row shows."""
    return [entry.rms if by_rms and entry.rms else entry.grad.norm for entry in row if entry.grad]


def _footnotes(listing: Listing[E], lines: Sequence[_Line[E]], noun: str, is_rolled: bool) -> Iterator[str]:
    shown = {id(entry) for line in lines for entry in line.members}
    dropped = [entry for entry in listing.entries if id(entry) not in shown]
    if dropped:
        wrong = sum(trouble_of(entry.grad) is not None for entry in dropped)
        state = f"{wrong:,} with a gradient that is missing, zero or not finite" if wrong else "all finite and not zero"
        count, word = plural(len(dropped), noun).split()
        yield f"{count} more {word} not shown, {state}; --all shows them."
    elif is_rolled:
        yield "Repeated layers share a row; --all lists each one."
    if any(line.factor for line in lines):
        yield "An outlier has its own row, with its ratio to the median of similar layers."
    if listing.with_stats and any(entry.weight_norm == 0 for line in lines for entry in line.members):
        yield "The ratio is ‖gradient‖ / ‖weight‖. A weight that is all zero has none."


def _name(row: Sequence[Entry]) -> str:
    name = name_of_family([entry.name for entry in row])
    is_inside = isinstance(row[0], ModuleGroup) and row[0].module and not row[0].is_leaf
    return f"{name} (intermediates)" if is_inside else name


def _shapes(rows: Sequence[Sequence[Entry]]) -> list[str]:
    return [shape_text(row[0].shape) if len({entry.shape for entry in row}) == 1 else "various" for row in rows]


def _elements(rows: Sequence[Sequence[ModuleGroup]]) -> list[str]:
    return ["?" if any(g.size is None for g in row) else short_count(sum(g.size or 0 for g in row)) for row in rows]


def _member_counts(rows: Sequence[Sequence[ModuleGroup]]) -> list[Text]:
    """A module's sum would hide a member that gets nothing."""

    def cell(row: Sequence[ModuleGroup]) -> Text:
        members = [member for group in row for member in group.members]
        zero = sum(trouble_of(member.grad) == "zero" for member in members)
        return Text.assemble(f"{len(members):,}", (f" ({zero:,} zero)" if zero else "", "yellow"))

    return [cell(row) for row in rows]


def _gradients(row: Sequence[Entry]) -> Text:
    first = row[0].grad
    if len(row) == 1 or first is None or first.norm == 0:
        return base.grad_cell(first)
    if not first.finite:
        kinds = {"nan" if entry.grad and entry.grad.nans else "inf" for entry in row}
        return Text(" or ".join(sorted(kinds, reverse=True)), base.grad_cell(first).style)
    return Text(_span([entry.grad.norm for entry in row if entry.grad], "‖"))


def _rms(row: Sequence[Entry]) -> Text:
    return _gradients(row) if trouble_of(row[0].grad) else Text(_span([entry.rms for entry in row]))


def _span(values: Sequence[float | None], bars: str = "") -> str:
    known = sorted(value for value in values if value is not None)
    if len(known) < 2:
        return f"{bars}{number(known[0], 3)}{bars}" if known else "-"
    return " to ".join(dict.fromkeys(f"{bars}{number(end, 2)}{bars}" for end in (known[0], known[-1])))


def _trend(row: Sequence[Entry], by_rms: bool, width: int) -> Text:
    """A range does not say which end of the model has the small gradients."""
    if len(row) == 1 or trouble_of(row[0].grad):
        return Text()
    return Text(sparkline(_sizes(row, by_rms), width), "cyan")


def _marked(factor: float | None) -> Text:
    return Text() if factor is None else Text.assemble((f"({number(factor, 2)}×) ", "yellow"))
