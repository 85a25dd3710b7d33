"""The state of a program at one backward call, from which its graph is taken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import FrameType

import torch

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.live_graph import LiveGraph, edge_of, walk_back
from gradtrace_cli.capture.probes.tracing.promotions import Promotions
from gradtrace_cli.capture.records import SCALER_KEY
from gradtrace_cli.capture.session import Session
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, AutogradNode, Root
from gradtrace_cli.torch_compat.wrappers import is_distributed

_PER_RANK = "Gradients are each rank's own, before they are averaged across ranks. A DTensor's norm is of all shards."
_MOST_NODES_AFTER_SCALING = 32  # as in (scaler.scale(first) + scaler.scale(second)) / steps


@dataclass
class PausedProgram:
    """A program at one backward call. With no roots in `call`, it has ended or died."""

    session: Session
    call: BackwardCall
    where: CodePosition
    scope: Scope
    frames: Sequence[FrameType] = ()
    is_model: bool = False  # a bare model, whose loss and backward call are gradtrace's
    root_remark: str | None = None  # how that root was chosen
    scale: float = 1.0  # GradScaler's factor, which the seeds include
    user_call: BackwardCall = field(init=False)

    def __post_init__(self) -> None:
        self.user_call = self.call
        self._look_past_scaler()

    def _look_past_scaler(self) -> None:
        """The root is then the user's own loss, with the same gradient coming into it."""
        found = [_scalings_behind(root) for root in self.call.roots]
        factors = {node.metadata[SCALER_KEY] for nodes in found for node in nodes}
        if not all(found) or len(factors) != 1:
            return
        self.scale = factors.pop()
        # With several scaled terms, one may lie behind another, and starting from each would count it twice.
        if len(found) == len(found[0]) == 1:
            loss = torch.autograd.graph.GradientEdge(*next(pair for pair in found[0][0].next_functions if pair[0]))
            seeds = BackwardCall.for_gradients(self.call.roots, self.call.seeds, [loss]).run()
            self.call = replace(self.call, roots=(loss,), seeds=seeds)

    def loss(self) -> float:
        """The sum of the scalar roots, as `watch` takes it."""
        pairs = zip(self.user_call.roots, self.user_call.seeds, strict=True)
        scalars = [(root, seed) for root, seed in pairs if isinstance(root, torch.Tensor) and root.numel() == 1]
        return sum(root.item().real * (1 if seed is None else seed.item().real) for root, seed in scalars) / self.scale

    def build(self, roots: Sequence[Root], graph: LiveGraph) -> TraceBuilder:
        graph.extend(roots)
        built = TraceBuilder(self.session.forward, graph, roots, self.scope.frozen(), self.frames)
        built.snapshot.storages = self.session.forward.storages
        trace, promotions = built.trace, self.session.probe(Promotions)
        trace.site, trace.about["torch"] = self.where.site, str(torch.__version__)
        trace.remarks = [*self.session.forward.remarks, *(promotions.remarks_about(built) if promotions else ())]
        if is_distributed():
            trace.about.update(rank=str(torch.distributed.get_rank()), ranks=str(torch.distributed.get_world_size()))
            trace.remarks.append(_PER_RANK)
        return built


def _scalings_behind(root: Root) -> list[AutogradNode]:
    """The nodes of GradScaler.scale, if every way back from the root soon meets one."""
    edge, found = edge_of(root), []
    nodes = walk_back(edge[:1] if edge else [], lambda node: SCALER_KEY not in node.metadata)
    for count, (node, _) in enumerate(nodes):
        if count == _MOST_NODES_AFTER_SCALING or type(node) is AccumulateGrad:
            return []
        if SCALER_KEY in node.metadata:
            found.append(node)
    return found
