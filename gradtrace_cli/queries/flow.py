"""The share of a gradient that passes through each edge and module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from gradtrace_cli.model.corridor import Corridor, downstream
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.modules import enclosing_modules
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_use, label_of
from gradtrace_cli.queries.subject import Subject


@dataclass
class EdgeShares:
    """An edge's share is that of all the paths through it. Empty if the gradient is zero or not finite."""

    between: Corridor
    norm: float
    shares: dict[int, float]
    share_through: Callable[[Collection[int]], float]  # of the paths through any of some nodes; costs a pass


@dataclass
class ModuleShare:
    module: str
    kind: str
    share: float | None


@dataclass
class EdgeShare:
    source: str  # node ids
    consumer: str
    share: float | None
    edge: int


@dataclass
class Flow:
    trace: Trace
    source: str | None
    norm: float
    modules: list[ModuleShare]
    edges: list[EdgeShare]

    def describe(self, edge: EdgeShare) -> tuple[str, TensorInfo]:
        return label_of(self.trace, self.trace.edges[edge.edge].tensor), describe_use(self.trace, edge.edge)


def find_flow(subject: Subject, source: str | None = None) -> Flow:
    trace = subject.trace
    sources = trace.leaves if source is None else [subject.source(source)]
    if source is not None and not trace.uses[sources[0]]:
        reason = "It is the root." if sources[0] in trace.roots else describe_absence(trace, sources[0], source)
        raise GradtraceError(f"No gradient flows to {source}. {reason}")
    found = subject.edge_shares(sources)
    if not found.shares:
        trace.note(f"The gradient's norm is {found.norm:g}, so it has no shares. `gradtrace why` finds the cause.")
    edges = []
    for index in sorted(found.between.edges):
        edge = trace.edges[index]
        maker = trace.nodes[trace.tensors[edge.tensor].node or 0]
        edges.append(EdgeShare(maker.id, trace.nodes[edge.consumer].id, found.shares.get(index), index))
    return Flow(trace, source, found.norm, _module_shares(trace, found), edges)


def _module_shares(trace: Trace, found: EdgeShares) -> list[ModuleShare]:
    between, enclosing = found.between, enclosing_modules(trace)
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
            rows.append(ModuleShare(module, trace.names.modules.get(module, ""), share))
    return _as_tree(rows)


def _can_reenter(trace: Trace, entries: list[int], exits: list[int]) -> bool:
    """A path that enters twice would be counted twice in the sum over the entries."""
    entered_from = {trace.edges[edge].tensor for edge in entries}
    last = max(trace.tensors[tensor].node or 0 for tensor in entered_from)
    left_to = [
        t for edge in exits if trace.edges[edge].consumer <= last for t in trace.outputs[trace.edges[edge].consumer]
    ]
    return not entered_from.isdisjoint(downstream(trace, left_to, lambda edge: edge.consumer <= last))


def _as_tree(rows: list[ModuleShare]) -> list[ModuleShare]:
    """Each module straight after its parent, and siblings in the order in which they ran."""
    first_seen: dict[tuple[str, ...], int] = {}

    def position(row: ModuleShare) -> list[int]:
        parts = tuple(row.module.split("."))
        return [first_seen.setdefault(parts[: end + 1], len(first_seen)) for end in range(len(parts))]

    return sorted(rows, key=position)
