"""Splits a gradient by its causes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.queries.common.picking import single_names
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.question import Flag, Question
from gradtrace_cli.queries.split_samples import SampleSplit, split_by_sample
from gradtrace_cli.queries.split_terms import TermSplit, split_by_term

Cause = Literal["term", "sample"]
DEFAULT_TOP = 10


@dataclass
class SplitQuestion(Question[TermSplit | SampleSplit]):
    """Split the gradient by loss term or by sample."""

    by: Annotated[Cause, Flag("--by", None, "A row for each term of the loss, or for each sample.")] = "term"
    of: Annotated[list[str] | None, Flag("--of", "GLOB", "Only these parameters or modules, or a tensor.")] = None
    term: Annotated[
        list[str] | None, Flag("--term", "NAME", "Name a term of the loss yourself. It can be repeated.")
    ] = None
    depth: Annotated[int | None, Flag("--depth", "N", "Only modules with at most N parts in their path.", 1)] = None
    at: Annotated[list[str] | None, Flag("--at", "NAME", "Split by sample here. Default: the model's output.")] = None
    axis: Annotated[
        list[int] | None, Flag("--axis", "K", "Split along this axis, such as 1 for tokens. It can be repeated.")
    ] = None
    top: Annotated[int | None, Flag("--top", "N", f"Rows for the N largest samples. Default: {DEFAULT_TOP}.", 1)] = None
    norms: Annotated[
        bool, Flag("--norms", None, "Add each listed sample's own gradient, which takes one backward pass each.")
    ] = False
    detailed = True

    def __post_init__(self) -> None:
        if self.by not in ("term", "sample"):
            raise GradtraceError(f"A gradient is split by term or by sample, and not by {self.by!r}.")
        if self.top is not None and self.top < 1:
            raise GradtraceError(f"The number of samples to show must be at least 1, and is {self.top}.")
        own_flags: dict[str, dict[str, object]] = {
            "term": {"--term": self.term, "--depth": self.depth},
            "sample": {"--at": self.at, "--axis": self.axis, "--top": self.top, "--norms": self.norms},
        }
        for cause, flags in own_flags.items():
            if cause != self.by and (given := [flag for flag, value in flags.items() if value]):
                raise GradtraceError(f"{given[0]} goes with --by {cause}. Use that, or leave it out.")

    @property
    def sources(self) -> Sequence[str]:
        return single_names([*(self.of or ()), *(self.at or ())])

    def answer(self, inquiry: Inquiry) -> TermSplit | SampleSplit:
        if not inquiry.live:
            raise inquiry.needs_graph("`split`")
        if self.by == "term":
            return split_by_term(inquiry, self.term or (), self.of or (), self.depth)
        top = self.top or DEFAULT_TOP
        return split_by_sample(inquiry, self.of or (), self.at or (), self.axis or (), top, self.norms)
