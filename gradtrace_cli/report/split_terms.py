"""The tables of `split --by term`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.split_terms import ModuleTerms, TermPart, TermSplit, within_depth
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Table, places, plain
from gradtrace_cli.report.text import cosine_text, number, percent, plural, trouble_of

_MOST_COLUMNS = 7
_MOST_MODULES = 16
_MOST_PAIRS = 3  # with more, a matrix is shorter than a list
_ROOM_FOR_LABELS = 44  # of the columns' headers together, beyond which the terms go by number


def _number_cell(value: float | None) -> str:
    return "-" if value is None else number(value)


def _title(part: TermPart) -> str:
    """A term that a library made may have only a node id for its label."""
    return part.step.description if part.step and part.label == part.step.label else part.label


def _inside(module: str) -> str:
    return f"in module {module}" if module[0].isdecimal() else f"in {module}"


class TermsReport(Report[TermSplit]):
    """Shows each term's share of a gradient, overall and by module, and which terms drown or fight each other."""

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        terms = plural(sum(part.step is not None for part in answer.parts), "term")
        yield plain(f"The gradient of {answer.of}, split by {terms} of {names_of_roots(self.trace)}", "bold")
        columns = self._columns()
        yield from ("", *self._terms(numbered=self._goes_by_number(columns)))
        if len(answer.parts) > 1 and trouble_of(answer.total) != "nonfinite":
            if answer.modules:
                yield from ("", *self._modules(columns))
            yield from ("", self._cosines(columns))
            yield from base.left_out(len(answer.parts) - len(columns), "smaller terms", "--json and --all have them")
        if verdicts := list(self._verdicts()):
            yield from ("", *verdicts)

    def _columns(self) -> list[int]:
        parts = self.answer.parts
        largest = sorted(range(len(parts)), key=lambda at: -abs(parts[at].share or 0.0))
        return sorted(largest if self.limit is None else largest[:_MOST_COLUMNS])

    def _goes_by_number(self, columns: list[int]) -> bool:
        return (
            len(columns) > 1
            and sum(max(9, len(_title(self.answer.parts[at])) + 2) for at in columns) > _ROOM_FOR_LABELS
        )

    def _headers(self, columns: list[int]) -> list[str]:
        by_number = self._goes_by_number(columns)
        return [f">({at + 1})" if by_number else f">{_title(self.answer.parts[at])}" for at in columns]

    def _terms(self, numbered: bool) -> list[RenderableType]:
        answer = self.answer
        shown = self.shown(answer.parts)
        wheres = iter(places([part.step for part in shown if part.step]))
        table = Table("term", "where", ">value", ">weight", ">gradient", ">share")
        for at, part in enumerate(shown, 1):
            label = _title(part)
            numbers = _number_cell(part.value), _number_cell(part.weight), base.grad_cell(part.grad)
            where = next(wheres) if part.step else ""
            table.add_row(f"({at}) {label}" if numbered else label, where, *numbers, percent(part.share))
        rows = table.with_left_out(answer.parts, "terms")
        if len(answer.parts) > 1:
            table.add_section()
            whole = None if answer.parts[0].share is None else 1.0
            table.add_row("total", "", "", "", base.grad_cell(answer.total), percent(whole))
        return rows

    def _modules(self, columns: list[int]) -> Iterator[RenderableType]:
        depth = self.answer.depth
        if depth is None and self.limit is not None:  # go as deep as fits
            depth = max((d for d in range(1, 12) if len(self._innermost(d)) <= _MOST_MODULES), default=1)
        table = Table("share in module", ">gradient", *self._headers(columns))
        rows = self._innermost(depth)
        for row in self.shown(rows):
            cells = [percent(row.shares[at]) if row.norms[at] else plain("·", "dim") for at in columns]
            table.add_row(row.module, f"‖{number(row.norm)}‖" if row.norm else "0", *cells)
        yield from table.with_left_out(rows, "modules")
        if len(within_depth(self.answer.modules, depth)) < len(self.answer.modules):
            yield plain(f"--depth {(depth or 0) + 1} opens these modules.", "dim")

    def _innermost(self, depth: int | None) -> list[ModuleTerms]:
        """A module that only holds others is left to them."""
        rows, trace = within_depth(self.answer.modules, depth), self.trace
        holders = {row.module.rpartition(".")[0] for row in rows}
        holders.difference_update(path.rpartition(".")[0] for path in trace.names.parameters)
        return [row for row in rows if row.module not in holders]

    def _cosines(self, columns: list[int]) -> Table:
        answer = self.answer
        if math.comb(len(columns), 2) <= _MOST_PAIRS:
            table = Table("between", "and", ">cosine")
            for first, second in itertools.combinations(columns, 2):
                labels = _title(answer.parts[first]), _title(answer.parts[second])
                table.add_row(*labels, cosine_text(answer.cosines[first][second]))
            return table
        headers = self._headers(columns)
        table = Table("cosine", *headers[:-1])
        for header, row in zip(headers[1:], columns[1:], strict=True):
            cells = [cosine_text(answer.cosines[row][at]) if at < row else "" for at in columns[:-1]]
            table.add_row(header.removeprefix(">"), *cells)
        return table

    def _verdicts(self) -> Iterator[RenderableType]:
        answer = self.answer
        titles = {part.label: _title(part) for part in answer.parts}
        for part in answer.parts:
            if part.grad is not None and not part.grad.finite:
                yield plain(f"The gradient of {_title(part)} is not finite. `gradtrace check` names the line.", "red")
        for cut in answer.constants:
            where = f" at {cut.location}" if cut.location else ""
            yield plain(
                f"The loss also adds a value that left the graph by {cut.how}{where}, which gives no gradient.",
                "yellow",
            )
        for drowned in self.shown(answer.drowned):
            where = _inside(drowned.module) if drowned.module else "where both act"
            times = f"{drowned.ratio:,.0f}" if drowned.ratio < 1e6 else number(drowned.ratio)
            weak, strong = titles[drowned.term], titles[drowned.by]
            yield plain(f"{weak} is drowned out {where}: the gradient of {strong} is {times} times as large.", "yellow")
        if (conflict := answer.conflict) is not None:
            pair = " and ".join(titles[term] for term in conflict.terms)
            where = f" most {_inside(conflict.module)}" if conflict.module else ""
            yield plain(f"{pair} conflict{where}: the cosine is {conflict.cosine:.2f}.", "yellow")
        if len(answer.parts) == 1:
            yield plain("This is not a sum of several terms. --term NAME splits it at any tensor.", "dim")
