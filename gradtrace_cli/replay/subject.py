"""A live graph with its names, ready for any question."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.gradients.nested import NestedCalls
from gradtrace_cli.capture.gradients.recorder import Recorder
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.queries.flow import EdgeShares
from gradtrace_cli.queries.paths import PathQuery, Split
from gradtrace_cli.queries.subject import Subject
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.replay.saving import save_gradients
from gradtrace_cli.replay.shares import Shares
from gradtrace_cli.replay.split import split_gradient
from gradtrace_cli.torch_compat.engine import BackwardCall

_UNHELD = (
    "Branches of {} were too many and too large to hold, so they have no shares. `fanin` on the live run has them."
)


class LiveSubject(Subject):
    live = True

    def __init__(self, passes: Passes, snapshot: Snapshot | None = None, disposable: bool = False) -> None:
        """A `disposable` program is about to be stopped, so its `.grad` may be written."""
        super().__init__(passes.graph.trace, snapshot.resolver if snapshot else None)
        self.passes, self.snapshot = passes, snapshot
        self.recorder: Recorder | None = None
        self._disposable = disposable
        self._tensor_gradients: dict[int, Tensor] = {}
        self._edge_gradients: dict[int, Tensor] = {}

    @property
    def has_graph(self) -> bool:
        return any(self.trace.tensors[root].node is not None for root in self.trace.roots)

    def source(self, name: str) -> int:
        tensor = self.resolver.tensor(name)
        made = None if self.snapshot is None else self.snapshot.first_made_from_integer(tensor)
        if made is None:
            return tensor
        self.trace.note(
            f"{name} holds integers, which have no gradient. It stands for {self.trace.name_of(made)}, the first "
            "differentiable tensor made from it."
        )
        return made

    def watch(self, recorder: Recorder, backward: Callable[[], Any], call: BackwardCall) -> Any:
        """Record the trace's gradients while `backward` runs."""
        self.recorder = recorder
        if self.snapshot is None:
            return recorder.run(backward, call)
        session, nested = self.snapshot.session, NestedCalls(self.snapshot, recorder)
        session.on_nested_backward = nested.run
        made_before = self.snapshot.origins.count(None) > len(self.passes.graph.leaves)
        recorder.may_have_hooks = made_before or session.has_seen_hooks
        if recorder.is_last_pass:
            self.snapshot.release_forward()
        try:
            return recorder.run(backward, call)
        finally:
            session.on_nested_backward = None
            nested.add_to_trace()
            if recorder.unheld:
                self.trace.note(self._unheld_note(recorder.unheld))

    def new_recorder(self, tensors: Collection[int] = (), edges: Collection[int] = ()) -> Recorder:
        passes = self.passes
        return Recorder(passes.graph, passes.scale, passes.edits, tensors, edges, passes.progress)

    def record(self, tensors: Collection[int] = (), edges: Collection[int] = (), all_cosines: bool = False) -> None:
        if not self.has_graph:
            return
        if self.recorder is None or tensors or edges:
            recorder = self.new_recorder(tensors, edges)
            self.run_own_backward(recorder, keep_graph=all_cosines)
            self._tensor_gradients, self._edge_gradients = recorder.tensor_gradients, recorder.edge_gradients
        assert self.recorder is not None
        if all_cosines and self.recorder.unheld:
            unheld, recorder = list(self.recorder.unheld), self.new_recorder()
            self.trace.remarks.remove(self._unheld_note(self.recorder.unheld))
            with (
                self._replaying(),
                self.passes.hooks(
                    {self.trace.edges[e].consumer for e in self.passes.edits}, lambda n, r, _: self.passes.edited(n, r)
                ),
            ):
                totals = zip(unheld, self.passes.gradients(unheld), strict=True)
                recorder.known_totals = {tensor: total for tensor, total in totals if total is not None}
            self.run_own_backward(recorder)

    def run_own_backward(self, recorder: Recorder, keep_graph: bool = False) -> None:
        graph = self.passes.graph
        call = replace(self.passes.call(list(graph.leaves.values())), keep_graph=keep_graph or not self._disposable)
        # A custom Function may run a backward of its own, which autograd.grad forbids. Under DDP, though, writing
        # to .grad starts an all-reduce that a rank with an unused parameter never joins.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self._disposable and self.recorder is None and not distributed and any(n.custom for n in self.trace.nodes):
            call = replace(call, inputs=(), accumulate_grad=True)
            for leaf in graph.leaves.values():
                graph.leaf(leaf).grad = None
        recorder.is_last_pass = not call.keep_graph
        with self._replaying():
            self.watch(recorder, call.run, call)

    def gradient(self, tensor: int) -> Tensor | None:
        self.record(tensors=[tensor])
        return self._tensor_gradients.get(tensor)

    def save(self, path: Path, tensors: dict[str, int], edges: dict[str, int]) -> None:
        found = {name: self._tensor_gradients.get(tensor) for name, tensor in tensors.items()}
        found.update({name: self._edge_gradients.get(edge) for name, edge in edges.items()})
        save_gradients(path, {name: gradient for name, gradient in found.items() if gradient is not None}, self.trace)

    def split(self, query: PathQuery) -> Split:
        self._refuse_if_sharded("`paths`")
        with self._replaying(), torch.no_grad():
            return split_gradient(self.passes, query)

    def edge_shares(self, sources: list[int]) -> EdgeShares:
        self._refuse_if_sharded("`flow`")
        with self._replaying(), torch.no_grad():
            found = Shares(self.passes, sources).find()

        def share_through(nodes: Collection[int]) -> float:
            with self._replaying():
                return found.share_through(nodes)

        return replace(found, share_through=share_through)

    def _unheld_note(self, tensors: Collection[int]) -> str:
        return _UNHELD.format(", ".join(map(self.trace.name_of, sorted(tensors)[:3])))

    def _refuse_if_sharded(self, command: str) -> None:
        if self.snapshot is not None and self.snapshot.models.sharded:
            raise GradtraceError(
                f"{command} calls each node several times, and FSDP frees a layer's weights as soon as backward has "
                "passed it once. Use `paths --by edge`, `fanin` or `grads`, or run the model unsharded."
            )

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        with retained_grads_kept(() if self._disposable else None):
            try:
                yield
            except RuntimeError as error:
                reason = str(error).strip().splitlines()[0]
                raise TargetError(f"Backward failed: {reason}\n`gradtrace check` names the line.") from error


@contextmanager
def retained_grads_kept(tensors: Sequence[Tensor] | None = None) -> Iterator[None]:
    """Even autograd.grad adds to the `.grad` of a tensor with retain_grad(), and the graph does not list those."""
    if tensors is None:
        tensors = [found for found in gc.get_objects() if type(found) is Tensor and found.retains_grad]
    before = [tensor.grad for tensor in tensors]
    try:
        yield
    finally:
        for tensor, gradient in zip(tensors, before, strict=True):
            tensor.grad = gradient
