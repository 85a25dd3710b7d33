"""Says where two histories part."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rich.console import RenderableType

from gradtrace_cli.findings.alerts.detector import listed
from gradtrace_cli.queries.history_diff import HistoryDiff, Parting
from gradtrace_cli.report.base import Report
from gradtrace_cli.report.diff import not_compared_lines
from gradtrace_cli.report.table import Table, plain
from gradtrace_cli.report.text import number, percent, plural

_MEANINGS = {
    "weight_norm": "The weights differed before the step: look at the initialisation, or at what else writes to them.",
    "grad_norm": "The weights agreed, and the gradient did not: look at the batch, the random draws and the loss.",
    "loss": "The weights and the gradient agreed, and the loss did not.",
    "clip": "The gradient agreed, and was clipped differently.",
    "lr": "The gradient agreed, and the learning rate did not.",
    "update_ratio": "The gradient and the learning rate agreed, and the update did not: look at the optimizer.",
}


class HistoryDiffReport(Report[HistoryDiff]):
    """Shows the first step at which two histories part, and what differs there."""

    limit: int | None = 10

    @property
    def exit_code(self) -> int:
        return int(self.answer.differs)

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        if answer.first is None:
            beyond = " beyond rounding" if answer.verdict == "rounding" else ""
            beyond = f", within --rtol {answer.rtol:g}" if answer.has_rtol else beyond
            agreement = f"No differences in {plural(answer.compared, 'step')}{beyond}."
            if answer.verdict == "rounding" and not answer.has_rtol:
                agreement += f" A sudden change of {percent(answer.rtol)} in a gradient's norm would have been seen."
            yield plain(agreement, "bold" if answer.differs else "bold green")
        else:
            yield from self._parting(answer.first)
        for side in "ab":
            if names := [name for name, only in answer.only_in.items() if only == side]:
                yield plain(f"Only {side.upper()} trains {listed(names)}.")
        if answer.lengths[0] != answer.lengths[1]:
            yield plain(f"A has {plural(answer.lengths[0], 'step')}, and B has {answer.lengths[1]:,}.")
        yield from not_compared_lines(answer.not_compared, self.limit)

    def _parting(self, first: Parting) -> Iterator[RenderableType]:
        answer, step = self.answer, first.step
        is_exact = answer.last_alike == step - 1
        when = f"at step {step:,}" if is_exact else f"after step {answer.last_alike:,} and by step {step:,}"
        yield plain(
            f"The runs first differ {when}{f', most of all in {first.parameter}' if first.parameter else ''}.", "bold"
        )
        if is_exact:
            yield plain(_MEANINGS[first.series])
        table = Table("series", "parameter", ">A", ">B", ">change")
        for found in self.shown(answer.differences):
            change = percent(found.change) if math.isfinite(found.change) else "-"
            table.add_row(found.series, found.parameter, _cell(found.a), _cell(found.b), change)
        yield from ("", *table.with_left_out(answer.differences, "differences at this step"))
        if answer.last_losses is not None:
            last, in_a, in_b = answer.last_losses
            yield plain(f"At step {last:,} the loss is {_cell(in_a)} in A and {_cell(in_b)} in B.")


def _cell(value: float | None) -> str:
    return "none" if value is None else number(value)
