"""The least that torch charges for what a capture needs, with none of gradtrace's own work.

Nothing here is named, built into a trace or judged, and no branch is compared with its total.
"""

import contextlib
from collections import defaultdict
from unittest import mock

import torch
import torch.fx.traceback
from torch.linalg import vector_norm

SMALL = 1024  # elements
BATCH = 1024  # tensors


class PassOn(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Hooks(dict):
    """Unlike a plain dict, it can have a weak reference."""


@contextlib.contextmanager
def forward_seen():
    """An empty call of Python for each operation, which cuts and names need, and for each node, which lines need."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(PassOn())
        if hasattr(torch.autograd.graph, "node_creation_hook"):
            stack.enter_context(torch.autograd.graph.node_creation_hook(lambda node: node.metadata.update(line=0)))
        else:
            stack.enter_context(mock.patch.object(torch.fx.traceback, "format_stack", list))
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        yield


def backward_measured(loss, keep_graph):
    """Reads every node's shapes, and takes each new gradient's norm: small ones in batches, and views not at all.

    Gives the nodes, oldest first. A list is freed from its end, so none of them then frees a long chain of others.
    """
    norms, small = [], defaultdict(list)

    def reduce(batch):
        norms.append(vector_norm(torch.stack(batch).reshape(len(batch), -1), dim=1))
        batch.clear()

    def measure(results, gradients):
        for result in results:
            if result is None or result is gradients[0]:
                continue
            if result.numel() <= SMALL:
                batch = small[result.shape]
                batch.append(result)
                if len(batch) == BATCH:
                    reduce(batch)
            elif gradients[0] is None or result.data_ptr() != gradients[0].data_ptr():
                norms.append(vector_norm(result))

    found, pending, shared = {}, [loss.grad_fn], (Hooks({0: measure}), None)
    # One dict of hooks for all the nodes is the cheapest way to hook them.
    with mock.patch.object(torch.autograd.Function, "_register_hook", staticmethod(lambda *_: shared)):
        while pending:
            node = pending.pop()
            if node is not None and node not in found:
                found[node] = len([made.shape for made in node._input_metadata])
                node.register_hook(measure)
                pending += [child for child, _ in node.next_functions]
    nodes = sorted(found, key=lambda node: node._sequence_nr())
    del found
    loss.backward(retain_graph=keep_graph)
    for batch in filter(None, small.values()):
        reduce(batch)
    return nodes
