"""Colours each part by the bytes that it holds until backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rich.filesize import decimal

from gradtrace_cli.model.trace import Trace
from gradtrace_cli.pictures.page.colourings.base import Colouring, GraphPart
from gradtrace_cli.pictures.page.listing import Json
from gradtrace_cli.queries.causes import SavedStorage
from gradtrace_cli.report.text import percent


class ByMemory(Colouring):
    """The colouring by the bytes that each part holds until backward."""

    name, label, ink = "memory", "Saved memory", "memory"

    def __init__(self, trace: Trace, storages: Sequence[SavedStorage]) -> None:
        self._trace = trace
        self._held: Counter[int] = Counter()  # by node
        self._spared: Counter[int] = Counter()
        for storage in storages:
            self._held[storage.node] += storage.bytes
            self._spared[storage.node] += storage.spared
        self._total = self._held.total()
        self.caption = f"Saved for backward: {decimal(self._total)} in all, without parameters."
        self.key = f"{self.caption} Each storage counts once, in the box that made it, or else the first to save it."

    def tint(self, part: GraphPart) -> Json | None:
        makers = (self._trace.tensors[leaf].node for leaf in part.leaves)
        nodes = [*part.nodes, *(node for node in makers if node is not None and self._trace.nodes[node].is_leaf)]
        held, spared = sum(self._held[node] for node in nodes), sum(self._spared[node] for node in nodes)
        if not held and not spared:
            return None
        amount = held / self._total if held else 0.0
        details = [("saved", f"{decimal(held)}, {percent(amount)} of all that is saved")]
        if spared:
            details.append(("spared", f"{decimal(spared)}, by checkpoints or hooks"))
        return {"text": decimal(held), "amount": round(amount, 4), "details": details}
