"""Parameters that get their gradient from a backward call inside a custom Function's backward.

The graph shows no way to them, so without this they would be reported as unreached.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from gradtrace_cli.capture.gradients.arithmetic import cosine_of
from gradtrace_cli.capture.gradients.recorder import Recorder, add_gradients
from gradtrace_cli.capture.gradients.statistics import measure
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.operations import LEAF_NODE
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Edge, Node
from gradtrace_cli.torch_compat.engine import BackwardCall, intercept_backward
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import Gradients, current_node, in_backward


class NestedCalls:
    def __init__(self, snapshot: Snapshot, recorder: Recorder) -> None:
        self._snapshot, self._recorder = snapshot, recorder
        self._hidden: dict[tuple[int, int], Tensor] = {}  # by leaf and by the custom node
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
        recorder, snapshot = self._recorder, self._snapshot
        parent = snapshot.graph.index.get(id(current_node()))
        if recorder.suspended or not in_backward():
            return call.run()

        def before_leaf(gradients: Gradients) -> None:
            leaf, gradient = current_node().variable, gradients[0]
            known = isinstance(leaf, nn.Parameter) or snapshot.find(leaf) is not None
            if gradient is not None and parent is not None and known:
                key = (snapshot.index_of(leaf), parent)
                earlier = self._hidden.get(key)
                self._hidden[key] = gradient.detach().clone() if earlier is None else add_gradients(earlier, gradient)

        inner = LiveGraph.behind(call.roots) if call.accumulate_grad else LiveGraph()
        handles = [inner.gradient_edge(leaf).node.register_prehook(before_leaf) for leaf in inner.leaves.values()]
        recorder.suspended = True
        try:
            return call.run()
        finally:
            recorder.suspended = False
            for handle in handles:
                handle.remove()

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
