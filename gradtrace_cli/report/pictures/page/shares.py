"""A module's share of the gradient: of the source's with --from, and otherwise of all the parameters'."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from gradtrace_cli.model.trace import norm_or_zero
from gradtrace_cli.report.pictures.folding.selection import Selection
from gradtrace_cli.report.pictures.page.colouring import Colouring, Part
from gradtrace_cli.report.pictures.page.listing import Json
from gradtrace_cli.report.text import number, percent


def share_colouring(selection: Selection, source: str) -> Colouring:
    return _OfSource(selection, source) if selection.shares else _OfParameters(selection)


class _Share(Colouring):
    name, label, washes = "share", "Share", False

    @staticmethod
    def _tint(share: float, of_what: str) -> Json:
        details = [("share", f"{percent(share)} {of_what}")]
        return {"text": percent(share), "amount": round(min(abs(share), 1.0), 4), "details": details}


class _OfSource(_Share):
    def __init__(self, selection: Selection, source: str) -> None:
        self._selection, self._source = selection, source
        self.key = f"Every percentage is of the gradient of {source}: how much of it passes through that box or line."
        self.caption = f"How much of the gradient of {source} passes through each module."

    def tint(self, part: Part) -> Json | None:
        selection, trace, members = self._selection, self._selection.trace, set(part.nodes)
        if not members or self._is_entered_again(members):
            return None
        inputs = (edge for node in part.nodes for edge in selection.inputs(node))
        entering = [edge for edge in inputs if trace.tensors[trace.edges[edge].tensor].node not in members]
        share = sum(selection.shares[edge] for edge in entering)
        return self._tint(share, f"of the gradient of {self._source} passes through")

    def _is_entered_again(self, members: set[int]) -> bool:
        """A path through two calls of one module would be counted twice."""
        selection, trace = self._selection, self._selection.trace
        first, last = bisect_left(selection.nodes, min(members)), bisect_right(selection.nodes, max(members))
        downstream: set[int] = set()  # of the members, and outside them
        for node in selection.nodes[first:last]:
            makers = {trace.tensors[trace.edges[edge].tensor].node for edge in selection.inputs(node)}
            if node in members and not makers.isdisjoint(downstream):
                return True
            if node not in members and not (makers.isdisjoint(members) and makers.isdisjoint(downstream)):
                downstream.add(node)
        return False


class _OfParameters(_Share):
    """Squared norms add up, so the shares of separate modules do."""

    def __init__(self, selection: Selection) -> None:
        self._trace = trace = selection.trace
        self._parameters = set(trace.names.parameters.values())
        self._whole = self._norm(self._parameters)
        self._has_shares = 0 < self._whole < math.inf
        badges = "Badges: a box's own parameters' share of the squared gradient norm of all parameters."
        lines = "(%) on a line: its share of the sum Σ that it joins."
        self.key = " ".join([badges] * self._has_shares + [lines] * (selection.source is None))
        self.caption = "Each module's share of the squared gradient norm of all parameters."

    def tint(self, part: Part) -> Json | None:
        own = self._parameters.intersection(part.leaves)
        if not self._has_shares or all(self._trace.tensors[tensor].grad is None for tensor in own):
            return None
        norm = self._norm(own)
        of_what = f"of all parameters' squared norm: its own have ‖{number(norm)}‖ of ‖{number(self._whole)}‖"
        return self._tint((norm / self._whole) ** 2, of_what)

    def _norm(self, tensors: Iterable[int]) -> float:
        return math.hypot(*(norm_or_zero(self._trace.tensors[tensor].grad) for tensor in tensors))
