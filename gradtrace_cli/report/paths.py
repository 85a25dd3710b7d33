from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.inquiry import Part
from gradtrace_cli.queries.paths import PathRow, Paths
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Report, Row, Table, plain
from gradtrace_cli.report.text import exact_count, percent, plural, short_count

_BAR_WIDTH = 28
_HEADERS = {"path": "path", "edge": "direct use", "length": "length"}


def _part_json(part: Part) -> Row:
    return {"path_count": exact_count(part.path_count), "grad": base.grad_json(part.grad), "share": part.share}


def _row_json(row: PathRow) -> Row:
    return {"label": row.label, "steps": list(map(base.info_json, row.steps)), "length": row.length, **_part_json(row)}


class PathsReport(Report[Paths]):
    columns = ("row", "label", "length", "path_count", "norm", "value", "share")
    limit: int | None = 60

    @property
    def exit_code(self) -> int:
        return int(not self.answer.selected.path_count)

    def fields(self) -> Row:
        answer = self.answer
        return {
            "from": answer.source,
            "to": names_of_roots(self.trace),
            "by": answer.by,
            "path_count": exact_count(answer.path_count),
            "total": base.grad_json(answer.total),
            "selected": _part_json(answer.selected),
            "rows": list(map(_row_json, answer.rows)),
            "remainder": _part_json(answer.remainder) if answer.remainder else None,
            "adjustment": base.grad_json(answer.adjustment),
            "exhaustive": answer.exhaustive,
        }

    def csv_rows(self) -> Iterator[Row]:
        for row in self.answer.rows:
            values = {"label": row.label, "length": row.length}
            yield {"row": self.answer.by, **values, **_part_json(row), **base.grad_csv(row.grad)}
        for name, part in self._sums():
            yield {"row": name, **_part_json(part), **base.grad_csv(part.grad)}

    def _sums(self) -> Iterator[tuple[str, Part]]:
        answer = self.answer
        if answer.remainder is not None:
            yield "remainder", answer.remainder
        if answer.adjustment is not None:
            yield "adjustment", Part(0, answer.adjustment, answer.adjustment_share)
        if answer.filters:
            yield "selected", answer.selected
        yield "total", Part.whole(answer.path_count, answer.total)

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        roots = names_of_roots(self.trace)
        if not answer.path_count:
            yield plain(f"No path leads from {answer.source} to {roots}.", "bold yellow")
            yield plain(answer.why_not or "")
            return
        title = f"{plural(answer.path_count, 'path')} from {answer.source} to {roots}"
        if answer.filters:
            title += f"; {short_count(answer.selected.path_count, 18)} {' and '.join(answer.filters)}"
        yield from (plain(title, "bold"), "", *self._table())
        if advice := list(self._advice()):
            yield from ("", plain("\n".join(advice), "dim"))

    def _table(self) -> list[RenderableType]:
        answer = self.answer
        rows = answer.rows if answer.by == "path" else self.shown(answer.rows)
        with_counts = answer.by != "path" or answer.remainder is not None or bool(answer.filters)
        count_header = [">paths"] if with_counts else []
        bar_header = [""] if answer.by == "length" else []
        table = Table(_HEADERS[answer.by], *count_header, ">gradient", ">share", *bar_header)
        bar = bar_maker((row.share for row in rows), _BAR_WIDTH)

        def numbers(part: Part) -> list[RenderableType]:
            count = short_count(part.path_count) if part.path_count else ""
            cells: list[RenderableType] = [base.grad_cell(part.grad), percent(part.share)]
            return [count, *cells] if with_counts else cells

        for row in rows:
            if answer.by == "length":
                table.add_row(str(row.length), *numbers(row), bar(row.share))
            else:
                table.add_row(row.label, *numbers(row))
        table.add_section()
        for name, part in self._sums():
            table.add_row(plain(name, "bold" if name == "total" else "italic"), *numbers(part))
        return [table, *base.left_out(len(answer.rows) - len(rows), "rows")]

    def _advice(self) -> Iterator[str]:
        answer = self.answer
        if answer.adjustment is not None:
            yield "The adjustment is what a hook, an edit or a custom backward changed, and no one path owns."
        if any(".{" in row.label or "#{" in row.label for row in answer.rows):
            yield "Rows name only what other paths go around; {1-3} stands for each of 1 to 3."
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
