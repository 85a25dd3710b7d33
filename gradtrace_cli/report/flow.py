from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.flow import Flow, ModuleShare
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Report, Row, plain
from gradtrace_cli.report.places import places
from gradtrace_cli.report.text import number, percent

_BAR_WIDTH = 20
_MOST_MODULES = 70


class FlowReport(Flow, Report):
    columns = ("row", "module", "source", "consumer", "share")
    depth: int | None = None  # of module paths; None picks the deepest that fits
    list_edges = False

    def _within(self, depth: int | None) -> list[ModuleShare]:
        return [row for row in self.modules if depth is None or row.module.count(".") < depth]

    def fields(self) -> Row:
        return {
            "from": self.source,
            "norm": base.number_json(self.norm),
            "modules": [
                {"module": m.module, "share": base.number_json(m.share), "class": m.kind}
                for m in self._within(self.depth)
            ],
            "edges": [
                {"source": e.source, "consumer": e.consumer, "share": base.number_json(e.share)} for e in self.edges
            ],
        }

    def csv_rows(self) -> Iterator[Row]:
        yield from ({"row": "module", "module": m.module, "share": m.share} for m in self._within(self.depth))
        yield from ({"row": "edge", "source": e.source, "consumer": e.consumer, "share": e.share} for e in self.edges)

    def blocks(self) -> Iterator[RenderableType]:
        way = f"from {names_of_roots(self.trace)} to {self.source or 'all leaves together'}"
        yield plain(f"Where the gradient passes on its way {way} (‖{number(self.norm)}‖)", "bold")
        if self.modules:
            yield from ("", *self._tree())
        if self.list_edges or not self.modules:
            yield from ("", *self._edges())

    def _tree(self) -> Iterator[RenderableType]:
        depth = self.depth
        if depth is None and self.limit is not None:
            depth = max((d for d in range(1, 12) if len(self._within(d)) <= _MOST_MODULES), default=1)
        rows = self._within(depth)
        listed = {row.module for row in rows}
        bar = bar_maker((row.share for row in rows), _BAR_WIDTH)
        table = base.table("module", "class", ">share", "")
        for row in rows:
            parents = [path for path in path_prefixes(row.module)[:-1] if path in listed]
            name = row.module.removeprefix(parents[-1]) if parents else row.module
            table.add_row(plain("  " * len(parents) + name), plain(row.kind, "dim"), percent(row.share), bar(row.share))
        yield table
        yield from base.left_out(len(self.modules) - len(rows), "modules", f"--depth {(depth or 0) + 1} goes deeper")
        yield plain("A path crosses many modules, so their shares do not add up to 100%.", "dim")

    def _edges(self) -> Iterator[RenderableType]:
        largest = self.shown(sorted(self.edges, key=lambda edge: -abs(edge.share or 0.0)))
        bar = bar_maker((edge.share for edge in largest), _BAR_WIDTH // 2)
        table = base.table("tensor", "used by", "where", ">share", "")
        rows = [(*self.describe(edge), edge.share) for edge in sorted(largest, key=lambda edge: edge.edge)]
        for (tensor, use, share), place in zip(rows, places([use for _, use, _ in rows]), strict=True):
            table.add_row(plain(tensor), plain(use.description), place, percent(share), bar(share))
        yield table
        yield from base.left_out(len(self.edges) - len(largest), "smaller edges")
