from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.paths import Part, Paths
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Report, Row, plain
from gradtrace_cli.report.text import exact_count, percent, plural, short_count

_BAR_WIDTH = 28


def _part_json(part: Part) -> Row:
    return {"path_count": exact_count(part.path_count), "grad": base.grad_json(part.grad), "share": part.share}


class PathsReport(Paths, Report):
    columns = ("row", "label", "length", "path_count", "norm", "value", "share")
    limit: int | None = 60

    @property
    def exit_code(self) -> int:
        return int(not self.selected.path_count)

    def fields(self) -> Row:
        return {
            "from": self.source,
            "to": names_of_roots(self.trace),
            "by": self.by,
            "path_count": exact_count(self.path_count),
            "total": base.grad_json(self.total),
            "selected": _part_json(self.selected),
            "rows": [
                {
                    "label": row.label,
                    "steps": list(map(base.info_json, row.steps)),
                    "length": row.length,
                    **_part_json(row),
                }
                for row in self.rows
            ],
            "remainder": self.remainder and _part_json(self.remainder),
            "adjustment": base.grad_json(self.adjustment),
            "exhaustive": self.exhaustive,
        }

    def csv_rows(self) -> Iterator[Row]:
        for row in self.rows:
            yield {
                "row": self.by,
                "label": row.label,
                "length": row.length,
                **_part_json(row),
                **base.grad_csv(row.grad),
            }
        yield from ({"row": name, **_part_json(part), **base.grad_csv(part.grad)} for name, part in self._sums())

    def _sums(self) -> Iterator[tuple[str, Part]]:
        if self.remainder is not None:
            yield "remainder", self.remainder
        if self.adjustment is not None:
            yield "adjustment", Part(0, self.adjustment, self.adjustment_share)
        if self.filters:
            yield "selected", self.selected
        whole = 1.0 if self.total and self.total.finite and self.total.norm else None
        yield "total", Part(self.path_count, self.total, whole)

    def blocks(self) -> Iterator[RenderableType]:
        roots = names_of_roots(self.trace)
        if not self.path_count:
            yield plain(f"No path leads from {self.source} to {roots}.", "bold yellow")
            yield plain(self.why_not or "")
            return
        chosen = f"; {short_count(self.selected.path_count, 18)} {' and '.join(self.filters)}" if self.filters else ""
        yield from (plain(f"{plural(self.path_count, 'path')} from {self.source} to {roots}{chosen}", "bold"), "")
        rows = self.rows if self.by == "path" else self.shown(self.rows)
        counts = self.by != "path" or self.remainder is not None or bool(self.filters)
        first = {"path": "path", "edge": "direct use", "length": "length"}[self.by]
        table = base.table(
            first, *([">paths"] if counts else []), ">gradient", ">share", *([""] if self.by == "length" else [])
        )
        bar = bar_maker((row.share for row in rows), _BAR_WIDTH)

        def add(label: Text, part: Part, *extra: Text, last: bool = False) -> None:
            count = [short_count(part.path_count) if part.path_count else ""] if counts else []
            table.add_row(label, *count, base.grad_cell(part.grad), percent(part.share), *extra, end_section=last)

        for row in rows:
            if self.by == "length":
                add(plain(str(row.length)), row, bar(row.share), last=row is rows[-1])
            else:
                add(plain(row.label), row, last=row is rows[-1])
        for name, part in self._sums():
            add(plain(name, "bold" if name == "total" else "italic"), part)
        yield table
        yield from base.left_out(len(self.rows) - len(rows), "rows")
        if advice := list(self._advice()):
            yield from ("", plain("\n".join(advice), "dim"))

    def _advice(self) -> Iterator[str]:
        if self.adjustment is not None:
            yield "The adjustment is what a hook, an edit or a custom backward changed, and no one path owns."
        if any(".{" in row.label or "#{" in row.label for row in self.rows):
            yield "Rows name only what other paths go around; {1-3} stands for each of 1 to 3."
        if not self.exhaustive:
            yield "The numbers are exact. The ranking is a search, and may miss a larger path."
        if self.remainder is None or not self.rows:
            return
        rest, selected = self.remainder.share, self.selected.share
        if rest is not None and selected and rest / selected > 0.5:
            source = shlex.quote(self.source)
            yield (
                f"Most of the gradient is in the remainder. These account for all of it:\n"
                f"  gradtrace paths --from {source} --by length\n  gradtrace flow --from {source}"
            )
        else:
            yield "--top N shows more of the remainder."
