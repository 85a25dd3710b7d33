"""`with gt.trace(model) as t:` and everything that can then be asked of `t`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from gradtrace_cli.api.recording import Recording
from gradtrace_cli.findings.why import Why, explain_recorded
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.storage import save_trace
from gradtrace_cli.model.trace import MOST_NODES, Finding
from gradtrace_cli.queries.ancestry import find_ancestry
from gradtrace_cli.queries.fanin import find_junctions
from gradtrace_cli.queries.flow import find_flow
from gradtrace_cli.queries.grads import find_grads
from gradtrace_cli.queries.leaves import find_leaves
from gradtrace_cli.queries.paths import By, find_paths
from gradtrace_cli.replay.subject import LiveSubject
from gradtrace_cli.report.ancestry import AncestryReport
from gradtrace_cli.report.fanin import FaninReport
from gradtrace_cli.report.findings import FindingsReport
from gradtrace_cli.report.flow import FlowReport
from gradtrace_cli.report.grads import GradsReport
from gradtrace_cli.report.leaves import LeavesReport
from gradtrace_cli.report.paths import PathsReport

if TYPE_CHECKING:
    from gradtrace_cli.report.pictures import Picture

Name = str | Tensor
T = TypeVar("T")


class Traced(Recording):
    """Each method is the command of that name. A tensor can be given by any of its names, or as itself."""

    def __enter__(self) -> Traced:
        self.start(sys._getframe(1))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(error)

    def leaves(self) -> LeavesReport:
        return self._ask(lambda subject: LeavesReport.of(find_leaves(subject)))

    def ancestry(self, source: Name, *more: Name) -> AncestryReport:
        return self._ask(lambda subject: AncestryReport.of(find_ancestry(subject, self._names([source, *more]))))

    def fanin(self, *at: Name) -> FaninReport:
        return self._ask(lambda subject: FaninReport.of(find_junctions(subject, self._names(at))))

    def grads(self, *of: Name) -> GradsReport:
        return self._ask(lambda subject: GradsReport.of(find_grads(subject, self._names(of))))

    def grad(self, of: Name) -> Tensor | None:
        """One whole gradient, which takes another backward pass."""
        return self._ask(lambda subject: subject.gradient(subject.source(self._names([of])[0])), replays=True)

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
        def answer(subject: LiveSubject) -> PathsReport:
            name, through, around, globs = (self._names(given) for given in (source, via, avoid, count))
            return PathsReport.of(find_paths(subject, name[0], by, top, through, around, globs))

        return self._ask(answer, replays=by != "edge" or bool(self._names(via) or self._names(avoid)))

    def flow(self, source: Name | None = None, *, depth: int | None = None) -> FlowReport:
        name = None if source is None else self._names(source)[0]
        report = self._ask(lambda subject: FlowReport.of(find_flow(subject, name)), replays=True)
        report.depth = depth
        return report

    @property
    def findings(self) -> list[Finding]:
        return self.check().findings

    def why(self, of: Name) -> FindingsReport:
        why, report = Why(self._names(of)[0]), self.check()
        report.judged = self._ask(lambda subject: explain_recorded(why, subject))
        report.fine = None if report.findings else why.descent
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
        from gradtrace_cli.report.pictures import draw
        from gradtrace_cli.report.pictures.options import PictureOptions

        name = None if source is None else self._names(source)[0]
        options = PictureOptions(source=name, depth=depth, focus=self._names(focus), hide=self._names(hide), full=full)
        picture = self._ask(lambda subject: draw(subject, options), replays=source is not None)
        if path is not None:
            picture.save(Path(path))
        return picture

    def save(self, path: str | PathLike[str]) -> None:
        """Write a .gtrace file, as `gradtrace record` does."""
        self._ask(lambda subject: save_trace(subject.trace, Path(path)))

    def _names(self, given: Name | Iterable[Name]) -> list[str]:
        items = [given] if isinstance(given, (str, Tensor)) else given
        return [item if isinstance(item, str) else self._ask(partial(_name_of, item)) for item in items]

    def _ask(self, question: Callable[[LiveSubject], T], replays: bool = False) -> T:
        subject = self._latest
        if subject is None:
            raise GradtraceError(
                "There is nothing to show: the block called no backward, and has no tensor called loss."
            )
        if replays and not self._keep_graph:
            raise GradtraceError("This needs the graph, and the trace was made with keep_graph=False.")
        if replays and self._watch.judge.steps > self._steps_at_backward:
            raise GradtraceError(
                "This needs the weights that backward used, and the optimizer has stepped. Ask before the step."
            )
        subject.trace.findings = self._watch.judge.findings()
        with self._session.own_work():
            return question(subject)


def _name_of(tensor: Tensor, subject: LiveSubject) -> str:
    assert subject.snapshot is not None
    index, recorded = subject.snapshot.index_of(tensor), subject.trace
    if recorded.tensors[index].node is None and recorded.tensors[index].name is None:
        name = recorded.tensors[index].name = f"tensor{index}"
        recorded.names.variables[name] = index
    return recorded.name_of(index)


def trace(
    *watched: nn.Module | torch.optim.Optimizer,
    inputs: str | Iterable[str] = (),
    edit: str | Iterable[str] = (),
    keep_graph: bool = True,
    max_nodes: int = MOST_NODES,
) -> Traced:
    """Record the forward and backward pass inside a `with` block, with names, lines and findings.

    `inputs` names float tensors whose gradient is wanted although they do not require grad. `edit` takes what
    `--edit` does. `keep_graph=False` frees the graph as backward would, and gives up `paths` and `flow`.
    """
    names, edits = ([given] if isinstance(given, str) else list(given) for given in (inputs, edit))
    return Traced(watched, names, edits, keep_graph, "risky", max_nodes)
