"""The text and table of `ancestry`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.queries.ancestry import Ancestry, Descent
from gradtrace_cli.queries.common.describe import TensorInfo, names_of_roots
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Table, places, plain
from gradtrace_cli.report.text import grad_text, plural

_ROWS_AT_EACH_END = 6
_ROOM = 24  # for a name and its module


class AncestryReport(Report[Ancestry]):
    """Shows a yes or no for each source, with one route to the root."""

    @property
    def exit_code(self) -> int:
        return int(not self.answer.is_ancestor)

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        for position, source in enumerate(answer.sources):
            if position:
                yield ""
            yield from self._answer(source)
        for earlier, later in answer.overlaps:
            warning = f"{earlier} is in the history of {later}, so adding their gradients counts some paths twice."
            yield from ("", plain(warning, "yellow"))
            command = shlex.join(["gradtrace", "paths", "--from", earlier, "--avoid", later])
            yield plain(f"The part that {later} does not account for:\n  {command}")
        if len(answer.sources) > 1 and not answer.overlaps:
            yield from ("", plain("None of them is in the history of another, so nothing is counted twice."))

    def _module_of(self, step: TensorInfo) -> str | None:
        """A name that is a path says nearly the same as the module, and two long paths do not fit a row."""
        names, stem = self.trace.names, step.label.partition("#")[0]
        is_path = stem in names.modules or stem in names.parameters
        return None if step.module == stem or (is_path and len(stem) + len(step.module or "") > _ROOM) else step.module

    def _answer(self, source: Descent) -> Iterator[RenderableType]:
        roots = names_of_roots(self.trace)
        if not source.is_ancestor:
            yield plain(f"No: {source.name} is not in the history of {roots}.", "bold yellow")
            yield plain(source.why_not or "")
            return
        yield plain(f"Yes: {source.name} is in the history of {roots}, by {plural(source.path_count, 'path')}.", "bold")
        grad = source.grad
        advice = f"`{shlex.join(['gradtrace', 'why', '--of', source.name])}` names the line."
        if source.is_indexed:
            advice = (
                "The paths are those of the whole tensor, and not of the elements that the index picks."
                if grad and grad.finite
                else ""
            )
        if grad is None:
            yield plain(f"But no gradient arrives. {advice}", "yellow")
        elif grad.norm == 0:
            yield plain(f"But the gradient that arrives is zero. {advice}", "yellow")
        else:
            yield plain(f"The gradient that arrives is {grad_text(grad)}." + ("" if grad.finite else f" {advice}"))
        if len(self.answer.sources) > 1:
            yield plain(f"One route: {source.route}")
            return
        rows: list[tuple[RenderableType | None, ...]] = [
            (info.label, info.op, self._module_of(info), place)
            for info, place in zip(source.witness, places(source.witness), strict=True)
        ]
        hidden = 0
        if self.limit is not None and len(rows) > 3 * _ROWS_AT_EACH_END:
            hidden = len(rows) - 2 * _ROWS_AT_EACH_END
            rows[_ROWS_AT_EACH_END:-_ROWS_AT_EACH_END] = [(plain("...", "dim"),)]
        table = Table("one route", "op", "module", "where", spare="module" if self.limit else None)
        for row in rows:
            table.add_row(*row)
        yield from ("", table)
        yield from base.left_out(hidden, "steps")
