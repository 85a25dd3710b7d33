"""Runs one backward pass with a hook on every node, and keeps each edge's gradient as numbers."""

from __future__ import annotations

import functools
import itertools
import threading
from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.gradients.editing import edit_results
from gradtrace_cli.capture.gradients.interrupts import interruptible
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.records import HOOKED_KEY
from gradtrace_cli.model import operations
from gradtrace_cli.model.collector import collector_paused
from gradtrace_cli.model.edits import EditPlan
from gradtrace_cli.model.reporting import Progress, no_progress
from gradtrace_cli.model.trace import Grad, Node
from gradtrace_cli.numerics.statistics import SMALL, Meter, are_dense, is_small
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.nodes import NodeHooks
from gradtrace_cli.torch_compat.tensors import (
    AccumulateGrad,
    Gradients,
    Root,
    base_of,
    current_node,
    current_task,
    has_tensor_hooks,
    storage_key,
    version_of,
)

# A junction's branches are held until it runs. For a large weight with many uses that could be any amount.
HELD_BYTES = 256 << 20
_ALWAYS_HELD = 4  # branches, whatever their size
_BLOCK = 256  # small branches that are stacked into one tensor
_NODES_PER_PROGRESS = 16


# The gradient that one use sends to a tensor: the edge, the gradient, its version if that is guarded, and what the
# meter kept of it. It is a bare tuple since one is made for every edge.
_Branch = tuple[int, Tensor, int | None, Tensor]


