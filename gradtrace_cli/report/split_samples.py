"""The table of `split --by sample`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from gradtrace_cli.queries.common.describe import some_of
from gradtrace_cli.queries.split_samples import SamplePart, SampleSplit, SplitPlace
from gradtrace_cli.queries.split_terms import REST
from gradtrace_cli.report import base
from gradtrace_cli.report.bars import bar_maker
from gradtrace_cli.report.base import Report, Table, plain
from gradtrace_cli.report.sparklines import sparkline
from gradtrace_cli.report.text import cosine_text, number, percent, plural, shape_text, trouble_of

_BAR_WIDTH = 20
_LINE_WIDTH = 48


def _place_text(place: SplitPlace) -> str:
    return f"{place.step.description} ({shape_text(place.step.shape)})"


def _summed(parts: Sequence[SamplePart]) -> float:
    return math.fsum(part.share or 0.0 for part in parts)


class SamplesReport(Report[SampleSplit]):
    """Shows the samples with the largest shares of a gradient, and sums up the others."""

    def __init__(self, answer: SampleSplit) -> None:
        super().__init__(answer)
        self.limit = answer.top
        self._noun = "sample" if answer.are_samples else "position"

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        yield plain(f"The gradient of {answer.of}, split by {plural(len(answer.parts), self._noun)}", "bold")
        yield plain(self._where())
        if trouble_of(answer.total) is not None:
            yield from ("", self._without_shares())
            return
        yield from ("", self._table())
        if len(answer.parts) > 2:
            yield from ("", *self._summary())
        if hints := list(self._hints()):
            yield plain(" ".join(hints), "dim")

    def _where(self) -> str:
        by_axes: dict[tuple[int, ...], list[str]] = {}
        for place in self.answer.places:
            by_axes.setdefault(place.axes, []).append(_place_text(place))
        return "; ".join(
            f"along {'axes' if len(axes) > 1 else 'axis'} {' and '.join(map(str, axes))} of {some_of(names)}"
            for axes, names in by_axes.items()
        )

    def _without_shares(self) -> RenderableType:
        if trouble_of(self.answer.total) == "zero":
            return plain("The gradient is zero.", "yellow")
        bad = [part.label for part in self.answer.parts if not part.finite]
        if not bad:
            return plain(
                "The gradient is not finite, but it still is at the tensor that was split, "
                "so no one sample can be blamed.",
                "red",
            )
        which = "all" if len(bad) == len(self.answer.parts) else some_of(bad, self.limit or len(bad))
        return plain(
            f"The gradient that arrives there is not finite for {plural(len(bad), self._noun)}: {which}.", "red"
        )

    def _table(self) -> Table:
        answer = self.answer
        shown = self.shown(answer.parts)
        others, bar = answer.parts[len(shown) :], bar_maker([part.share for part in shown], _BAR_WIDTH)
        with_losses, with_norms = any(part.loss is not None for part in shown), any(part.grad for part in shown)
        headers = [*[">own loss"] * with_losses, *[">gradient", ">cosine"] * with_norms]
        table, blanks = Table(self._noun, *headers, ">share", ""), [""] * len(headers)
        for part in shown:
            loss = ["-" if part.loss is None else number(part.loss)] * with_losses
            norm: list[RenderableType] = [base.grad_cell(part.grad) if part.grad else "", cosine_text(part.cosine)]
            table.add_row(
                part.label.removeprefix("sample "), *loss, *norm * with_norms, percent(part.share), bar(part.share)
            )
        table.add_section()
        if others:
            table.add_row(plural(len(others), "other"), *blanks, percent(_summed(others)))
        if answer.rest is not None:
            table.add_row(REST, *blanks, percent(answer.rest))
        total: list[RenderableType] = [base.grad_cell(answer.total), ""] if with_norms else []
        table.add_row("total", *[""] * with_losses, *total, percent(_summed(answer.parts) + (answer.rest or 0.0)))
        return table

    def _summary(self) -> Iterator[RenderableType]:
        parts = self.answer.parts
        against = [part for part in parts if (part.share or 0.0) < 0]
        silent = sum(part.share == 0 for part in parts)
        facts = [f"An even share would be {percent(_summed(parts) / len(parts))}."]
        if against:
            verb = "pulls" if len(against) == 1 else "pull"
            facts.append(
                f"{plural(len(against), self._noun)} {verb} against the total, "
                f"with a share of {percent(_summed(against))}."
            )
        if silent:
            facts.append(f"{silent:,} {'has' if silent == 1 else 'have'} no share at all.")
        yield plain(" ".join(facts))
        # The order of samples means nothing, but that of tokens does.
        if not self.answer.are_samples and len({place.positions for place in self.answer.places}) == 1:
            sizes = [abs(part.share or 0.0) for part in sorted(parts, key=lambda part: part.index)]
            yield plain("In order, by size: ") + plain(sparkline(sizes, _LINE_WIDTH, linear=True), "cyan")

    def _hints(self) -> Iterator[str]:
        answer = self.answer
        if len({place.positions for place in answer.places}) < len(answer.places):
            yield f"Several tensors have this axis, and a {self._noun} is the same index in each. --at NAME picks one."
        if answer.rest is not None:
            yield (
                f"The rest of the gradient belongs to no {self._noun}. It may come from a weight penalty, "
                "or from later layers."
            )
        if len(answer.parts) > len(self.shown(answer.parts)):
            yield "--top N and --all show more."
