"""The state of a program at one backward call, and the subject that questions about it are put to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import FrameType

import torch
from torch import Tensor

from gradtrace_cli.capture.live_graph import edge_of
from gradtrace_cli.capture.records import SCALER_KEY
from gradtrace_cli.capture.session import Session
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.trace import MOST_NODES
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.replay.subject import LiveSubject
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, AutogradNode, Root, creation_order

_MOST_NODES_AFTER_SCALING = 32  # as in (scaler.scale(first) + scaler.scale(second)) / steps


@dataclass
class PausedProgram:
    """With no roots in `call`, the program has ended or died."""

    session: Session
    call: BackwardCall
    where: CodePosition
    scope: Scope
    frames: Sequence[FrameType] = ()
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
            seeds = BackwardCall(self.call.roots, self.call.seeds, True, False, (loss,), True, False).run()
            self.call = replace(self.call, roots=(loss,), seeds=seeds)

    def snapshot(self, most_nodes: int = MOST_NODES, also: Sequence[Root] = ()) -> Snapshot:
        return Snapshot(self.session, self.call.roots, self.scope, self.frames, also, most_nodes)

    def subject(
        self, snapshot: Snapshot, seeds: Sequence[Tensor | None] | None = None, disposable: bool = False
    ) -> LiveSubject:
        trace = snapshot.trace
        trace.site = self.where.site
        trace.about["torch"] = str(torch.__version__)
        for remark in self.session.remarks:
            trace.note(remark)
        self._note_promotions(snapshot)
        if self.scale != 1:
            trace.note(f"Gradients are shown unscaled: GradScaler multiplied them by {self.scale:g}.")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            trace.about.update(rank=str(torch.distributed.get_rank()), ranks=str(torch.distributed.get_world_size()))
            trace.note("Gradients are each rank's own, before they are averaged across ranks.")
        given = self.call.seeds if seeds is None else seeds
        passes = Passes(
            snapshot.graph, [torch.ones(()) if seed is None else seed.detach() for seed in given], self.scale
        )
        return LiveSubject(passes, snapshot, disposable)

    def _note_promotions(self, snapshot: Snapshot) -> None:
        trace, promotions = snapshot.trace, self.session.observer.wanted.promotions
        promoted = {index: note for index, note in snapshot.records.items() if note in promotions.records}
        if promoted:
            names = ", ".join(list({promotions.records[note]: None for note in promoted.values()}))
            trace.note(f"{names} did not require grad, so gradtrace turned that on.")
        for index, note in promoted.items():
            users = (snapshot.graph.nodes[trace.edges[edge].consumer] for edge in trace.uses[index])
            if any(creation_order(user) < promotions.last_written.get(note, 0) for user in users):
                trace.note(
                    f"{trace.name_of(index)} was changed in place between its uses. Its gradient is the sum over its "
                    "values, as if each change had been made under torch.no_grad()."
                )


def _scalings_behind(root: Root) -> list[AutogradNode]:
    """The nodes of GradScaler.scale, if every way back from the root soon meets one."""
    pending = [edge[0]] if (edge := edge_of(root)) else []
    found: list[AutogradNode] = []
    for _ in range(_MOST_NODES_AFTER_SCALING):
        if not pending:
            return found
        node = pending.pop()
        if SCALER_KEY in node.metadata:
            found.append(node)
        elif type(node) is AccumulateGrad:
            break
        else:
            pending += [child for child, _ in node.next_functions if child is not None]
    return []
