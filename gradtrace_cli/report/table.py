"""A table that fits its width without cutting a word.

It gives up, in turn: the leading parts of module paths, a column that it can spare, columns of bars, more of each path,
half of each gap, and one line for each row. At last a long word runs over the columns to its right, and the rest of its
row goes below.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence, Sized

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from gradtrace_cli.report.bars import is_bar
from gradtrace_cli.report.text import printable
from gradtrace_cli.report.wrapping import as_they_are, longest_word, wrapped

Shortener = Callable[[Text], Text]
Columns = list[list[Text]]  # each starts with its header


def plain(text: str, style: str = "") -> Text:
    """rich reads markup in a str but not in a Text, so whatever the user wrote must pass through here."""
    return Text(printable(text), style)


def left_out(count: int, what: str, how: str = "--all shows them") -> list[Text]:
    return [Text(f"{count:,} more {what} not shown; {how}.", "dim")] if count > 0 else []


class Table:
    """Rows of text under headers, which are laid out to fit a given width."""

    gap = 2
    hang = 2  # or the rest of a wrapped cell would look like the next row

    def __init__(self, *headers: str, spare: str | None = None) -> None:
        """A header that starts with > is that of a column of numbers. `spare` is that of one that may be left out."""
        self._spare = headers.index(spare) if spare else None
        self._numeric = [header.startswith(">") for header in headers]
        self._headers = [plain(header.removeprefix(">"), "bold") for header in headers]
        self._rows: list[list[Text]] = []
        self._sections: set[int] = set()

    @property
    def row_count(self) -> int:
        return len(self._rows)

    def add_row(self, *cells: RenderableType | None) -> None:
        texts = [cell if isinstance(cell, Text) else plain(str(cell or "")) for cell in cells]
        self._rows.append(texts + [Text()] * (len(self._headers) - len(texts)))

    def add_section(self) -> None:
        self._sections.add(len(self._rows))

    def with_left_out(self, items: Sized, what: str, how: str = "--all shows them") -> list[RenderableType]:
        """The table, and a line that counts the items that have no row in it."""
        return [self, *left_out(len(items) - self.row_count, what, how)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        return as_they_are(self.lines(options.max_width), console)

    def lines(self, width: int, shorteners: Sequence[Shortener] = ()) -> Iterator[Text]:
        """Each of the `shorteners` goes further than the one before."""
        whole = [list(column) for column in zip(self._headers, *self._rows, strict=True)]
        for columns in self._ever_narrower(whole, shorteners):
            if self._span(_widest(columns)) <= width:
                return self._laid_out(columns, width)
        tight = copy.copy(self)
        tight.gap = 1
        least = self._narrowest(columns)
        return (tight if tight._span(least) <= width < self._span(least) else self)._laid_out(columns, width)

    def _ever_narrower(self, whole: Columns, shorteners: Sequence[Shortener]) -> Iterator[Columns]:
        """Only the first shortening leaves a name as easy to read, so the others come last."""
        yield whole
        versions = [whole, *([list(map(shorten, column)) for column in whole] for shorten in shorteners)]
        bars = [at for at, column in enumerate(whole) if all(map(is_bar, column[1:]))]
        spare = [] if self._spare is None else [self._spare]
        for dropped in ([], spare, bars, spare + bars):
            yield from (_without(version, dropped) for version in versions[:2])
        yield from (_without(version, spare + bars) for version in versions[2:])

    def _narrowest(self, columns: Columns) -> list[int]:
        """Text can be wrapped down to its longest word."""
        sizes = zip(columns, _widest(columns), self._numeric, strict=True)
        return [widest if numeric else max(map(longest_word, column)) for column, widest, numeric in sizes]

    def _laid_out(self, columns: Columns, width: int) -> Iterator[Text]:
        widths = self._fitted(columns, width)
        header, *rows = zip(*columns, strict=True)
        if any(header):
            yield from self._row_lines(header, widths, width)
            yield Text("─" * min(self._span(widths), width))
        for position, row in enumerate(rows):
            if position and position in self._sections:
                yield Text()
            yield from self._row_lines(row, widths, width)

    def _span(self, widths: Sequence[int]) -> int:
        return sum(width + self.gap for width in widths if width) - self.gap

    def _fitted(self, columns: Columns, width: int) -> list[int]:
        """The widest column of text gives way first: down to its longest word, and if need be, to its header."""
        widths = [min(widest, width) for widest in _widest(columns)]
        if self._span(widths) <= width:
            return widths
        headers = [max(column[0].cell_len, 1) for column in columns]
        for least in (self._narrowest(columns), headers):
            trial = widths.copy()
            while self._span(trial) > width:
                loose = [at for at, numeric in enumerate(self._numeric) if not numeric and trial[at] > least[at]]
                if not loose:
                    break
                trial[max(loose, key=trial.__getitem__)] -= 1
            if self._span(trial) <= width:
                break
        return trial

    def _row_lines(self, row: Sequence[Text], widths: Sequence[int], width: int) -> list[Text]:
        lines, top, start = [Text()], 0, 0
        for cell, room, numeric in zip(row, widths, self._numeric, strict=True):
            if cell:
                pieces = wrapped(cell, room, 0 if numeric else self.hang)
                needed = max(piece.cell_len for piece in pieces)
                left = max(0, min(start + (room - needed if numeric else 0), width - needed))
                if any(line and line.cell_len + self.gap > left for line in lines[top : top + len(pieces)]):
                    top = len(lines)
                lines += [Text() for _ in range(top + len(pieces) - len(lines))]
                for line, piece in zip(lines[top:], pieces, strict=False):
                    line.append(" " * (left - line.cell_len))
                    line.append(piece)
            start += room + self.gap if room else 0
        return lines


class Labelled(Table):
    """Lines of text, each with a label in the margin."""

    gap = 1
    hang = 0

    def __init__(self, margin: int) -> None:
        super().__init__(">", "")
        self._margin = margin

    def add(self, label: str, text: Text) -> None:
        self.add_row(Text(label.rjust(self._margin), "cyan"), text)

    def rewrite(self, change: Callable[[Text], Text]) -> None:
        self._rows = [[label, change(text)] for label, text in self._rows]

    def lines(self, width: int, shorteners: Sequence[Shortener] = ()) -> Iterator[Text]:
        return super().lines(width)  # source code is quoted as it is written


def _widest(columns: Columns) -> list[int]:
    return [max(cell.cell_len for cell in column) for column in columns]


def _without(columns: Columns, left_out: Sequence[int]) -> Columns:
    return [[Text()] * len(column) if at in left_out else column for at, column in enumerate(columns)]
