"""A look at the graph behind a loss."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from gradtrace_cli.torch_compat.tensors import AutogradNode, Root

# torch frees nodes that Python has seen by recursion, so a longer chain could overflow the stack.
_MOST_NODES = 8000


def nodes_behind(roots: Sequence[Root]) -> Iterator[AutogradNode]:
    """The nearest first."""
    starts = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    nodes = [node for node in starts if node is not None]
    seen = set(nodes)
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen and len(seen) < _MOST_NODES:
                seen.add(earlier)
                nodes.append(earlier)
