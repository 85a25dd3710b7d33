"""The one owner of a live graph. It keeps it, measures it, lends it to questions, and decides when it may be freed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.gradients.nested import NestedCalls
from gradtrace_cli.capture.gradients.recorder import Recorder
from gradtrace_cli.capture.guard import program_kept
from gradtrace_cli.capture.overwrites import Overwrites, inputs_protected
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.edits import EditPlan
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.model.reporting import Progress, no_progress
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.numerics.arithmetic import norm_of
from gradtrace_cli.numerics.axes import norms_along
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.numerics.statistics import measure
from gradtrace_cli.queries.causes import SampleRequest, SampleShares, SavedStorage, TermGradients
from gradtrace_cli.queries.inquiry import EdgeShares, Inquiry, Split, SplitRequest, WholeGradient, WholeGradients
from gradtrace_cli.queries.picked import Pick, Picked
from gradtrace_cli.replay.elements import picked
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.replay.repeats import FirstPass, custom_nodes, norms_of
from gradtrace_cli.replay.samples import Samples
from gradtrace_cli.replay.saved_memory import SavedMemory
from gradtrace_cli.replay.saving import save_gradients
from gradtrace_cli.replay.shares import Shares
from gradtrace_cli.replay.split import split_gradient
from gradtrace_cli.replay.terms import split_terms
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.features import remarks_on_lost_features
from gradtrace_cli.torch_compat.wrappers import is_distributed

_UNHELD = (
    "Branches of {} were too many and too large to hold, so they have no shares. `fanin` on the live run has them."
)


@dataclass
class HeldGraph:
    """A live autograd graph with its trace, kept so that questions can run passes on it."""

    snapshot: Snapshot
    seeds: Sequence[Tensor]  # one for each root of the trace
    scale: float = 1.0  # GradScaler's factor, which the seeds include
    edits: EditPlan = field(default_factory=dict)
    progress: Progress = no_progress
    disposable: bool = False  # the program is about to be stopped, so its `.grad` may be written
    unusable: str | None = None  # why no further pass can run
    unheld: Collection[int] | None = None  # once it is measured: the junctions that got no cosines
    overwrites: Overwrites = field(default_factory=Overwrites)  # by the program's own pass
    first_passes: dict[str, FirstPass] = field(default_factory=dict)  # for each set of edits

    @property
    def trace(self) -> Trace:
        return self.snapshot.trace

    @property
    def has_graph(self) -> bool:
        return any(self.trace.tensors[root].node is not None for root in self.trace.roots)

    def inquiry(self, one_pass: bool = False) -> LiveInquiry:
        """Each question gets a copy of the trace, so that none can see what another did."""
        if self.disposable:
            return LiveInquiry(self, may_free=one_pass)  # no other question follows
        return LiveInquiry(replace(self, snapshot=self.snapshot.copy()))

    def passes(self) -> Passes:
        if self.unusable is not None:
            raise GradtraceError(self.unusable)
        return Passes(self.snapshot.graph, self.seeds, self.scale, self.edits, self.progress, guard=self._repeating)

    @contextmanager
    def _guarded(self, custom_backwards: AbstractContextManager[object]) -> Iterator[None]:
        with program_kept(self.snapshot.retained), self.overwrites.undone(), custom_backwards:
            yield

    def _repeating(self) -> AbstractContextManager[None]:
        """For passes in which a node may be called any number of times."""
        return self._guarded(inputs_protected())

    def _as_the_program_would(self, is_last: bool = False) -> AbstractContextManager[None]:
        """For a pass in which what a custom backward overwrites stays so until the end, for good or ill."""
        return self._guarded(nullcontext() if is_last else Overwrites().undone_afterwards())

    @property
    def _first_pass(self) -> FirstPass:
        return self.first_passes.setdefault(repr(self.edits), FirstPass())

    @contextmanager
    def checked_to_repeat(self) -> Iterator[None]:
        """Raises at the end if the passes inside cannot be trusted, since the graph no longer gives what it did."""
        is_doubtful = bool(custom_nodes(self.snapshot.graph))
        if is_doubtful and not self._first_pass.has_run:
            self._check_a_pass(self._as_the_program_would)
        yield
        if is_doubtful:
            self._check_a_pass(self._repeating)

    def _check_a_pass(self, guard: Callable[[], AbstractContextManager[None]]) -> None:
        passes, leaves = self.passes(), list(self.snapshot.graph.leaves.values())
        with _failures_explained(), guard(), passes.edits_applied():
            norms = norms_of(leaves, passes.call(leaves).run())
        self._first_pass.check(self.snapshot.graph, {leaf: norm / self.scale for leaf, norm in norms.items()})

    def overflows(self, factor: float) -> bool:
        """Whether a leaf's gradient is not finite when the seeds are multiplied by a factor."""
        # A float16 loss cannot even hold the scale, so its seed is inf.
        seeds = [seed if factor == 1 else seed.nan_to_num() * factor for seed in self.seeds]
        passes = replace(self.passes(), seeds=seeds)
        try:
            if custom_nodes(self.snapshot.graph) and not self._first_pass.has_run:
                self._check_a_pass(self._as_the_program_would)
            gradients = passes.gradients(list(self.snapshot.graph.leaves.values()))
        except (RuntimeError, TargetError):  # the question's own pass will explain it
            return False
        return not all(gradient.to_dense().isfinite().all() for gradient in gradients if gradient is not None)

    def recorder(self, tensors: Collection[int] = (), edges: Collection[int] = ()) -> Recorder:
        recorder = Recorder(self.snapshot.graph, self.scale, self.edits, tensors, edges, self.progress)
        recorder.may_have_hooks = self.snapshot.may_have_hooks
        return recorder

    def measure(self, recorder: Recorder, backward: Callable[[], Any], call: BackwardCall) -> Any:
        """Give the trace its gradients while `backward` runs `call`, which is the program's own."""
        self.first_passes.clear()  # it is what counts, and is never refused
        with self.overwrites.noted() if call.keep_graph else nullcontext():
            return self._record(recorder, backward, call)

    def _record(self, recorder: Recorder, backward: Callable[[], Any], call: BackwardCall) -> Any:
        graph, self.unheld = self.snapshot.graph, recorder.unheld
        with NestedCalls(self.snapshot, recorder):
            result = recorder.run(backward, call)
        if (call.keep_graph or self._first_pass.has_run) and custom_nodes(graph):
            # What a leaf gets from a nested call is not among the results of other passes.
            nested = {edge.tensor for edge in self.trace.edges if edge.slot < 0}
            grads = {leaf: self.trace.tensors[leaf].grad for leaf in graph.leaves.values() if leaf not in nested}
            self._first_pass.check(graph, {leaf: grad.norm for leaf, grad in grads.items() if grad is not None})
        return result

    def measure_alone(self, recorder: Recorder, may_free: bool = False) -> None:
        """The same, in a pass of gradtrace's own."""
        graph, passes = self.snapshot.graph, self.passes()
        leaves = list(graph.leaves.values())
        call = replace(passes.call(leaves), keep_graph=not may_free)
        # A custom Function may run a backward of its own, which autograd.grad forbids. Under DDP, though, writing
        # to .grad starts an all-reduce that a rank with an unused parameter never joins.
        is_first = self.disposable and self.unheld is None
        if is_first and not is_distributed() and any(node.custom for node in self.trace.nodes):
            call = replace(call, inputs=(), accumulate_grad=True)
            for leaf in leaves:
                graph.leaf(leaf).grad = None
        if may_free:
            recorder.is_last_pass = True
            graph.forget_origins()
        with _failures_explained(), self._as_the_program_would(is_last=may_free):
            self._record(recorder, call.run, call)


