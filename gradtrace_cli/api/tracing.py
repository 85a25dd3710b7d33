"""`with gt.trace(model) as t:` and everything that can then be asked of `t`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gradtrace_cli.api.plain import unwatched
from gradtrace_cli.api.recording import Recording, state_for_a_block
from gradtrace_cli.findings.why import Why, explain_recorded
from gradtrace_cli.model.errors import GradtraceError, UnknownNameError
from gradtrace_cli.model.formats.trace_file import save_trace
from gradtrace_cli.model.replacing import FileKind, check_replaceable, keep_if_history
from gradtrace_cli.model.trace import MOST_NODES, Finding
from gradtrace_cli.queries.ancestry import AncestryQuestion
from gradtrace_cli.queries.common.listing import Sort
from gradtrace_cli.queries.fanin import FaninQuestion
from gradtrace_cli.queries.flow import FlowQuestion
from gradtrace_cli.queries.grads import GradsQuestion
from gradtrace_cli.queries.inquiry import By
from gradtrace_cli.queries.leaves import LeavesQuestion
from gradtrace_cli.queries.memory import MemoryQuestion, Owner
from gradtrace_cli.queries.paths import PathsQuestion
from gradtrace_cli.queries.split import Cause, SplitQuestion
from gradtrace_cli.replay.held_graph import LiveInquiry
from gradtrace_cli.report.ancestry import AncestryReport
from gradtrace_cli.report.fanin import FaninReport
from gradtrace_cli.report.findings import FindingsReport
from gradtrace_cli.report.flow import FlowReport
from gradtrace_cli.report.grads import GradsReport
from gradtrace_cli.report.leaves import LeavesReport
from gradtrace_cli.report.memory import MemoryReport
from gradtrace_cli.report.paths import PathsReport
from gradtrace_cli.report.split import split_report
from gradtrace_cli.report.split_samples import SamplesReport
from gradtrace_cli.report.split_terms import TermsReport
from gradtrace_cli.run.policies.tracing import Tracing

if TYPE_CHECKING:
    from gradtrace_cli.pictures import Picture

Name = str | Tensor


class Traced(Recording):
    """What `gt.trace` gives: a recorded block, of which questions can be asked.

    Each method is the command of that name. A tensor can be given by any of its names, or as itself.
    """

    def __enter__(self) -> Traced:
        self.start(sys._getframe(1))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(error)

    def leaves(
        self, *of: Name, sort: Sort | None = None, reverse: bool = False, depth: int | None = None, stats: bool = False
    ) -> LeavesReport:
        with self._asking() as inquiry:
            question = LeavesQuestion(of=_names(inquiry, of), sort=sort, reverse=reverse, depth=depth, stats=stats)
            return LeavesReport(question.answer(inquiry))

    def ancestry(self, source: Name, *more: Name) -> AncestryReport:
        with self._asking() as inquiry:
            return AncestryReport(AncestryQuestion(_names(inquiry, [source, *more])).answer(inquiry))

    def fanin(self, *at: Name) -> FaninReport:
        with self._asking() as inquiry:
            return FaninReport(FaninQuestion(_names(inquiry, at)).answer(inquiry))

    def grads(
        self,
        *of: Name,
        along: int | None = None,
        sort: Sort | None = None,
        reverse: bool = False,
        depth: int | None = None,
        stats: bool = False,
    ) -> GradsReport:
        with self._asking() as inquiry:
            names = _names(inquiry, of)
            question = GradsQuestion(names, along=along, sort=sort, reverse=reverse, depth=depth, stats=stats)
            return GradsReport(question.answer(inquiry))

    def grad(self, of: Name) -> Tensor | None:
        """One whole gradient, which takes another backward pass."""
        with self._asking() as inquiry:
            return inquiry.whole_gradient(_names(inquiry, of)[0])

    def paths(
        self,
        source: Name,
        *,
        by: By = "path",
        top: int = 10,
        via: Name | Iterable[Name] = (),
        avoid: Name | Iterable[Name] = (),
        count: str | Iterable[str] = (),
    ) -> PathsReport:
        with self._asking() as inquiry:
            name, through, around, globs = (_names(inquiry, given) for given in (source, via, avoid, count))
            with _inputs_suggested(inquiry, name[0]):
                return PathsReport(PathsQuestion(name[0], by, top, through, around, globs).answer(inquiry))

    def flow(self, source: Name | None = None, *, depth: int | None = None) -> FlowReport:
        with self._asking() as inquiry:
            name = _name(inquiry, source)
            with _inputs_suggested(inquiry, name):
                return FlowReport(FlowQuestion(name, depth).answer(inquiry))

    def split(
        self,
        by: Cause = "term",
        *,
        of: Name | Iterable[Name] = (),
        term: Name | Iterable[Name] = (),
        depth: int | None = None,
        at: Name | Iterable[Name] = (),
        axis: int | Iterable[int] = (),
        top: int | None = None,
        norms: bool = False,
    ) -> TermsReport | SamplesReport:
        with self._asking() as inquiry:
            targets, terms, places = (_names(inquiry, given) for given in (of, term, at))
            axes = [axis] if isinstance(axis, int) else list(axis)
            return split_report(SplitQuestion(by, targets, terms, depth, places, axes, top, norms).answer(inquiry))

    def memory(self, by: Owner = "line", *, depth: int | None = None) -> MemoryReport:
        with self._asking() as inquiry:
            return MemoryReport(MemoryQuestion(by, depth).answer(inquiry))

    @property
    def findings(self) -> list[Finding]:
        return self.check().findings

    def why(self, of: Name) -> FindingsReport:
        with self._asking(with_findings=True) as inquiry:
            why = Why(_names(inquiry, of)[0])
            found = explain_recorded(why, inquiry, inquiry.trace.findings, self._checker.timeline)
        report = self._report(found)
        report.answer.fine = why.descent if all(finding.severity == "note" for finding in found) else None
        report.answer.comparisons = why.comparisons
        return report

    def render(
        self,
        path: str | PathLike[str] | None = None,
        *,
        source: Name | None = None,
        depth: int | None = None,
        focus: str | Iterable[str] = (),
        hide: str | Iterable[str] = (),
        full: bool = False,
    ) -> Picture:
        """A picture, which a notebook shows. With a path, it is also saved in the format of its suffix."""
        from gradtrace_cli.pictures import draw
        from gradtrace_cli.pictures.options import PictureOptions, format_of

        for_page = path is not None and format_of(Path(path)) == "html"
        with self._asking(with_findings=True) as inquiry:
            focused, hidden = _names(inquiry, focus), _names(inquiry, hide)
            options = PictureOptions(_name(inquiry, source), depth, focused, hidden, full)
            picture = draw(inquiry, options, for_page, self._project_ignores())
        if path is not None:
            picture.save(Path(path))
        return picture

    def save(self, path: str | PathLike[str], *, force: bool = False) -> None:
        """Write a .gtrace file, as `gradtrace record` does. Without `force`, it replaces only a trace."""
        if not force:
            check_replaceable(Path(path), FileKind.TRACE, "add force=True to replace it")
        with self._asking(with_findings=True) as inquiry:
            inquiry.measure(all_cosines=True)
            if (kept := keep_if_history(Path(path))) is not None:
                print(f"note: {kept}", file=sys.stderr)
            save_trace(replace(inquiry.trace, remarks=inquiry.remarks), Path(path))

    @contextmanager
    def _asking(self, with_findings: bool = False) -> Iterator[LiveInquiry]:
        with unwatched():
            yield self._inquiry(with_findings)


@contextmanager
def _inputs_suggested(inquiry: LiveInquiry, name: str | None) -> Iterator[None]:
    """A command knows its source before the forward pass, and can make it require grad. A trace has to be told."""
    try:
        yield
    except GradtraceError as error:
        if name is None or isinstance(error, UnknownNameError):
            raise
        facts = inquiry.trace.tensors[inquiry.selection(name).tensor].facts
        if facts is None or facts.requires_grad:
            raise
        raise GradtraceError(f"{error} To have it require grad, trace with `inputs={name!r}`.") from None


def _names(inquiry: LiveInquiry, given: Name | Iterable[Name]) -> list[str]:
    items = [given] if isinstance(given, (str, Tensor)) else given
    return [item if isinstance(item, str) else inquiry.name_of(item) for item in items]


def _name(inquiry: LiveInquiry, given: Name | None) -> str | None:
    return None if given is None else _names(inquiry, given)[0]


def trace(
    *watched: nn.Module | torch.optim.Optimizer,
    inputs: str | Iterable[str] = (),
    edit: str | Iterable[str] = (),
    keep_graph: bool = True,
    max_nodes: int = MOST_NODES,
) -> Traced:
    """Record the forward and backward pass inside a `with` block, with names, lines and findings.

    `inputs` names tensors whose gradient is wanted although they do not require grad. `edit` takes what
    `--edit` does. `keep_graph=False` frees the graph as backward would, and gives up `paths` and `flow`.
    """
    names, edits = ([given] if isinstance(given, str) else list(given) for given in (inputs, edit))
    return Traced(watched, Tracing(state_for_a_block(edits, max_nodes), names, keep_graph))
