from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.ancestry import Ancestry, Descent
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Row, places, plain
from gradtrace_cli.report.text import exact_count, grad_text, plural

_STEPS_AT_EACH_END = 6


def _descent_json(source: Descent) -> Row:
    return {
        "name": source.name,
        "is_ancestor": source.is_ancestor,
        "path_count": exact_count(source.path_count),
        "witness": [base.info_json(step) for step in source.witness],
        "grad": base.grad_json(source.grad),
        "reason": source.why_not,
    }


class AncestryReport(Report[Ancestry]):
    columns = ("name", "is_ancestor", "path_count", "norm", "value", "route", "in_history_of", "reason")

    @property
    def exit_code(self) -> int:
        return int(not self.answer.is_ancestor)

    def fields(self) -> Row:
        answer = self.answer
        sources = [_descent_json(source) for source in answer.sources]
        overlaps = [{"earlier": earlier, "later": later} for earlier, later in answer.overlaps]
        return {**sources[0], "is_ancestor": answer.is_ancestor, "sources": sources, "overlaps": overlaps}

    def csv_rows(self) -> Iterator[Row]:
        for source in self.answer.sources:
            later = " ".join(later for earlier, later in self.answer.overlaps if earlier == source.name)
            yield {**_descent_json(source), **base.grad_csv(source.grad), "route": source.route, "in_history_of": later}

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        for position, source in enumerate(answer.sources):
            yield from [""] * bool(position)
            yield from self._answer(source)
        for earlier, later in answer.overlaps:
            yield ""
            yield plain(
                f"{earlier} is in the history of {later}, so adding their gradients counts some paths twice.", "yellow"
            )
            command = shlex.join(["gradtrace", "paths", "--from", earlier, "--avoid", later])
            yield plain(f"The part that {later} does not account for: {command}")
        if len(answer.sources) > 1 and not answer.overlaps:
            yield from ("", plain("None of them is in the history of another, so nothing is counted twice."))

    def _answer(self, source: Descent) -> Iterator[RenderableType]:
        roots = names_of_roots(self.trace)
        if not source.is_ancestor:
            yield plain(f"No: {source.name} is not in the history of {roots}.", "bold yellow")
            yield plain(source.why_not or "")
            return
        yield plain(f"Yes: {source.name} is in the history of {roots}, by {plural(source.path_count, 'path')}.", "bold")
        grad, ask = source.grad, f"`{shlex.join(['gradtrace', 'why', '--of', source.name])}` names the line."
        if grad is None or grad.norm == 0:
            yield plain(
                f"But {'no gradient arrives' if grad is None else 'the gradient that arrives is zero'}. {ask}", "yellow"
            )
        else:
            yield plain(f"The gradient that arrives is {grad_text(grad)}." + ("" if grad.finite else f" {ask}"))
        if len(self.answer.sources) > 1:
            yield plain(f"One route: {source.route}")
            return
        steps = source.witness
        hidden = (
            0 if self.limit is None or len(steps) <= 3 * _STEPS_AT_EACH_END else len(steps) - 2 * _STEPS_AT_EACH_END
        )
        table = base.table("one route", "op", "module", "where")
        for position, (step, place) in enumerate(zip(steps, places(steps), strict=True)):
            if hidden and position == _STEPS_AT_EACH_END:
                table.add_row(plain("...", "dim"))
            if not (hidden and _STEPS_AT_EACH_END <= position < _STEPS_AT_EACH_END + hidden):
                module = "" if step.module == step.label else step.module
                table.add_row(plain(step.label), plain(step.op or ""), plain(module or ""), place)
        yield from ("", table)
        yield from base.left_out(hidden, "steps")
