"""Parameters that get their gradient from a backward call inside a custom Function's backward.

The graph shows no way to them, so without this they would be reported as unreached.
"""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradtrace_cli.capture.gradients.recorder import Recorder, add_gradients
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.loop.backward import intercept_backward
from gradtrace_cli.model.operations import LEAF_NODE
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Edge, Node
from gradtrace_cli.numerics.arithmetic import cosine_of
from gradtrace_cli.numerics.statistics import measure
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import Gradients, Root, current_node, current_task, in_backward


def _learns(root: Root) -> bool:
    return not isinstance(root, Tensor) or root.requires_grad


class NestedCalls:
    """A context in which nested backward calls are caught. At its end, the leaves that they reached join the trace."""

    def __init__(self, snapshot: Snapshot, recorder: Recorder) -> None:
        self._snapshot, self._recorder = snapshot, recorder
        self._hidden: dict[tuple[int, int], Tensor] = {}  # by leaf and by the custom node
        self._parents: dict[int, int | None] = {}  # by the engine's number for a nested call: the node that made it
        self._lock = threading.Lock()  # each device's thread may be in a nested call of its own
        # What `.grad` holds afterwards is this pass's alone only if it was empty before.
        graph = snapshot.graph
        self._was_empty = {tensor for tensor in graph.leaves.values() if graph.leaf(tensor).grad is None}

    def __enter__(self) -> None:
        self._patches = Patches()
        intercept_backward(self._patches, self._run)

    def __exit__(self, *error: object) -> None:
        self._patches.close()
        self._add_to_trace()

    def _run(self, call: BackwardCall) -> Any:
        if not in_backward():
            return call.run()
        parent, task = self._calling_node(), None

        def begin(_: Gradients) -> None:
            """The engine numbers a call only as it starts, and its hooks also fire for others that share a node."""
            nonlocal task
            with self._lock:
                is_new = current_task() != self._recorder.outer_task and current_task() not in self._parents
                if task is None and is_new:
                    task = current_task()
                    self._parents[task] = parent

        def before_leaf(gradients: Gradients) -> None:
            if current_task() == task and parent is not None and gradients[0] is not None:
                self._add_hidden(current_node().variable, parent, gradients[0])

        inner = LiveGraph.behind(call.roots) if call.accumulate_grad else LiveGraph()
        starts = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in call.roots if _learns(root)]
        handles = [start.node.register_prehook(begin) for start in starts]
        handles += [inner.gradient_edge(leaf).node.register_prehook(before_leaf) for leaf in inner.leaves.values()]
        try:
            return call.run()
        finally:
            for handle in handles:
                handle.remove()

    def _calling_node(self) -> int | None:
        """The node of the outer graph whose backward is running, however deep the calls are nested."""
        with self._lock:
            if self._recorder.outer_task is None:  # the first nested call can only come from the outer one
                self._recorder.outer_task = current_task()
            if current_task() == self._recorder.outer_task:
                return self._snapshot.graph.index.get(id(current_node()))
            return self._parents.get(current_task())

    def _add_hidden(self, leaf: Tensor, parent: int, gradient: Tensor) -> None:
        with self._lock:
            if isinstance(leaf, nn.Parameter) or self._snapshot.find(leaf) is not None:
                key = (self._snapshot.index_of(leaf), parent)
                earlier = self._hidden.get(key)
                self._hidden[key] = gradient.detach().clone() if earlier is None else add_gradients(earlier, gradient)

    def _add_to_trace(self) -> None:
        snapshot, trace, scale = self._snapshot, self._snapshot.trace, self._recorder.scale
        remarks = trace.remarks = Remarks(trace.remarks)
        totals: dict[int, Tensor] = {}
        for (leaf, _), gradient in self._hidden.items():
            totals[leaf] = add_gradients(totals[leaf], gradient) if leaf in totals else gradient
        for leaf in totals:
            tensor = trace.tensors[leaf]
            if tensor.node is None:
                tensor.node = len(trace.nodes)
                number = max(node.number for node in trace.nodes) + 1
                trace.nodes.append(Node(LEAF_NODE, number, trace.site_of(leaf)))
            elif leaf in self._was_empty and (whole := snapshot.graph.leaf(leaf).grad) is not None:
                totals[leaf] = whole
                for edge in trace.uses[leaf]:
                    trace.edges[edge].cosine = None
            else:
                remarks.add(f"The gradient of {trace.name_of(leaf)} is only the part from a nested backward call.")
            tensor.grad = measure(totals[leaf], scale)
            # Nobody could ask in advance to keep the gradient of a leaf that the graph did not show.
            self._recorder.tensor_gradients[leaf] = totals[leaf].detach()
        for (leaf, parent), gradient in self._hidden.items():
            trace.edges.append(Edge(leaf, parent, -1, measure(gradient, scale), cosine_of(gradient, totals[leaf])))
            remarks.add(f"{trace.nodes[parent].op} runs a backward pass of its own, so it is shown as one node.")
        if totals:
            trace.forget_index()
