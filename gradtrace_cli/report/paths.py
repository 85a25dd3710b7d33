"""The table of `paths`."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.inquiry import Part
from gradtrace_cli.queries.paths import PathRow, Paths
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Report, Table, plain
from gradtrace_cli.report.endings import path_shorteners
from gradtrace_cli.report.routes import shared_and_own
from gradtrace_cli.report.text import percent, plural, short_count

_BAR_WIDTH = 28
_LONGEST_LABEL = 60  # that fits one line of 80 columns
_LONGEST_BESIDE_COUNTS = 48
_HEADERS = {"path": "path", "edge": "direct use", "length": "length"}


def _together(rows: list[PathRow]) -> list[RenderableType]:
    """Counts and shares add up. Norms do not, so that cell is empty."""
    lengths = " to ".join(dict.fromkeys(str(row.length) for row in (rows[0], rows[-1])))
    label = f"{len(rows):,} smaller" if rows[0].length is None else lengths
    shares = [row.share for row in rows if row.share is not None]
    count = short_count(sum(row.path_count for row in rows))
    return [plain(label, "italic"), count, "", percent(sum(shares) if shares else None)]


class PathsReport(Report[Paths]):
    """Shows the rows of a gradient that is split by path, and the sums below them."""

    limit: int | None = base.SCREEN

    @property
    def exit_code(self) -> int:
        return int(not self.answer.selected.path_count)

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        if not answer.path_count:
            yield plain(f"No path leads from {answer.source} to {answer.to}.", "bold yellow")
            yield plain(answer.why_not or "")
            return
        title = f"{plural(answer.path_count, 'path')} from {answer.source} to {answer.to}"
        if answer.filters:
            title += f"; {short_count(answer.selected.path_count, 18)} {' and '.join(answer.filters)}"
        yield from (plain(title, "bold"), "", *self._table())
        if advice := list(self._advice()):
            yield from ("", plain("\n".join(advice), "dim"))

    def _table(self) -> list[RenderableType]:
        answer = self.answer
        if answer.by == "path" and any(len(row.label) > _LONGEST_BESIDE_COUNTS for row in answer.rows):
            return self._long_paths()
        with_counts = answer.by != "path" or answer.remainder is not None or bool(answer.filters)
        count_header = [">paths"] if with_counts else []
        bar_header = [""] if answer.by == "length" else []
        table = Table(_HEADERS[answer.by], *count_header, ">gradient", ">share", *bar_header)
        before, rows, after = self._window()
        bar = bar_maker((row.share for row in rows), _BAR_WIDTH)

        def numbers(part: Part) -> list[RenderableType]:
            count = short_count(part.path_count) if part.path_count else ""
            cells: list[RenderableType] = [base.grad_cell(part.grad), percent(part.share)]
            return [count, *cells] if with_counts else cells

        if before:
            table.add_row(*_together(before))
        for row in rows:
            if answer.by == "length":
                table.add_row(str(row.length), *numbers(row), bar(row.share))
            else:
                table.add_row(row.label, *numbers(row))
        if after:
            table.add_row(*_together(after))
        table.add_section()
        for name, part in self.answer.sums():
            table.add_row(plain(name, "bold" if name == "total" else "italic"), *numbers(part))
        lumped = len(before) + len(after)
        return [table, *([plain(f"{lumped:,} rows are summed; --all lists each one.", "dim")] if lumped else [])]

    def _window(self) -> tuple[list[PathRow], list[PathRow], list[PathRow]]:
        """The rows that fit, and those before and after. Of lengths, they are the run with the most gradient."""
        rows, room = self.answer.rows, self.limit
        if room is None or self.answer.by == "path" or len(rows) <= room:
            return [], rows, []
        room, start = room - 2, 0
        if self.answer.by == "length":
            sums = [0.0, *itertools.accumulate(abs(row.share or 0.0) for row in rows)]
            start = max(range(len(rows) - room + 1), key=lambda at: sums[at + room] - sums[at])
        return rows[:start], rows[start : start + room], rows[start + room :]

    def _long_paths(self) -> list[RenderableType]:
        """Without the column of counts. If most rows would still take several lines, what they share is said once."""
        labels, shared = [row.label for row in self.answer.rows], ""
        shorten = path_shorteners(self.trace.names)[0]
        too_long = sum(shorten(plain(label)).cell_len > _LONGEST_LABEL for label in labels)
        if too_long > max(1, len(labels) // 2) and self.limit is not None:
            shared, labels = shared_and_own(labels)
        table = Table("its other steps" if shared else "path", ">gradient", ">share")
        for label, row in zip(labels, self.answer.rows, strict=True):
            table.add_row(label or plain("nothing else", "italic"), base.grad_cell(row.grad), percent(row.share))
        table.add_section()
        for name, part in self.answer.sums():
            label = f"{name}, {plural(part.path_count, 'path', 9)}" if part.path_count else name
            style = "bold" if name == "total" else "italic"
            table.add_row(plain(label, style), base.grad_cell(part.grad), percent(part.share))
        return [plain(f"Every row has the steps {shared}"), "", table] if shared else [table]

    def _advice(self) -> Iterator[str]:
        answer = self.answer
        if answer.adjustment is not None:
            yield (
                "The adjustment is a change made by a hook, an edit or a custom backward, "
                "which belongs to no single path."
            )
        if any(".{" in row.label or "#{" in row.label for row in answer.rows):
            yield "Rows name only the steps that tell the paths apart; {1-3} stands for each of 1 to 3."
        if not answer.exhaustive:
            yield "The numbers are exact. The ranking is a search, and may miss a larger path."
        if answer.remainder is None or not answer.rows:
            return
        rest, selected = answer.remainder.share, answer.selected.share
        if rest is not None and selected and rest / selected > 0.5:
            source = shlex.quote(answer.source)
            yield (
                f"Most of the gradient is in the remainder. These account for all of it:\n"
                f"  gradtrace paths --from {source} --by length\n  gradtrace flow --from {source}"
            )
        else:
            yield "--top N shows more of the remainder."
