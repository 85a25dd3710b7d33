"""The conserved share of every edge: its gradient times the tangent that the source's gradient gives its tensor.

With G the gradient at the source, that product over <G, G> equals the summed share of all paths through the edge.
A node that no tangent can pass is "blocked", as is all that follows it. There, extra backward passes find the shares.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from gradtrace_cli.capture.gradients.interrupts import interruptible
from gradtrace_cli.model.corridor import corridor
from gradtrace_cli.model.trace import norm_or_zero
from gradtrace_cli.numerics.arithmetic import Pending, pending_norm, pending_product, read
from gradtrace_cli.numerics.statistics import measure
from gradtrace_cli.queries.inquiry import EdgeShares
from gradtrace_cli.replay.edge_gradients import EdgeGradients, implied_edges
from gradtrace_cli.replay.factors import Factors
from gradtrace_cli.replay.low_rank import LowRankGradient, Product, low_rank_products, settled_norms
from gradtrace_cli.replay.memory import check_flow_fits
from gradtrace_cli.replay.passes import CHECK_MARGIN, Passes, plus
from gradtrace_cli.replay.tangents import Tangents
from gradtrace_cli.torch_compat.nodes import NodeHooks, checkpoints_rereadable
from gradtrace_cli.torch_compat.tensors import Gradients

_PARTS_ALONE = (
    "Warning: {} came from backward passes that carry a part of the gradient alone. Something here is not linear, "
    "and treats a part differently from the whole, so these need not add up."
)


class _Finished(Exception):
    """Ends a backward pass that was started only so that the tangents could be pushed inside it."""


class Shares:
    """Finds the share of a gradient that passes each edge between some sources and the roots."""

    def __init__(self, passes: Passes, sources: list[int]) -> None:
        self._passes, self._trace = passes, passes.graph.trace
        self._between = corridor(self._trace, sources, self._trace.roots)
        self.tolerance = CHECK_MARGIN * passes.tolerance(self._between)
        self._shares: dict[int, float] = {}
        # Shares that are not yet filled in, since reading them from a device would wait for it.
        self._unread: dict[int, Pending] = {}  # by edge: its gradient times its tangent
        self._unsummed: list[int] = []  # the edges that take all that enters the node before them
        self._obstacles: Counter[str] = Counter()  # what no tangent could pass, by name
        self.norm = 0.0  # of all the sources' gradients together
        self._wanted: Collection[int] = ()  # the tensors of `tangents_at`
        self._kept: dict[int, Tensor | None] = {}  # the tangents of those

    def find(self) -> EdgeShares:
        if self._prepare(low_rank_products(self._passes, self._between)) and self._between.nodes:
            self._resolve_by_passes(self._inside_a_pass())
            self._check_conserved()
        return EdgeShares(self._between, self.norm / self._passes.scale, self._shares, self._share_through)

    def tangents_at(self, tensors: Collection[int]) -> dict[int, Tensor | None]:
        """The tangents of some tensors, for a caller that wants them in place of `find`.

        A tangent goes with the gradient before its tensor's hooks, and `as_share` makes a share of their product.
        None is zero, and a tensor that is blocked is left out.
        """
        self._kept = dict.fromkeys(set(tensors) - self._between.tensors)
        self._wanted = tensors
        if self._prepare({}) and not self._inside_a_pass() and self._shares:
            self._check_conserved()
        return self._kept

    @property
    def obstacles(self) -> str:
        """What no tangent could pass."""
        return ", ".join(self._obstacles)

    def _prepare(self, low_rank_uses: Mapping[int, list[Product]]) -> bool:
        """Finds the sources' gradients, and gives whether they have shares."""
        self._passes.check_replayable(self._between)
        self._run_backward(low_rank_uses)
        if math.isnan(self.norm):  # neither the factors of a gradient nor `norm_of` tell inf from NaN
            if low_rank_uses:
                self._run_backward({})
            self.norm = sum(norm_or_zero(measure(whole)) for whole in self.wholes.values())
        if not 0 < self.norm < math.inf:
            return False
        # Near a norm of 1 the tangent is safe from underflow. Dividing copies, so it is skipped where it can be.
        self._unit = 1.0 if 1e-6 < self.norm < 1e6 and self.tolerance < 1e-3 else self.norm
        self._factors = Factors(self._passes, self._gradients, self.tolerance)
        return True

    def _run_backward(self, low_rank_uses: Mapping[int, list[Product]]) -> None:
        """A source that is in `low_rank_uses` has its gradient in `_low_rank`, and None in `wholes`."""
        passes, between = self._passes, self._between
        implied = implied_edges(passes, between)
        products = [product for found in low_rank_uses.values() for product in found]
        check_flow_fits(self._trace, between, implied.union(*(product.edges for product in products)))
        sources = [source for source in between.sources if source in between.tensors]
        asked = [
            *(source for source in sources if source not in low_rank_uses),
            *(product.output for product in products),
        ]
        self._gradients = EdgeGradients(passes, between, asked, implied)
        found = self._gradients.by_tensor
        self.wholes = {source: passes.masked(source, found.get(source)) for source in sources}
        self._low_rank = self._low_rank_gradients(low_rank_uses)
        norms = [pending_norm(whole) for whole in self.wholes.values() if whole is not None]
        self.norm = math.hypot(*read([*norms, *settled_norms(self._low_rank.values())]))

    def _low_rank_gradients(self, uses_by_source: Mapping[int, list[Product]]) -> dict[int, LowRankGradient]:
        """Of those sources that any gradient reached."""
        found = {}
        for source, uses in uses_by_source.items():
            of_outputs = [self._gradients.by_tensor[use.output] for use in uses]
            if any(gradient is not None for gradient in of_outputs):
                found[source] = LowRankGradient(self._passes.graph.leaf(source), uses, of_outputs)
        return found

    def _inside_a_pass(self) -> list[int]:
        """Pushes inside a backward pass, where nodes skip needless gradients and a checkpoint is rerun only once."""
        if not self._between.nodes:  # the source is the root
            return self._push_forward()
        blocked: list[int] = []

        def hook(*_: object) -> None:
            blocked.extend(self._push_forward())
            raise _Finished

        with interruptible(self._trace) as self._check_interrupt, checkpoints_rereadable() as self._free_saved:
            hooks = NodeHooks()
            try:
                with hooks.adding():
                    self._passes.graph.nodes[self._between.nodes[-1]].register_prehook(hook)
                with suppress(_Finished):
                    self._passes.gradients(list(self.wholes))
            finally:
                hooks.remove()
        return blocked

    def _push_forward(self) -> list[int]:
        """Gives the blocked nodes."""
        trace, between = self._trace, self._between
        pusher = Tangents(self._passes)
        tangents: dict[int, Tensor | None] = {}  # None is zero; a tensor that is missing is blocked
        uses_left = Counter(trace.edges[edge].tensor for edge in between.edges)
        blocked = [trace.tensors[source].node or 0 for source in self.wholes if not self._start(source, tangents)]
        for done, node in enumerate(between.nodes):
            self._check_interrupt()
            self._passes.progress("Following the flow", done, len(between.nodes))
            edges = [edge for edge in trace.inputs[node] if edge in between.edges]
            outputs = [tensor for tensor in trace.outputs[node] if tensor in between.tensors]
            entered = self._enter(node, edges, tangents, uses_left)
            pushed = None if entered is None else self._through_node(pusher, node, outputs, *entered)
            del entered  # or the tangents that went into this node would be held during the next
            if pushed is None or not self._arrive(outputs, pushed, tangents):
                blocked.append(node)
                for tensor in outputs:  # a source that lies after another already has a tangent of its own
                    tangents.pop(tensor, None)
                    self._kept.pop(tensor, None)
            self._free_saved()
        self._fill_in_shares()
        return blocked

    def _fill_in_shares(self, also: Sequence[Pending] = ()) -> list[float]:
        """Gives the values of `also`, which are read with the same wait."""
        trace, values = self._trace, read([*also, *self._unread.values()])
        self._shares.update(zip(self._unread, map(self.as_share, values[len(also) :]), strict=True))
        for edge in self._unsummed:
            self._shares[edge] = self._entering(trace.tensors[trace.edges[edge].tensor].node or 0)
        self._unread, self._unsummed = {}, []
        return values[: len(also)]

    def _enter(
        self, node: int, edges: list[int], tangents: dict[int, Tensor | None], uses_left: Counter[int]
    ) -> tuple[dict[int, Tensor], list[Pending]] | None:
        """Finds the shares of the edges into a node, and lets go of each tangent at its last use.

        Gives the tangents that arrive by edge, and for a doubtful node the norms of each edge's gradient and tangent,
        in turn. Gives None if any of its inputs is blocked.
        """
        trace, gradients = self._trace, self._gradients
        arriving, norms, is_blocked = {}, [], False
        for edge in edges:
            tensor = trace.edges[edge].tensor
            if tensor not in tangents:
                is_blocked = True
                continue
            tangent, gradient = tangents[tensor], gradients.by_edge.pop(edge, None)
            if tangent is not None and gradient is not None:
                if node in gradients.into_doubtful:
                    norms += [pending_norm(gradient), pending_norm(tangent)]
                arriving[edge] = self._factors.past_edits(edge, tangent, gradient)
            if tangent is not None and edge in gradients.unheld:
                arriving[edge] = tangent
                self._unsummed.append(edge)
            elif edge not in self._shares:  # those of a low-rank weight are known from the start
                self._unread[edge] = _product(gradient, tangent)
            self._shares.setdefault(edge, math.nan)
            uses_left[tensor] -= 1
            if not uses_left[tensor]:
                del tangents[tensor]
        return None if is_blocked else (arriving, norms)

    def _start(self, source: int, tangents: dict[int, Tensor | None]) -> bool:
        if source in self._low_rank:  # its tangent starts at the results of its products
            for product, gradient, started in self._low_rank[source].uses(self._in_units):
                self._unread.update(dict.fromkeys(product.edges, _product(gradient, started)))
                self._shares.update(dict.fromkeys(product.edges, math.nan))
                self._arrive([product.output], [started], tangents)
        whole = self.wholes[source]
        tangent = None if whole is None else self._in_units(whole if whole.is_nested else whole.to_dense())
        return self._arrive([source], [tangent], tangents)

    def _arrive(self, tensors: list[int], pushed: Gradients, tangents: dict[int, Tensor | None]) -> bool:
        if not self._factors.opaque_hooks.isdisjoint(tensors):
            self._obstacles["a hook"] += 1
            return False
        for tensor, tangent in zip(tensors, pushed, strict=True):
            tangents[tensor] = plus(tangents.get(tensor), self._factors.past_hooks(tensor, tangent))
            if tensor in self._wanted:
                self._kept[tensor] = tangents[tensor]
        return True

    def _entering(self, node: int) -> float:
        return sum(self._shares.get(edge, 0.0) for edge in self._trace.inputs[node])

    def as_share(self, product: float) -> float:
        return product / self.norm * (self._unit / self.norm)

    def _through_node(
        self, pusher: Tangents, node: int, outputs: list[int], arriving: dict[int, Tensor], norms: list[Pending]
    ) -> Gradients | None:
        trace = self._trace
        if not arriving:
            return [None] * len(outputs)
        pushed = self._factors.past_nonlinear_node(node, arriving)
        if pushed is None:
            with suppress(Exception):  # a custom backward is the user's code, and may fail in any way on a probe
                pushed = pusher.push(node, arriving, outputs)
        totals = self._gradients.into_doubtful.pop(node, None)
        if pushed is not None and totals is not None:
            leaving = [_product(totals[trace.tensors[t].slot], p) for t, p in zip(outputs, pushed, strict=True)]
            if not self._conserves(node, leaving, norms):
                pushed = None
        if pushed is None:
            self._obstacles[trace.nodes[node].op] += 1
        return pushed

    def _conserves(self, node: int, leaving: list[Pending], norms: list[Pending]) -> bool:
        """Whether as much leaves a node as enters it, on the scale of the gradients and tangents that enter."""
        values = self._fill_in_shares([*norms, *leaving])
        size = sum(values[at] * values[at + 1] for at in range(0, len(norms), 2))
        error = self._entering(node) - sum(map(self.as_share, values[len(norms) :]))
        return abs(error) <= self.tolerance * self.as_share(size)

    def _resolve_by_passes(self, blocked: Sequence[int]) -> None:
        """Past a blocked node, an edge's gradient is carried to the source by a backward pass of its own."""
        count = 0
        with self._passes.edits_applied():
            for done, node in enumerate(blocked):
                self._passes.progress("Computing the shares, with one pass for each branch", done, len(blocked))
                count += self._resolve_uses(node)
        names = self.obstacles
        if count and not self._factors.linear:
            self._passes.remarks.add(_PARTS_ALONE.format(f"the shares after {names}"))
        elif count:
            self._passes.remarks.add(
                f"There is no usable double backward for {names}, so the shares after it came from {count:,} extra "
                "backward passes. That is slower, and as exact."
            )

    def _resolve_uses(self, node: int) -> int:
        """Finds the shares of the edges that leave a node, and gives the number of passes that it took.

        The shares into a node equal those out of it, so one use needs no pass.
        """
        trace, count = self._trace, 0
        uses = [edge for tensor in trace.outputs[node] for edge in trace.uses[tensor] if edge in self._between.edges]
        ends_here = any(tensor in trace.roots or tensor in self.wholes for tensor in trace.outputs[node])
        is_conserved = self._factors.linear or not self._gradients.unheld.isdisjoint(uses)
        last = uses.pop() if uses and is_conserved and not ends_here else None
        for edge in uses:
            self._shares[edge] = 0.0
            if (gradient := self._gradients.by_edge.pop(edge, None)) is not None:
                arrived = self._passes.gradients(list(self.wholes), [trace.edges[edge].tensor], [gradient])
                self._shares[edge] = self.share_of_whole(arrived)
                count += 1
        if last is not None:
            self._shares[last] = self._entering(node) - sum(self._shares[edge] for edge in uses)
        return count

    def share_of_whole(self, gradients: Gradients) -> float:
        products = []
        for gradient, (source, whole) in zip(gradients, self.wholes.items(), strict=True):
            if gradient is not None and source in self._low_rank:
                whole = self._low_rank[source].whole()
            if gradient is not None and whole is not None:
                products.append(pending_product(gradient, self._in_units(whole)))
        return self.as_share(sum(read(products)))

    def _in_units(self, tensor: Tensor) -> Tensor:
        """Divides twice by the square root, since the unit can lie outside the range of the tensor's own type."""
        return tensor if self._unit == 1 else tensor / math.sqrt(self._unit) / math.sqrt(self._unit)

    def _share_through(self, nodes: Collection[int]) -> float:
        passes = self._passes
        if not self._factors.linear:
            self._passes.remarks.add(_PARTS_ALONE.format("the shares of modules that a path can enter twice"))

        def block(node: int, results: Gradients, _: Gradients) -> Gradients:
            if node in nodes:
                return tuple(None if result is None else torch.zeros_like(result) for result in results)
            return passes.edited(node, results)

        with passes.hooks({*nodes, *(self._trace.edges[edge].consumer for edge in passes.edits)}, block):
            return 1 - self.share_of_whole(passes.gradients(list(self.wholes)))

    def _check_conserved(self) -> None:
        trace = self._trace
        ends = {trace.tensors[root].node for root in trace.roots}
        if len(ends) == 1 and (end := ends.pop()) is not None:
            arrived = self._entering(end)
            if not abs(arrived - 1) <= min(0.05, self.tolerance * max(1.0, *map(abs, self._shares.values()))):
                self._passes.remarks.add(
                    f"Warning: the shares that reach the root add up to {arrived:.6g} and not 1. Either some "
                    "backward is not linear, or nearly all of the gradient cancels on the way."
                )


def _product(gradient: Tensor | None, tangent: Tensor | None) -> Pending:
    if gradient is None or tangent is None:
        return 0.0
    # A weight that is used once is its own tangent.
    same = gradient.layout is torch.strided and gradient.is_cpu and gradient.is_set_to(tangent)
    return pending_norm(gradient) ** 2 if same else pending_product(gradient, tangent)