class Recorder:
    """The hooks on a graph's nodes for one backward pass. They write each gradient's numbers into the trace."""

    def __init__(
        self,
        graph: LiveGraph,
        scale: float = 1.0,
        edits: EditPlan | None = None,
        keep_tensors: Collection[int] = (),
        keep_edges: Collection[int] = (),
        progress: Progress = no_progress,
    ) -> None:
        self.graph, self.trace, self.scale = graph, graph.trace, scale
        self.meter = Meter(scale)
        self.tensor_gradients: dict[int, Tensor] = {}  # those in `keep_tensors`
        self.edge_gradients: dict[int, Tensor] = {}
        self.known_totals: dict[int, Tensor] = {}  # from an earlier pass; their branches need not be held
        self.unheld: set[int] = set()  # junctions that were too large to hold, and so have no cosines
        self.ran = bytearray(len(graph.nodes))
        self.after_node: Sequence[Callable[[int, Gradients, Gradients], None]] = ()
        self.may_have_hooks = True  # False only if it is known that the user has registered none
        self.is_last_pass = False  # the program is about to be stopped, and the graph freed
        self.only_leaves = False  # no other gradient will be read
        # Set once a backward call is nested in this one. Other devices' threads go on with this one meanwhile.
        self.outer_task: int | None = None
        self._edits = edits or {}
        self._progress = progress
        self._keep_tensors, self._keep_edges = keep_tensors, keep_edges
        self._branches: dict[int, list[_Branch]] = {}
        self._blocks: dict[int, list[tuple[array[int], Tensor]]] = {}  # earlier branches, stacked
        self._guards_gradients = True  # against the user's code, by copying them or noting their versions
        self._seeds: dict[int, Tensor] = {}
        self._incoming: dict[int, Gradients] = {}  # by custom node that is running: what it was given
        self._lock = threading.Lock()  # the engine runs each device's nodes on a thread of its own

    def run(self, backward: Callable[[], Any], call: BackwardCall) -> Any:
        """`backward` runs `call`, or a call that leads into it, as GradScaler's does."""
        self.trace.edits.clear()
        self._earlier = {tensor: self.trace.tensors[tensor].grad for tensor in self.known_totals}
        self._seeds = {root: seed for root, seed in zip(self.trace.roots, call.seeds, strict=False) if seed is not None}
        self._guards_gradients = self._may_be_overwritten(call)
        hooks = NodeHooks(last_pass=self.is_last_pass and not self._guards_gradients)
        with collector_paused(), interruptible(self.trace) as self._check_interrupt:
            with hooks.adding():
                self._hook_graph()
            try:
                result = backward()
                self._record_returned(call.inputs, result or ())
                return result
            finally:
                hooks.remove()
                self._branches.clear()
                self._blocks.clear()
                self.meter.finish()
                self._drop_idle_adjustments()

    def _may_be_overwritten(self, call: BackwardCall) -> bool:
        """The user's code, in a hook or a custom backward, may write to a gradient that is being held."""
        runs_user_code = self.may_have_hooks or call.create_graph or self.graph.has_custom_nodes
        outlives_pass = bool(self._keep_tensors or self._keep_edges or self.known_totals)
        return runs_user_code or outlives_pass

    def _hook_graph(self) -> None:
        for node, row in zip(self.graph.nodes, self.trace.nodes, strict=False):
            if type(node) is AccumulateGrad:
                self._guards_gradients |= node.register_prehook(self._before_leaf) or has_tensor_hooks(node.variable)
            elif row.custom:
                node.register_prehook(self._before_custom)
        # With one thread, no edits and none of the user's code, there is nothing to do but record.
        if self._guards_gradients or self._edits or not self.graph.is_on_cpu:
            self._hook_nodes(self._after_node)
        elif not self.only_leaves:
            self._hook_nodes(self._record)

    def _record_returned(self, inputs: Sequence[Root], gradients: Gradients) -> None:
        """The nodes of the tensors that autograd.grad is asked for do not run, so no hook has seen their gradients."""
        for asked, gradient in zip(inputs, gradients, strict=False):
            tensor = self.graph.find(asked)
            node = None if tensor is None else self.trace.tensors[tensor].node
            if tensor is not None and node is not None and not self.ran[node]:
                with torch.no_grad():
                    self._arrive(tensor, gradient, node)

    def _hook_nodes(self, hook: Callable[[Gradients, Gradients], Gradients | None]) -> None:
        for node in self.graph.nodes:
            if type(node) is not AccumulateGrad:
                node.register_hook(hook)

    def _before_leaf(self, gradients: Gradients) -> None:
        if self.outer_task is None or self.outer_task == current_task():
            index = self.graph.index[id(current_node())]
            with self._lock, torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                self.ran[index] = True
                self._arrive(self.graph.first_tensor[index], gradients[0], index)

    def _before_custom(self, gradients: Gradients) -> None:
        """A custom backward may store its result over the gradient that it is given, so that is read first."""
        if self.outer_task is None or self.outer_task == current_task():
            index = self.graph.index[id(current_node())]
            with self._lock, torch.no_grad():
                for made, total in enumerate(gradients, self.graph.first_tensor[index]):
                    self._arrive(made, total, index)
                if self.after_node:
                    self._incoming[index] = [None if total is None else total.clone() for total in gradients]

    def _after_node(self, results: Gradients, gradients: Gradients) -> Gradients | None:
        if self.outer_task is not None and self.outer_task != current_task():
            return None
        self._check_interrupt()
        with self._lock:
            if self._edits:
                index = self.graph.index[id(current_node())]
                results, done = edit_results(self.trace, self._edits, index, results, self.scale, self._measured)
                self.trace.edits += done
            if torch.is_grad_enabled():  # under create_graph
                with torch.no_grad():
                    self._record(results, gradients)
            else:
                self._record(results, gradients)
        return results if self._edits else None

    def _record(self, results: Gradients, gradients: Gradients) -> None:
        """This runs for every node, so the usual case, a tensor with one use, is written out here."""
        graph, tensors, edges, waiting = self.graph, self.trace.tensors, self.trace.edges, self._branches
        index, guarding = graph.index[id(current_node())], self._guards_gradients
        self.ran[index] = True
        if index % _NODES_PER_PROGRESS == 0:
            self._progress("Running backward", len(self.ran) - index, len(self.ran))
        # What came in: the whole gradient of each tensor that the node made.
        made, total, kept, node = graph.first_tensor[index] - 1, None, None, self.trace.nodes[index]
        for total in () if node.custom else gradients:
            made += 1
            branches = waiting.get(made, ())
            if not guarding and len(branches) == 1 and branches[0][1] is total:
                del waiting[made]
                edge, kept = edges[branches[0][0]], total
                tensors[made].grad, edge.cosine = edge.grad, 1.0
            else:
                kept = self._arrive(made, total, index)
        # What goes out: a branch for each tensor that the node used. Often that is just what came in.
        arrived = tensors[made].grad
        for number in range(graph.first_edge[index], graph.first_edge[index + 1]):
            edge = edges[number]
            result = results[edge.slot]
            if result is None:
                continue
            if result is total and kept is not None:
                edge.grad, copy = arrived, kept
            elif result.numel() > SMALL and arrived and self._only_rearranged(node, result, total):
                edge.grad, copy = self.meter.reshaped(arrived, tuple(result.shape)), result
            else:
                used = tensors[edge.tensor]
                edge.grad, copy = self.meter.measure(result, (used.shape, used.dtype, used.device), guarding)
            if guarding:
                self._hold(edge.tensor, (number, result, version_of(result), copy))
            elif edge.tensor in waiting or self.unheld:
                self._hold(edge.tensor, (number, result, None, copy))
            else:
                waiting[edge.tensor] = [(number, result, None, copy)]
        if node.custom:
            gradients = self._incoming.pop(index, gradients)
        for see_node in self.after_node:
            see_node(index, results, gradients)

    def _only_rearranged(self, node: Node, result: Tensor, gradient: Tensor | None) -> bool:
        """Whether a large result is a view of the gradient that came in, and so has the same norm."""
        if gradient is None or self.meter.sketching:
            return False
        if node.custom or node.op not in operations.REARRANGEMENTS or result.layout is not torch.strided:
            return False
        return base_of(result) is not None and storage_key(result) == storage_key(gradient)

    def _hold(self, tensor: int, branch: _Branch) -> None:
        """Keeps a branch until the tensor's whole gradient has come, with which it is then compared."""
        edge, gradient, _, copy = branch
        if edge in self._keep_edges:
            self.edge_gradients[edge] = gradient.detach().clone()
        if tensor in self.known_totals:
            self.meter.align([self.trace.edges[edge]], [copy], self.known_totals[tensor], self._earlier[tensor])
            return
        branches = self._branches.get(tensor)
        if branches is None:
            if tensor not in self.unheld:
                self._branches[tensor] = [branch]
            return
        branches.append(branch)
        if len(branches) > (_BLOCK + 1 if gradient.numel() <= SMALL else _ALWAYS_HELD):
            self._limit(tensor, branches)

    def _limit(self, tensor: int, branches: list[_Branch]) -> None:
        _, gradient, _, copy = branches[-1]
        count, size = len(branches), gradient.numel()
        if size > SMALL and count * size * gradient.element_size() > HELD_BYTES:
            self.unheld.add(tensor)
            del self._branches[tensor]
        elif count > _BLOCK + 1 and is_small(copy) and are_dense(held for _, _, _, held in branches):
            # A small tensor's bookkeeping outweighs its values, and an RNN's weight has a branch for every step.
            edges, _, _, copies = zip(*branches[:_BLOCK], strict=True)
            self._blocks.setdefault(tensor, []).append((array("q", edges), torch.stack(copies)))
            del branches[:_BLOCK]

    def _arrive(self, index: int, total: Tensor | None, node: int) -> Tensor | None:
        """Record a tensor's whole gradient, after its hooks. Gives what the meter kept of it."""
        branches = self._branches.pop(index, ())
        if total is None:
            return None
        tensor, edges = self.trace.tensors[index], self.trace.edges
        if self._keep_tensors:
            self.keep(index, total)
        hooked = self._has_hooks(node)
        if len(branches) == 1 and not hooked:
            number, gradient, version, copy = branches[0]
            if gradient is total and version in (None, version_of(total)):
                tensor.grad = edges[number].grad
                edges[number].cosine = 1.0  # even at a junction, if the other uses sent nothing
                return copy
            hooked = index not in self._seeds  # only a seed or a hook makes the whole differ from its one part
        tensor.grad, kept = self.meter.measure(total)
        blocks = self._blocks.pop(index, [])
        intact = _intact(branches) if self._guards_gradients else branches
        is_sum = not self._guards_gradients and index not in self._seeds
        owners, copies = [edges[edge] for edge, _, _, _ in intact], [copy for _, _, _, copy in intact]
        self.meter.align(owners, copies, kept, tensor.grad, is_sum)
        for numbers, block in blocks:
            self.meter.align_rows([edges[number] for number in numbers], block, kept)
        if hooked and branches and len(intact) == len(branches):
            self._record_adjustment(index, total, [block for _, block in blocks], copies)
        return kept

    def _record_adjustment(self, index: int, total: Tensor, blocks: list[Tensor], latest: list[Tensor]) -> None:
        """What the user's hooks did to a gradient: the difference between the whole and the sum of its parts."""
        seed = [self._seeds[index]] if index in self._seeds else []
        earlier = (part for block in blocks for part in block.unbind())
        summed = functools.reduce(add_gradients, itertools.chain(seed, earlier, latest))
        tensor = self.trace.tensors[index]
        tensor.summed = self.meter.measure(summed)[0]
        tensor.adjustment = self.meter.measure(add_gradients(total, -summed))[0]

    def keep(self, tensor: int, gradient: Tensor) -> None:
        if tensor in self._keep_tensors:
            self.tensor_gradients[tensor] = gradient.detach().clone()

    def _has_hooks(self, index: int) -> bool:
        node = self.graph.nodes[index]
        if type(node) is AccumulateGrad:
            return has_tensor_hooks(node.variable)
        return HOOKED_KEY in node.metadata

    def _measured(self, gradient: Tensor | None) -> Grad | None:
        return None if gradient is None else self.meter.measure(gradient.detach())[0]

    def _drop_idle_adjustments(self) -> None:
        """Most hooks only look."""
        for tensor in self.trace.tensors:
            if tensor.adjustment is None or tensor.summed is None:
                continue
            if tensor.adjustment.norm == 0 or _are_nonfinite_alike(tensor.summed, tensor.grad):
                tensor.adjustment = tensor.summed = None


def _intact(branches: Sequence[_Branch]) -> list[_Branch]:
    """A large branch is not copied, and a hook may have written to its buffer since."""
    return [
        (edge, gradient, version, copy)
        for edge, gradient, version, copy in branches
        if gradient is not copy or version == version_of(gradient)
    ]


def _are_nonfinite_alike(summed: Grad, whole: Grad | None) -> bool:
    """Their difference is then NaN, although no hook need have changed anything."""
    return whole is not None and not summed.finite and (whole.nans, whole.infs) == (summed.nans, summed.infs)


def add_gradients(first: Tensor, second: Tensor) -> Tensor:
    """A sparse tensor can be added to a dense one, but not the other way round."""
    return second + first if first.is_sparse else first + second
