"""Splits a gradient by its causes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.queries.common.picking import single_names
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.question import Flag, Question
from gradtrace_cli.queries.split_terms import TermSplit, split_by_term

Cause = Literal["term", "sample"]


@dataclass
class SplitQuestion(Question[TermSplit]):
    """Split the gradient by loss term or by sample."""

    by: Annotated[Cause, Flag("--by", None, "A row for each term of the loss, or for each sample.")] = "term"
    of: Annotated[list[str] | None, Flag("--of", "GLOB", "Only these parameters or modules, or a tensor.")] = None
    term: Annotated[list[str] | None, Flag("--term", "NAME", "A term, in place of those that are found.")] = None
    depth: Annotated[int | None, Flag("--depth", "N", "Only modules with at most N parts in their path.", 1)] = None
    detailed = True

    def __post_init__(self) -> None:
        if self.by not in ("term", "sample"):
            raise GradtraceError(f"A gradient is split by term or by sample, and not by {self.by!r}.")

    @property
    def sources(self) -> Sequence[str]:
        return single_names(self.of)

    def answer(self, inquiry: Inquiry) -> TermSplit:
        if not inquiry.live:
            raise inquiry.needs_graph("`split`")
        return split_by_term(inquiry, self.term or (), self.of or (), self.depth)
