"""What the commands and the API ask their questions of: a live graph, or a saved trace."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.resolve import Resolver
from gradtrace_cli.model.trace import Trace

if TYPE_CHECKING:
    from gradtrace_cli.queries.flow import EdgeShares
    from gradtrace_cli.queries.paths import PathQuery, Split

# What is being done, how much of it is done, and out of how much.
Progress = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    """For callers that show none."""


class Subject:
    """By itself, a trace whose gradients are already recorded and whose graph is gone."""

    live = False

    def __init__(self, trace: Trace, resolver: Resolver | None = None, how_to_run: str = "") -> None:
        self.trace = trace
        self.resolver = resolver or Resolver(trace)
        self._how_to_run = how_to_run

    def source(self, name: str) -> int:
        """The tensor that `--from` means."""
        return self.resolver.tensor(name)

    def record(self, tensors: Collection[int] = (), edges: Collection[int] = (), all_cosines: bool = False) -> None:
        """Make sure that the trace has its gradients, and keep those of some tensors and edges whole for `save`."""
        if tensors or edges:
            raise self.needs_graph("--save")

    def save(self, path: Path, tensors: dict[str, int], edges: dict[str, int]) -> None:
        raise self.needs_graph("--save")

    def split(self, query: PathQuery) -> Split:
        raise self.needs_graph("Anything but a plain `paths --by edge`")

    def edge_shares(self, sources: list[int]) -> EdgeShares:
        raise self.needs_graph("`flow`")

    def needs_graph(self, what: str) -> GradtraceError:
        return GradtraceError(f"{what} needs the live graph, and this trace keeps only numbers. {self._how_to_run}")
