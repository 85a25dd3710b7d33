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
    base_of,
    current_node,
    current_task,
    has_tensor_hooks,
    storage_key,
    version_of,
)

# A junction's branches are held until it runs. For a large weight with many uses that could be any amount.
HELD_BYTES = 256 << 20
_ALWAYS_HELD = 4
_BLOCK = 256


# An edge, its gradient, that tensor's version, and what the meter kept of it.
_Branch = tuple[int, Tensor, int | None, Tensor]


class Recorder:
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
        self._wary = True
        self._seeds: dict[int, Tensor] = {}
        self._lock = threading.Lock()  # the engine runs each device's nodes on a thread of its own

    def run(self, backward: Callable[[], Any], call: BackwardCall) -> Any:
        """`backward` runs `call`, or a call that leads into it, as GradScaler's does."""
        graph = self.graph
        self.trace.edits.clear()
        self._earlier = {tensor: self.trace.tensors[tensor].grad for tensor in self.known_totals}
        self._seeds = {root: seed for root, seed in zip(self.trace.roots, call.seeds, strict=False) if seed is not None}
        # The user's code, in a hook or a custom backward, may write to a gradient that is being held.
        self._wary = self.may_have_hooks or call.create_graph or graph.has_custom_nodes
        self._wary |= bool(self._keep_tensors or self._keep_edges or self.known_totals)
        hooks = NodeHooks(last_pass=self.is_last_pass and not self._wary)
        with collector_paused(), interruptible(self.trace) as self._check_interrupt:
            with hooks.adding():
                for node in graph.nodes:
                    if type(node) is AccumulateGrad:
                        self._wary |= node.register_prehook(self._before_leaf) or has_tensor_hooks(node.variable)
                # With one thread, no edits and none of the user's code, there is nothing to do but record.
                if self._wary or self._edits or not graph.is_on_cpu:
                    self._hook_nodes(self._after_node)
                elif not self.only_leaves:
                    self._hook_nodes(self._record)
            try:
                result = backward()
                # The nodes of the tensors that autograd.grad is asked for do not run.
                for asked, gradient in zip(call.inputs, result or (), strict=False):
                    tensor = self.graph.find(asked)
                    node = None if tensor is None else self.trace.tensors[tensor].node
                    if tensor is not None and node is not None and not self.ran[node]:
                        with torch.no_grad():
                            self._arrive(tensor, gradient, node)
                return result
            finally:
                hooks.remove()
                self._branches.clear()
                self._blocks.clear()
                self.meter.finish()
                self._drop_idle_adjustments()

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
        index, wary = graph.index[id(current_node())], self._wary
        self.ran[index] = True
        if not index & 15:
            self._progress("Running backward", len(self.ran) - index, len(self.ran))
        made, total, kept = graph.first_tensor[index] - 1, None, None
        for total in gradients:
            made += 1
            branches = waiting.get(made)
            if not wary and branches is not None and len(branches) == 1 and branches[0][1] is total:
                del waiting[made]
                edge, kept = edges[branches[0][0]], total
                tensors[made].grad, edge.cosine = edge.grad, 1.0
            else:
                kept = self._arrive(made, total, index)
        arrived, node = tensors[made].grad, self.trace.nodes[index]
        for number in range(graph.first_edge[index], graph.first_edge[index + 1]):
            edge = edges[number]
            result = results[edge.slot]
            if result is None:
                continue
            if result is total and kept is not None and not node.custom:
                edge.grad, copy = arrived, kept
            elif result.numel() > SMALL and arrived and self._only_rearranged(node, result, total):
                edge.grad, copy = self.meter.reshaped(arrived, tuple(result.shape)), result
            else:
                used = tensors[edge.tensor]
                edge.grad, copy = self.meter.measure(result, (used.shape, used.dtype, used.device), wary)
            branch = (number, result, version_of(result) if wary else None, copy)
            if wary or edge.tensor in waiting or self.unheld:
                self._hold(edge.tensor, branch)
            else:
                waiting[edge.tensor] = [branch]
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
        if branch[0] in self._keep_edges:
            self.edge_gradients[branch[0]] = branch[1].detach().clone()
        if tensor in self.known_totals:
            self.meter.align(
                [self.trace.edges[branch[0]]], [branch[3]], self.known_totals[tensor], self._earlier[tensor]
            )
            return
        branches = self._branches.get(tensor)
        if branches is None:
            if tensor not in self.unheld:
                self._branches[tensor] = [branch]
            return
        branches.append(branch)
        if len(branches) > _ALWAYS_HELD:
            self._limit(tensor, branches)

    def _limit(self, tensor: int, branches: list[_Branch]) -> None:
        count, size, branch = len(branches), branches[-1][1].numel(), branches[-1]
        if size > SMALL and count * size * branch[1].element_size() > HELD_BYTES:
            self.unheld.add(tensor)
            del self._branches[tensor]
        elif count > _BLOCK + 1 and is_small(branch[3]) and are_dense(held[3] for held in branches):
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
            hooked = index not in self._seeds
        tensor.grad, kept = self.meter.measure(total)
        # A large branch is not copied, and a hook may have written to its buffer since.
        intact = [b for b in branches if b[2] is None or b[1] is not b[3] or b[2] == version_of(b[1])]
        self.meter.align(
            [edges[branch[0]] for branch in intact],
            [branch[3] for branch in intact],
            kept,
            tensor.grad,
            not self._wary and index not in self._seeds,
        )
        blocks = self._blocks.pop(index, [])
        for numbers, block in blocks:
            self.meter.align_rows([edges[number] for number in numbers], block, kept)
        if hooked and branches and len(intact) == len(branches):
            seed = [self._seeds[index]] if index in self._seeds else []
            earlier = (part for _, block in blocks for part in block.unbind())
            summed = functools.reduce(add_gradients, itertools.chain(seed, earlier, (branch[3] for branch in branches)))
            tensor.summed = self.meter.measure(summed)[0]
            tensor.adjustment = self.meter.measure(add_gradients(total, -summed))[0]
        return kept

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
            if tensor.adjustment is not None and tensor.summed is not None:
                unchanged = tensor.grad and (tensor.grad.nans, tensor.grad.infs) == (
                    tensor.summed.nans,
                    tensor.summed.infs,
                )
                if tensor.adjustment.norm == 0 or (unchanged and not tensor.summed.finite):
                    tensor.adjustment = tensor.summed = None


def add_gradients(first: Tensor, second: Tensor) -> Tensor:
    """A sparse tensor can be added to a dense one, but not the other way round."""
    return second + first if first.is_sparse else first + second
