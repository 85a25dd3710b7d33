"""Questions about plain tensors, with no set-up. They leave the graph usable and every `.grad` as it was."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType

import torch
from torch import Tensor

from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.session import Session
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.queries.inquiry import By
from gradtrace_cli.queries.paths import PathsQuestion
from gradtrace_cli.replay.held_graph import HeldGraph
from gradtrace_cli.report.paths import PathsReport
from gradtrace_cli.source.positions import Positions
from gradtrace_cli.source.reachable import reachable_from
from gradtrace_cli.source.scope import Scope

Tensors = Tensor | Iterable[Tensor]


def listed(tensors: Tensors, argument: str) -> list[Tensor]:
    found = list(tensors) if isinstance(tensors, Iterable) and not isinstance(tensors, (Tensor, str)) else [tensors]
    for item in found:
        if not isinstance(item, Tensor):
            raise TypeError(f"{argument} must be a tensor, and is a {type(item).__name__}.")
    return found


def unwatched() -> AbstractContextManager[None]:
    """Inside a trace, what these functions do is not the user's forward or backward."""
    return nullcontext() if Session.active is None else Session.active.own_work()


@contextmanager
def graph_behind(roots: Tensors, argument: str) -> Iterator[LiveGraph]:
    with unwatched():
        yield LiveGraph.behind(listed(roots, argument), sys.maxsize)


def leaves(roots: Tensors) -> list[Tensor]:
    """The leaf tensors that backward from `roots` would reach, each once, in the order of their first use."""
    with graph_behind(roots, "roots") as graph:
        return [graph.leaf(tensor) for tensor in graph.leaves.values()]


def is_ancestor(a: Tensor, b: Tensors) -> bool:
    """Whether `a` is in the autograd history of `b`. A tensor that requires grad is in its own."""
    with graph_behind(b, "b") as graph:
        return graph.find(listed([a], "a")[0]) in upstream(graph.trace, graph.trace.roots)


def retained_tensors(caller: FrameType) -> list[Tensor]:
    """Those with retain_grad(). With no trace running, nothing lists them but the program's own variables."""
    positions = Positions()
    variables = [
        names for frame in (caller, *positions.user_frames(caller)) for names in (frame.f_locals, frame.f_globals)
    ]
    held = reachable_from((value for names in variables for value in list(names.values())), positions)
    return [value for value in held if issubclass(type(value), Tensor) and value.retains_grad]  # type: ignore[attr-defined,misc]


def paths(
    a: Tensor, loss: Tensor, *, by: By = "path", top: int = 10, via: Tensors = (), avoid: Tensors = ()
) -> PathsReport:
    """Split the gradient of `a` by the paths that carry it from `loss`, as `gradtrace paths` does."""
    if by == "length":
        raise GradtraceError(
            "Lengths count modules, which plain tensors do not know. Use `with gt.trace(model) as t:`."
        )
    caller = Scope.of_frames([sys._getframe(1)])
    with graph_behind([loss], "loss") as graph:
        trace = graph.trace
        if not trace.roots:
            raise GradtraceError(
                "loss does not require grad, so it has no graph. `gradtrace check` names the line that lost it."
            )
        if loss.numel() > 1:
            trace.remarks.append("loss is not a scalar, so gradients are those of its sum.")
        if graph.find(listed([a], "a")[0]) is None:
            why = "loss does not depend on it" if a.requires_grad else "it does not require grad"
            raise GradtraceError(f"a is not in the history of loss: {why}.")
        for name, value in caller.search():
            members = value.named_parameters(name) if isinstance(value, torch.nn.Module) else [(name, value)]
            for member_name, tensor in members:
                if (index := graph.find(tensor)) is not None:
                    trace.tensors[index].name = trace.tensors[index].name or member_name
        snapshot = Snapshot(graph, Scope({}), retained=retained_tensors(sys._getframe(1)))
        through, around = (
            [_name(snapshot, tensor) for tensor in listed(*given)] for given in ((via, "via"), (avoid, "avoid"))
        )
        question = PathsQuestion(_name(snapshot, a), by, top, through, around)
        return PathsReport(question.answer(HeldGraph(snapshot, [torch.ones_like(loss)]).inquiry()))


def _name(snapshot: Snapshot, tensor: Tensor) -> str:
    name = snapshot.name_of(tensor)
    snapshot.trace.names.variables[name] = snapshot.index_of(tensor)
    return name
