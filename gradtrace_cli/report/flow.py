from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.flow import Flow, ModuleShare
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Report, Row, Table, places, plain
from gradtrace_cli.report.text import number, percent

_BAR_WIDTH = 20
_MOST_MODULES = 70


class FlowReport(Report[Flow]):
    columns = ("row", "module", "source", "consumer", "share")

    def _within(self, depth: int | None) -> list[ModuleShare]:
        return [row for row in self.answer.modules if depth is None or row.module.count(".") < depth]

    def fields(self) -> Row:
        answer = self.answer
        modules = [
            {"module": row.module, "share": base.number_json(row.share), "class": row.kind}
            for row in self._within(answer.depth)
        ]
        edges = [{"source": e.source, "consumer": e.consumer, "share": base.number_json(e.share)} for e in answer.edges]
        return {"from": answer.source, "norm": base.number_json(answer.norm), "modules": modules, "edges": edges}

    def csv_rows(self) -> Iterator[Row]:
        for module in self._within(self.answer.depth):
            yield {"row": "module", **vars(module)}
        for edge in self.answer.edges:
            yield {"row": "edge", **vars(edge)}

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        way = f"from {names_of_roots(self.trace)} to {answer.source or 'all leaves together'}"
        yield plain(f"Where the gradient passes on its way {way} (‖{number(answer.norm)}‖)", "bold")
        if answer.modules:
            yield from ("", *self._tree())
        if answer.list_edges or not answer.modules:
            yield from ("", *self._edges())

    def _tree(self) -> Iterator[RenderableType]:
        depth = self.answer.depth
        if depth is None and self.limit is not None:  # go as deep as fits
            depth = max((d for d in range(1, 12) if len(self._within(d)) <= _MOST_MODULES), default=1)
        rows = self._within(depth)
        listed = {row.module for row in rows}
        bar = bar_maker((row.share for row in rows), _BAR_WIDTH)
        table = Table("module", "class", ">share", "")
        for row in rows:
            parents = [path for path in path_prefixes(row.module)[:-1] if path in listed]
            name = row.module.removeprefix(parents[-1]) if parents else row.module
            table.add_row("  " * len(parents) + name, plain(row.kind, "dim"), percent(row.share), bar(row.share))
        yield from table.with_left_out(self.answer.modules, "modules", f"--depth {(depth or 0) + 1} goes deeper")
        yield plain("A path crosses many modules, so their shares do not add up to 100%.", "dim")

    def _edges(self) -> Iterator[RenderableType]:
        answer = self.answer
        largest = self.shown(sorted(answer.edges, key=lambda edge: -abs(edge.share or 0.0)))
        bar = bar_maker((edge.share for edge in largest), _BAR_WIDTH // 2)
        table = Table("tensor", "used by", "where", ">share", "")
        rows = [(*answer.describe(edge), edge.share) for edge in sorted(largest, key=lambda edge: edge.edge)]
        for (tensor, use, share), place in zip(rows, places([use for _, use, _ in rows]), strict=True):
            table.add_row(tensor, use.description, place, percent(share), bar(share))
        yield from table.with_left_out(answer.edges, "smaller edges")
