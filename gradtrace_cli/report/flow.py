"""The tables of `flow`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.flow import Flow
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Report, Table, places, plain
from gradtrace_cli.report.module_tree import fitting, tree_rows
from gradtrace_cli.report.sparklines import sparkline
from gradtrace_cli.report.text import number, percent

_BAR_WIDTH = 20
_ROLLED_BAR_WIDTH = 12  # a range of shares takes room


class FlowReport(Report[Flow]):
    """Shows the modules as a tree with each one's share of the gradient, and on request the edges."""

    limit: int | None = base.SCREEN

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        way = f"from {names_of_roots(self.trace)} to {answer.source or 'all leaves together'}"
        yield plain(f"Where the gradient passes on its way {way} (‖{number(answer.norm)}‖)", "bold")
        with_edges = answer.list_edges or not answer.modules
        room = self.limit and (self.limit // 2 if with_edges and answer.modules else self.limit)
        if answer.modules:
            yield from ("", *self._tree(room))
        if with_edges:
            yield from ("", *self._edges(room))

    def _tree(self, room: int | None) -> Iterator[RenderableType]:
        modules, depth = self.answer.modules, self.answer.depth
        rows = (
            fitting(modules, room) if room and depth is None else tree_rows(self.answer.modules_in_depth, rolled=False)
        )
        shown = [member for row in rows for member in row.members]
        is_rolled = len(shown) > len(rows)
        width = _ROLLED_BAR_WIDTH if is_rolled else _BAR_WIDTH
        bar = bar_maker((member.share for member in shown), width)
        table = Table("module", "class", ">share", "", spare="class" if is_rolled else None)
        for row in rows:
            shares = [member.share for member in row.members]
            varies = len(set(map(percent, shares))) > 1
            picture = Text(sparkline(shares, width), "magenta") if varies else bar(shares[0])
            table.add_row("  " * row.level + row.name, plain(row.members[0].kind, "dim"), _span(shares), picture)
        yield table
        deeper = f"--depth {max((row.module.count('.') for row in shown), default=0) + 2} goes deeper"
        yield from base.left_out(len(modules) - len(shown), "modules", deeper if depth else "--all shows them")
        if is_rolled:
            yield plain("Repeats share a row, which plots them in turn; --depth N lists each one.", "dim")
        yield plain("A path crosses many modules, so their shares do not add up to 100%.", "dim")

    def _edges(self, room: int | None) -> Iterator[RenderableType]:
        answer = self.answer
        largest = sorted(answer.edges, key=lambda edge: -abs(edge.share or 0.0))[:room]
        bar = bar_maker((edge.share for edge in largest), _BAR_WIDTH // 2)
        table = Table("tensor", "used by", "where", ">share", "")
        rows = [(*answer.describe(edge), edge.share) for edge in sorted(largest, key=lambda edge: edge.edge)]
        for (tensor, use, share), place in zip(rows, places([use for _, use, _ in rows]), strict=True):
            table.add_row(tensor, use.description, place, percent(share), bar(share))
        yield from table.with_left_out(answer.edges, "edges with smaller shares")


def _span(shares: Sequence[float | None]) -> str:
    known = sorted(share for share in shares if share is not None and math.isfinite(share))
    return " to ".join(dict.fromkeys(map(percent, known[:1] + known[-1:]))) or "-"
