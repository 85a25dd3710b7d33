"""The tables of `fanin`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.console import RenderableType
from rich.padding import Padding

from gradtrace_cli.names.rolling import without_numbers
from gradtrace_cli.queries.common.describe import TensorInfo, some_of
from gradtrace_cli.queries.fanin import Fanin, Junction, JunctionBranch
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Table, places, plain
from gradtrace_cli.report.text import cosine_text, grad_text, percent, plural, trouble_of

_MOST_BRANCHES = 8


def _cosine_between(junction: Junction) -> float | None:
    """Of two branches a and b with the sum G: <a, b> = <a, G> - <a, a>. It is taken from the smaller one."""
    if len(junction.branches) != 2 or junction.adjustment is not None or junction.total is None:
        return None
    large, small = junction.branches
    if large.grad is None or small.grad is None or small.cosine is None or not large.grad.finite:
        return None
    return max(-1.0, min(1.0, (small.cosine * junction.total.norm - small.grad.norm) / large.grad.norm))


def _alike(junctions: Sequence[Junction]) -> list[list[Junction]]:
    """The same sum in each layer, or at each time step: the same lines make the tensor and use it."""
    found: dict[object, list[Junction]] = {}
    for junction in junctions:
        uses = frozenset(_kind(branch.step) for branch in junction.branches)
        found.setdefault((_kind(junction.step), uses, trouble_of(junction.total)), []).append(junction)
    return list(found.values())


def _kind(step: TensorInfo) -> object:
    return step.op, step.location, step.library, without_numbers(step.module or "")


def _like_it(others: Sequence[Junction]) -> str:
    known = sorted(round(other.cancellation, 3) for other in others if other.cancellation is not None)
    span = " to ".join(dict.fromkeys(map(percent, known[:1] + known[-1:])))
    return f"The same lines make {plural(len(others), 'other junction')}" + (
        f", where {span} cancels." if span else "."
    )


class FaninReport(Report[Fanin]):
    """Shows a table of branches for each junction. Junctions that the same lines make are shown once."""

    limit: int | None = 4

    def __init__(self, answer: Fanin) -> None:
        super().__init__(answer)
        if answer.chosen:
            self.limit = len(answer.junctions)

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        if not answer.junctions:
            yield plain("No tensor is used twice, so no gradients are summed.")
        is_rolled = self.limit is not None and len(answer.junctions) > self.limit
        shown = self.shown(_alike(answer.junctions) if is_rolled else [[junction] for junction in answer.junctions])
        for position, (junction, *others) in enumerate(shown):
            if position:
                yield ""
            yield from self._junction(junction)
            if others:
                yield plain(f"  {_like_it(others)}", "dim")
        hidden = len(answer.junctions) - len(shown) + answer.left_out
        if hidden:
            yield ""
            yield from base.left_out(hidden, "junctions", "use --top N, --all or --at NAME")

    def _terms(self, branch: JunctionBranch) -> str:
        return "every term" if len(branch.terms) == self.answer.term_count else some_of(branch.terms, 2)

    def _junction(self, junction: Junction) -> Iterator[RenderableType]:
        if junction.is_root and not junction.branches:
            yield plain(f"Backward starts at {junction.name}, so no gradients are summed there.")
            yield plain("`gradtrace split --by term` shows what each term that was added to make it brings.")
            return
        title = plain(junction.step.description, "bold")
        title.append(f"  {plural(len(junction.branches), 'branch')}, total {grad_text(junction.total)}", "not bold")
        if junction.cancellation is not None:
            title.append(f", {percent(round(junction.cancellation, 3))} cancels", "not bold")
        yield title
        shown = junction.branches if self.limit is None else junction.branches[:_MOST_BRANCHES]
        yield Padding(self._branch_table(junction, shown), (0, 0, 0, 2), expand=False)
        yield from base.left_out(len(junction.branches) - len(shown), "branches with smaller gradients")
        # Backward also starts at a root, so there the total is more than the branches.
        between = None if junction.is_root else _cosine_between(junction)
        if between is not None and between < -0.1:
            yield plain(f"  The two pull against each other: the cosine between them is {between:.2f}.", "yellow")

    def _branch_table(self, junction: Junction, shown: Sequence[JunctionBranch]) -> Table:
        with_terms = any(0 < len(branch.terms) < self.answer.term_count for branch in shown)
        table = Table("used by", *(["leads to"] if with_terms else []), "where", ">gradient", ">share", ">cosine")
        for branch, place in zip(shown, places([branch.step for branch in shown]), strict=True):
            use = branch.step
            if junction.step.name is None and use.module == junction.step.module:
                use = replace(use, module=None)  # the title has already said which module this is
            terms = [self._terms(branch)] if with_terms else []
            numbers = base.grad_cell(branch.grad), percent(branch.share), cosine_text(branch.cosine)
            table.add_row(use.description, *terms, place, *numbers)
        if junction.adjustment is not None:
            blanks = ["", ""] if with_terms else [""]
            table.add_row(plain("changed by a hook", "italic"), *blanks, base.grad_cell(junction.adjustment))
        return table
