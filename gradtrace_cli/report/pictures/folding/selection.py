"""The part of a trace that is drawn, and the places in it that must stay in sight."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from gradtrace_cli.model.corridor import Corridor
from gradtrace_cli.model.trace import Cut, Trace
from gradtrace_cli.report.text import Trouble, trouble_of

_EVERYDAY_CUTS = ("discrete", "copy", "grad_mode")


@dataclass
class Selection:
    trace: Trace
    nodes: list[int]  # operations, in forward order; leaves are drawn where they are used
    edges: set[int]
    source: int | None
    cuts: list[Cut]
    shares: dict[int, float] = field(default_factory=dict)  # by edge: its conserved share of the source's gradient
    troubled: dict[int, list[Trouble]] = field(default_factory=dict)  # by node: the troubles of its edges
    landmarks: dict[int, set[str]] = field(default_factory=dict)  # by node: why it should have a box of its own

    def inputs(self, node: int) -> list[int]:
        return [edge for edge in self.trace.inputs[node] if edge in self.edges]

    def uses(self, tensor: int) -> list[int]:
        return [edge for edge in self.trace.uses[tensor] if edge in self.edges]


def select(trace: Trace, between: Corridor | None = None) -> Selection:
    cuts = [cut for cut in trace.cuts if _matters(trace, cut)]
    if between is None:
        nodes = [index for index, node in enumerate(trace.nodes) if not node.is_leaf]
        selection = Selection(trace, nodes, set(range(len(trace.edges))), None, cuts)
    else:
        source = between.sources[0]
        cuts = [cut for cut in cuts if cut.source in between.tensors or source in cut.upstream]
        selection = Selection(trace, between.nodes, between.edges, source, cuts)
    _find_landmarks(selection)
    return selection


def starved_leaves(trace: Trace, cut: Cut) -> list[int]:
    return [leaf for leaf in cut.upstream if trace.tensors[leaf].grad is None]


def _matters(trace: Trace, cut: Cut) -> bool:
    """Comparisons, copies and no_grad are all over healthy code, so they count only if they starve a leaf."""
    return cut.feeds_root and (cut.kind not in _EVERYDAY_CUTS or bool(starved_leaves(trace, cut)))


def _find_landmarks(selection: Selection) -> None:
    """A zero or a NaN spreads to everything behind it. The landmark is the node where it begins."""
    trace = selection.trace
    landmarks: dict[int, set[str]] = defaultdict(set)
    for node in selection.nodes:
        troubles = [kind for edge in selection.inputs(node) if (kind := trouble_of(trace.edges[edge].grad))]
        if troubles:
            selection.troubled[node] = troubles
            arriving = {trouble_of(trace.edges[e].grad) for tensor in trace.outputs[node] for e in trace.uses[tensor]}
            if "nonfinite" in troubles and "nonfinite" not in arriving:
                landmarks[node].add("nonfinite")
            if "zero" in troubles and arriving != {"zero"}:
                landmarks[node].add("zero")
    for cut in selection.cuts:
        for node in cut.consumers:
            landmarks[node].add("cut")
        if cut.source is not None and (maker := trace.tensors[cut.source].node) is not None:
            landmarks[maker].add("cut")
    for root in trace.roots:
        if (maker := trace.tensors[root].node) is not None:
            landmarks[maker].add("root")
    selection.landmarks = dict(landmarks)
