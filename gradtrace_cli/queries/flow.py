"""The share of a gradient that passes through each edge and module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from gradtrace_cli.model.corridor import downstream
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.modules import enclosing_modules
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_use, label_of
from gradtrace_cli.queries.inquiry import EdgeShares, Inquiry
from gradtrace_cli.queries.printing import CsvOnly, Hidden, Renamed, Rows
from gradtrace_cli.queries.question import Answer, Flag, Question


@dataclass
class ModuleShare:
    """The share of a gradient that passes through one module."""

    module: str
    share: float | None
    kind: Annotated[str, Renamed("class")]
    row: CsvOnly[str] = "module"


@dataclass
class EdgeShare:
    """The share of a gradient that passes along one edge, whose ends are given as node ids."""

    source: str
    consumer: str
    share: float | None
    edge: Hidden[int]
    row: CsvOnly[str] = "edge"


@dataclass
class Flow(Answer):
    """The answer of `flow`."""

    source: Annotated[str | None, Renamed("from")]
    norm: float
    modules_in_depth: Annotated[Rows[list[ModuleShare]], Renamed("modules")]
    edges: Rows[list[EdgeShare]]
    modules: Hidden[list[ModuleShare]]  # also those that --depth leaves out
    depth: Hidden[int | None]
    list_edges: Hidden[bool]

    columns = ("row", "module", "source", "consumer", "share")

    def describe(self, edge: EdgeShare) -> tuple[str, TensorInfo]:
        return label_of(self.trace, self.trace.edges[edge.edge].tensor), describe_use(self.trace, edge.edge)


@dataclass
class FlowQuestion(Question[Flow]):
    """Show what share of a gradient passes through each module."""

    source: Annotated[str | None, Flag("--from", "NAME", "The tensor to follow. Default: all leaves.")] = None
    depth: Annotated[int | None, Flag("--depth", "N", "Only modules with at most N parts in their path.", 1)] = None
    edges: Annotated[bool, Flag("--edges", None, "Put the edges in the table too.")] = False

    @property
    def sources(self) -> Sequence[str]:
        return [] if self.source is None else [self.source]

    def answer(self, inquiry: Inquiry) -> Flow:
        trace, remarks = inquiry.trace, inquiry.remarks
        found = inquiry.edge_shares(trace.leaves if self.source is None else [_used_source(inquiry, self.source)])
        if not found.shares:
            remarks.add(
                f"The gradient's norm is {found.norm:g}, so it has no shares. `gradtrace check` finds the cause."
            )
        edges = []
        for index in sorted(found.between.edges):
            edge = trace.edges[index]
            maker = trace.nodes[trace.tensors[edge.tensor].node or 0]
            edges.append(EdgeShare(maker.id, trace.nodes[edge.consumer].id, found.shares.get(index), index))
        modules = _module_shares(trace, found)
        in_depth = [row for row in modules if self.depth is None or row.module.count(".") < self.depth]
        return Flow(trace, remarks, self.source, found.norm, in_depth, edges, modules, self.depth, self.edges)


def _used_source(inquiry: Inquiry, name: str) -> int:
    trace, tensor = inquiry.trace, inquiry.source(name)
    if not trace.uses[tensor]:
        reason = "It is the root." if tensor in trace.roots else describe_absence(trace, tensor, name)
        raise GradtraceError(f"No gradient flows to {name}. {reason}")
    return tensor


def _module_shares(trace: Trace, found: EdgeShares) -> list[ModuleShare]:
    between = found.between
    enclosing = enclosing_modules(trace)
    sources = set(between.sources)

    def modules_of(node: int | None) -> frozenset[str]:
        call = None if node is None else trace.nodes[node].call
        return frozenset() if call is None else enclosing[call]

    entries: dict[str, list[int]] = defaultdict(list)
    exits: dict[str, list[int]] = defaultdict(list)
    for index in sorted(between.edges):
        edge = trace.edges[index]
        before = frozenset() if edge.tensor in sources else modules_of(trace.tensors[edge.tensor].node)
        after = modules_of(edge.consumer)
        if before is not after:
            for module in sorted(after - before):
                entries[module].append(index)
            for module in before - after:
                exits[module].append(index)

    rows = []
    for module, edges in entries.items():
        if module:
            share = sum(found.shares[edge] for edge in edges) if found.shares else None
            if found.shares and _can_reenter(trace, edges, exits[module]):
                share = found.share_through({node for node in between.nodes if module in modules_of(node)})
            rows.append(ModuleShare(module, share, trace.names.modules.get(module, "")))
    return _as_tree(rows)


def _can_reenter(trace: Trace, entries: list[int], exits: list[int]) -> bool:
    """A path that enters twice would be counted twice in the sum over the entries."""
    entered_from = {trace.edges[edge].tensor for edge in entries}
    last = max(trace.tensors[tensor].node or 0 for tensor in entered_from)
    users = (trace.edges[edge].consumer for edge in exits)
    left_to = [tensor for user in users if user <= last for tensor in trace.outputs[user]]
    return not entered_from.isdisjoint(downstream(trace, left_to, lambda edge: edge.consumer <= last))


def _as_tree(rows: list[ModuleShare]) -> list[ModuleShare]:
    """Each module straight after its parent, and siblings in the order in which they ran."""
    first_seen: dict[tuple[str, ...], int] = {}

    def position(row: ModuleShare) -> list[int]:
        parts = tuple(row.module.split("."))
        return [first_seen.setdefault(parts[: end + 1], len(first_seen)) for end in range(len(parts))]

    return sorted(rows, key=position)
