"""What one question works with: a trace to read, remarks of its own, and a way to get more gradients."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gradtrace_cli.model.corridor import Corridor
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Grad, Trace
from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.names.resolve import LiveLookup, Region, Resolver
from gradtrace_cli.queries.causes import SampleRequest, SampleShares, SavedStorage, TermGradients
from gradtrace_cli.queries.picked import Pick, Picked, pick_from_values
from gradtrace_cli.queries.printing import Hidden, PathCount

By = Literal["path", "edge", "length"]
# A torch tensor, which questions pass on and never look into.
WholeGradient = object
# The edges of a path, and the tensors on it.
Route = tuple[list[int], list[int]]


@dataclass
class WholeGradients:
    """Gradients with all their elements, by tensor and by edge, as --save writes them."""

    tensors: Mapping[int, WholeGradient] = field(default_factory=dict)
    edges: Mapping[int, WholeGradient] = field(default_factory=dict)


@dataclass
class SplitRequest:
    """Which paths to split a gradient by, and how to group them into rows."""

    between: Corridor
    by: By = "path"
    top: int = 10
    via: Sequence[Region] = ()
    avoid: Sequence[Region] = ()
    counted: Sequence[bool] = ()  # for each module call: whether it adds to a path's length


@dataclass
class Part:
    """Some paths, and the gradient that they carry together."""

    path_count: PathCount
    grad: Grad | None
    share: float | None

    @staticmethod
    def whole(path_count: int, grad: Grad | None) -> Part:
        """All of a gradient. One that is zero or not finite has no shares, not even 100%."""
        return Part(path_count, grad, 1.0 if grad and grad.finite and grad.norm else None)


@dataclass(kw_only=True)
class Sums:
    """The totals that go with the rows when a gradient is split by path."""

    total: Grad | None = None
    selected: Part
    remainder: Part | None = None
    adjustment: Grad | None = None
    adjustment_share: Hidden[float | None] = None
    exhaustive: bool = True


@dataclass
class Split(Sums):
    """A gradient split by path, as the pass found it and before the rows have labels."""

    rows: list[tuple[int | Route, Part]]  # a row's key is its length, its first edge or its route
    whole_rows: Sequence[WholeGradient] = ()
    whole_sums: Mapping[str, WholeGradient] = field(default_factory=dict)


@dataclass
class EdgeShares:
    """The share of a gradient that passes each edge. It is empty if the gradient is zero or not finite."""

    between: Corridor
    norm: float
    shares: dict[int, float]
    share_through: Callable[[Collection[int]], float]  # of the paths through any of some nodes; costs a pass


class Inquiry:
    """What one question works with: a trace, names, remarks, and ways to measure more.

    It is made anew for each question. This class serves a saved trace, whose graph is gone; `LiveInquiry` runs passes.
    """

    reads_only_leaves = False  # a question sets it to say that no other gradient need be measured
    live = False

    def __init__(self, trace: Trace, look_up: LiveLookup | None = None, how_to_run: str = "") -> None:
        self.trace = trace
        self.remarks = Remarks(trace.remarks)
        self.resolver = Resolver(trace, self.remarks, look_up)
        self.indexed: dict[int, Selection] = {}  # the sources of which the question means only some elements
        self._how_to_run = how_to_run

    def selection(self, name: str) -> Selection:
        """The tensor, or the elements of one, whose gradient a name means."""
        return self.resolver.selection(name)

    def source(self, name: str) -> int:
        """The tensor that `--from` means. If the name has an index, each split of its gradient is of that part."""
        selection = self.selection(name)
        if selection.axes is not None:
            self.indexed[selection.tensor] = selection
        return selection.tensor

    def whole_source(self, name: str, flag: str) -> int:
        """The same, for a flag that takes no index."""
        selection = self.selection(name)
        if selection.axes is not None:
            raise GradtraceError(
                f"{flag} takes a whole tensor here, and '{name}' is a part of one. "
                f"`gradtrace grads --of {shlex.quote(name)}` gives its gradient."
            )
        return selection.tensor

    def weight_norm(self, selection: Selection) -> float | None:
        """The norm of a leaf's own values, where it can be known."""
        return None

    def measure(
        self, tensors: Collection[int] = (), edges: Collection[int] = (), all_cosines: bool = False
    ) -> WholeGradients:
        """Make sure that the trace has its gradients. Those of some tensors and edges are also given whole."""
        if tensors or edges:
            raise self.needs_graph("--save")
        return WholeGradients()

    def save(self, path: Path, gradients: Mapping[str, WholeGradient]) -> None:
        """Write the gradients that are not None."""
        raise self.needs_graph("--save")

    def split(self, request: SplitRequest) -> Split:
        raise self.needs_graph("Anything but a plain `paths --by edge`")

    def edge_shares(self, sources: list[int]) -> EdgeShares:
        raise self.needs_graph("`flow`")

    def term_gradients(self, terms: Sequence[Sequence[int]], targets: Sequence[int]) -> TermGradients:
        """What each term, which is some tensors, gives the targets."""
        raise self.needs_graph("`split`")

    def sample_shares(self, request: SampleRequest) -> SampleShares:
        raise self.needs_graph("`split`")

    def sequence_first_modules(self) -> set[str]:
        """The paths of those with batch_first=False, where that can be known."""
        return set()

    def saved_storages(self) -> list[SavedStorage]:
        """What the graph has saved for backward, each storage once and no parameter."""
        raise self.needs_graph("`memory`")

    def gradients(self, picks: Mapping[str, Pick], save: Path | None = None) -> dict[str, Picked]:
        """Measures the trace, and gives what is picked of it by name. With `save`, that is also written whole."""
        if save:
            raise self.needs_graph("--save")
        found = {}
        for name, pick in picks.items():
            grad = self.trace.tensors[pick.selection.tensor].grad
            if grad is None or not pick.needs_elements:
                found[name] = Picked(grad)
            elif (values := grad.values) is not None:
                found[name] = pick_from_values(pick, grad, values)
            else:
                raise self.needs_graph(f"'{name}'" if pick.along is None else f"--along for {name}")
        return found

    def needs_graph(self, what: str) -> GradtraceError:
        return GradtraceError(
            f"{what} needs a run of the script, since a saved trace cannot run backward again. {self._how_to_run}"
        )
