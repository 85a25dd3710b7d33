"""Questions about plain tensors, with no set-up. They leave the graph usable and every `.grad` as it was."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.session import Session
from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.resolve import Region
from gradtrace_cli.queries.paths import By, find_paths
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.replay.subject import LiveSubject
from gradtrace_cli.report.paths import PathsReport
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


def passes_from(graph: LiveGraph, loss: Tensor) -> Passes:
    if not graph.trace.roots:
        raise GradtraceError(
            "loss has no history: it does not require grad. `gradtrace check` names the line that cut it."
        )
    if loss.numel() > 1:
        graph.trace.note("loss is not a scalar, so gradients are those of its sum.")
    return Passes(graph, [torch.ones_like(loss)])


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
        passes, trace = passes_from(graph, loss), graph.trace
        source = graph.find(listed([a], "a")[0])
        if source is None:
            why = "loss does not depend on it" if a.requires_grad else "it does not require grad"
            raise GradtraceError(f"a is not in the history of loss: {why}.")
        for name, value in caller.search():
            members = value.named_parameters(name) if isinstance(value, torch.nn.Module) else [(name, value)]
            for member_name, tensor in members:
                if (index := graph.find(tensor)) is not None:
                    trace.tensors[index].name = trace.tensors[index].name or member_name
        through, around = (_regions(graph, listed(tensors, name)) for tensors, name in ((via, "via"), (avoid, "avoid")))
        return PathsReport.of(find_paths(LiveSubject(passes), source, by, top, through, around))


def _regions(graph: LiveGraph, tensors: Sequence[Tensor]) -> list[Region]:
    found = [graph.find(tensor) for tensor in tensors]
    return [
        Region("a tensor outside the graph") if at is None else Region(graph.trace.name_of(at), tensors=frozenset([at]))
        for at in found
    ]
