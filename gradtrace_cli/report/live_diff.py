"""What `diff` prints for two programs: the verdict, one place to look, and the numbers behind them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding

from gradtrace_cli.model.trace import Location
from gradtrace_cli.queries.common.describe import TensorInfo
from gradtrace_cli.queries.live_diff import FirstDifference, LiveDiff
from gradtrace_cli.report.base import Report
from gradtrace_cli.report.diff import not_compared_lines
from gradtrace_cli.report.table import Table, plain
from gradtrace_cli.report.text import number, plural

_PHASES = {
    "data": "the data",
    "weights": "the weights",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "update": "the update",
}


def size_text(change: float) -> str:
    """A large change in percent, and a small one as a plain number."""
    if not math.isfinite(change):
        return "-"
    return f"{number(100 * change, 3)}%" if change >= 1e-3 else number(change, 2)


class LiveDiffReport(Report[LiveDiff]):
    """Shows the verdict on two programs, and where they first part."""

    limit: int | None = 12

    @property
    def exit_code(self) -> int:
        return int(self.answer.differs)

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        yield from self._verdict()
        if answer.first is not None:
            yield from self._parting(answer.first)
        if answer.results and answer.verdict != "identical":
            yield from ("", *self._results())
        yield from not_compared_lines(answer.not_compared, self.limit)

    def _verdict(self) -> Iterator[RenderableType]:
        answer, first = self.answer, self.answer.first
        steps = plural(min(answer.steps), "step")
        kinds = list(dict.fromkeys(f"{row.what}es" if row.what == "loss" else f"{row.what}s" for row in answer.results))
        what = " and ".join(filter(None, [", ".join(kinds[:-1]), *kinds[-1:]]))
        if answer.verdict == "identical":
            yield plain(f"Identical: the {what} of {steps} agree bit for bit.", "bold green")
        elif answer.verdict == "rounding" and answer.rtol is not None:
            yield plain(f"Rounding: the {what} of {steps} agree within --rtol {answer.rtol:g}.", "bold green")
        elif answer.verdict == "rounding":
            yield plain(f"Rounding: the {what} of {steps} differ by no more than rounding.", "bold green")
            yield from self._sensitivity()
        elif answer.verdict == "undecided":
            yield plain(f"Undecided: {answer.reason}", "bold yellow")
        elif first is not None:
            when = "" if first.phase == "weights" and first.optimizer_step == 1 else f" of step {first.optimizer_step}"
            yield plain(
                f"Different: the runs first differ in {_PHASES[first.phase]}{when}{_at(first.step)}.", "bold red"
            )

    def _sensitivity(self) -> Iterator[RenderableType]:
        seen, finer = self.answer.smallest_seen, self.answer.smallest_seen_in_float32
        what = "output" if any(row.what == "output" for row in self.answer.results) else "gradient"
        if seen is not None and finer is not None:
            coarse = f"would have to be {size_text(seen)} or more to show" if seen < 1 else "would hardly show"
            yield plain(
                f"A change of {size_text(finer)} in any {what} would have been seen, with both sides in float32. "
                f"A fault that exists only in half precision {coarse}."
            )
        elif seen is not None:
            yield plain(f"A change of {size_text(seen)} in any {what} would have been seen.")

    def _parting(self, first: FirstDifference) -> Iterator[RenderableType]:
        yield ""
        for side, info in (("B", first.step), ("A", first.in_a)):
            if info.location is not None:
                yield from _source_line(f"{side}  ", info.location, "bold" if side == "B" else "")
            if info.library is not None and not info.library.in_torch:
                yield from _source_line("   ", info.library, "dim")
        yield ""
        yield plain(" ".join([self._size_of(first), *first.evidence]).strip())

    def _size_of(self, first: FirstDifference) -> str:
        if not first.measured:
            return ""
        if not math.isfinite(first.change):
            return f"{first.measured} is not finite on one side, or has another shape."
        said = f"{first.measured} differs by {'at least ' * first.is_lower_bound}{size_text(first.change)}"
        if self.answer.rtol is not None:
            return f"{said}, with --rtol {self.answer.rtol:g}."
        return f"{said}, and rounding explains only {size_text(first.floor)}."

    def _results(self) -> Iterator[RenderableType]:
        answer = self.answer
        table = Table(">step", "compared", ">differ", "largest in", ">change", ">rounding")
        for row in self.shown(answer.results):
            floor = "" if row.floor is None or answer.rtol is not None else size_text(row.floor)
            compared = row.what if row.what == "loss" else plural(row.tensors, row.what)
            differing = plain(str(row.differing), "bold red" if row.differing else "")
            table.add_row(str(row.optimizer_step), compared, differing, row.name, size_text(row.change), floor)
        yield from table.with_left_out(answer.results, "rows")


def _source_line(start: str, location: Location, style: str) -> Iterator[RenderableType]:
    yield plain(f"{start}{location}", style)
    yield Padding(plain(location.text, style), (0, 0, 0, 5))


def _at(info: TensorInfo) -> str:
    module = f"module {info.module}" if info.module and info.module.isdecimal() else info.module
    what = " in ".join(filter(None, [info.op, module if info.op else None]))
    if info.name and what:
        return f", at {info.name} ({what})"
    return f", at {info.name or what}" if info.name or what else ""
