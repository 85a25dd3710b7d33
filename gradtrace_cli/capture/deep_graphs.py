"""Lets a graph of any depth be freed on a small stack.

Once its nodes have had Python wrappers, torch frees a graph recursively, and 50,000 deep overflows 8 MB. So some nodes
also hold their inputs from Python, and those are let go from a loop.
"""

from __future__ import annotations

import random
import threading

from gradtrace_cli.torch_compat.tensors import AutogradNode

INPUTS_KEY = "gradtrace_inputs"
NODES_PER_BREAK = 64  # on average

_chance = random.Random(0)


class _Releasing(threading.local):
    waiting: list[object] | None = None


class _HeldInputs:
    __slots__ = ("_inputs",)
    _releasing = _Releasing()

    def __init__(self, node: AutogradNode) -> None:
        self._inputs = node.next_functions

    def __del__(self) -> None:
        releasing = self._releasing
        if releasing.waiting is not None:
            releasing.waiting.append(self._inputs)
            return
        releasing.waiting = waiting = [self._inputs]
        del self._inputs
        while waiting:
            waiting.pop()
        releasing.waiting = None


def next_gap() -> int:
    """The nodes until the next break. By chance, since every Nth might always fall on a side branch of a loop."""
    return _chance.randrange(1, 2 * NODES_PER_BREAK)


def break_recursion_at(node: AutogradNode) -> None:
    if node is not None and INPUTS_KEY not in node.metadata:
        node.metadata[INPUTS_KEY] = _HeldInputs(node)