class LiveInquiry(Inquiry):
    """An inquiry whose graph is still there, so that it can run any pass that a question asks for."""

    live = True

    def __init__(self, held: HeldGraph, may_free: bool = False) -> None:
        super().__init__(held.trace, held.snapshot.look_up)
        self._held, self._may_free = held, may_free
        if held.scale != 1:
            self.remarks.add(f"Gradients are shown unscaled: GradScaler multiplied them by {held.scale:g}.")

    def selection(self, name: str) -> Selection:
        named = self.resolver.selection(name)
        made = self._held.snapshot.made_from_integers.get(named.tensor)
        if made is None:
            return named
        other = self.trace.name_of(made)
        stands_for = f"{name} holds integers, which have no gradient. It stands for"
        if named.axes is None:
            self.remarks.add(f"{stands_for} {other}, the first differentiable tensor made from it.")
            return Selection(made)
        own_shape, shape = (self.trace.tensors[tensor].shape or () for tensor in (named.tensor, made))
        if shape[: len(own_shape)] != own_shape:
            raise GradtraceError(f"{stands_for} {other}, whose shape is {shape} and not {own_shape}. Index that.")
        self.remarks.add(f"{stands_for} the same index of {other}, the first differentiable tensor made from it.")
        return Selection(made, (*named.axes, *map(range, shape[len(own_shape) :])))

    def weight_norm(self, selection: Selection) -> float | None:
        node = self.trace.tensors[selection.tensor].node
        if node is None or not self.trace.nodes[node].is_leaf:
            return None
        weight = self._held.snapshot.graph.leaf(selection.tensor)
        return norm_of(picked(weight.detach(), selection)) if is_plain(weight) else None  # FSDP has freed it

    def name_of(self, tensor: Tensor) -> str:
        return self._held.snapshot.name_of(tensor)

    def measure(
        self, tensors: Collection[int] = (), edges: Collection[int] = (), all_cosines: bool = False
    ) -> WholeGradients:
        held = self._held
        recorder = held.recorder(tensors, edges)
        recorder.only_leaves = self.reads_only_leaves and self._may_free
        if held.has_graph and (held.unheld is None or tensors or edges):
            self._measure_anew(recorder)
        if all_cosines and held.unheld and held.unusable is None:
            self._find_missing_cosines(list(held.unheld))
        elif all_cosines and held.unheld:
            self.remarks.add(_UNHELD.format(", ".join(map(self.trace.name_of, sorted(held.unheld)[:3]))))
        # A pass may have met a backward call inside another, or missed something in this torch.
        for remark in (*self.trace.remarks, *remarks_on_lost_features()):
            self.remarks.add(remark)
        return WholeGradients(recorder.tensor_gradients, recorder.edge_gradients)

    def save(self, path: Path, gradients: Mapping[str, WholeGradient]) -> None:
        found = {name: gradient for name, gradient in gradients.items() if isinstance(gradient, Tensor)}
        save_gradients(path, {name: gradient / self._held.scale for name, gradient in found.items()}, self.remarks)

    def gradients(self, picks: Mapping[str, Pick], save: Path | None = None) -> dict[str, Picked]:
        wanted = {name: pick.selection for name, pick in picks.items() if save or pick.needs_elements}
        elements, scale = self._elements(wanted), self._held.scale
        if save:
            self.save(save, elements)
        found = {}
        for name, pick in picks.items():
            found[name] = Picked(self.trace.tensors[pick.selection.tensor].grad)
            if name in elements and pick.selection.axes is not None:
                found[name].grad = measure(elements[name], scale)
            if name in elements and pick.along is not None:
                found[name].along = (norms_along(elements[name], [pick.along]) / scale).tolist()
        return found

    def whole_gradient(self, name: str) -> Tensor | None:
        gradient = self._elements({name: self.selection(name)}).get(name)
        return None if gradient is None else gradient / self._held.scale

    def _elements(self, selections: Mapping[str, Selection]) -> dict[str, Tensor]:
        """Still scaled. A name that no gradient reaches is left out."""
        wholes = self.measure({selection.tensor for selection in selections.values()}).tensors
        return {
            name: picked(whole, selection)
            for name, selection in selections.items()
            if isinstance(whole := wholes.get(selection.tensor), Tensor)
        }

    def split(self, request: SplitRequest) -> Split:
        with self._replaying("`paths`") as passes:
            return split_gradient(passes, request)

    def edge_shares(self, sources: list[int]) -> EdgeShares:
        with self._replaying("`flow`") as passes:
            return Shares(passes, sources).find()

    def term_gradients(self, terms: Sequence[Sequence[int]], targets: Sequence[int]) -> TermGradients:
        with self._replaying("`split`") as passes:
            return split_terms(passes, self._held.snapshot, terms, targets)

    def sample_shares(self, request: SampleRequest) -> SampleShares:
        with self._replaying("`split`") as passes:
            return Samples(passes, self._held.snapshot, request).find()

    def sequence_first_modules(self) -> set[str]:
        modules = self._held.snapshot.models.modules
        return {path for path, module in modules.items() if vars(module).get("batch_first") is False}

    def saved_storages(self) -> list[SavedStorage]:
        held = self._held
        if held.unusable is not None or not held.snapshot.storages.followed:
            raise GradtraceError(
                held.unusable or "This run did not record what was saved for backward. `gradtrace memory` does."
            )
        return SavedMemory(held.snapshot, self.remarks).find()

    def _measure_anew(self, recorder: Recorder) -> None:
        if not self._held.disposable:
            self._held.snapshot.graph.own_rows()
        self._held.measure_alone(recorder, self._may_free)

    def _find_missing_cosines(self, junctions: list[int]) -> None:
        """With each junction's total known in advance, its branches need not be held."""
        passes, recorder = self._held.passes(), self._held.recorder()
        with _failures_explained(), passes.edits_applied():
            totals = zip(junctions, passes.gradients(junctions), strict=True)
        recorder.known_totals = {tensor: total for tensor, total in totals if total is not None}
        self._measure_anew(recorder)

    @contextmanager
    def _replaying(self, command: str) -> Iterator[Passes]:
        if self._held.snapshot.models.sharded:
            raise GradtraceError(
                f"{command} calls each node several times, and sharding frees a layer's weights once backward has "
                "passed it once. Use `paths --by edge`, `fanin` or `grads`, or run the model unsharded."
            )
        passes = self._held.passes()
        passes.remarks, passes.indexed = self.remarks, self.indexed
        try:
            with self._held.checked_to_repeat(), passes.guard(), torch.no_grad():
                yield passes
        except (RuntimeError, ValueError, AssertionError, AttributeError) as error:  # subclasses raise any of them
            with _failures_explained():  # if a plain pass fails too, the fault is the script's
                passes.gradients(list(passes.graph.leaves.values()))
            reason = str(error).strip().partition("\n")[0]
            message = (
                f"{command} calls each node by itself, which fails for this graph although its backward works "
                f"({reason}). Use `paths --by edge`, `fanin` or `grads`."
            )
            raise GradtraceError(" ".join([message, *remarks_on_lost_features()])) from error
        for remark in remarks_on_lost_features():
            self.remarks.add(remark)
        self.trace.edits = [edit for done in passes.edits_done.values() for edit in done]


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        raise TargetError(f"Backward failed: {reason}\n`gradtrace check` names the line.") from error
