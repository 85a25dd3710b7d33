"""Spares `flow` the gradients of weights that multiply only a few rows.

In y = x W, the weight's gradient is G = xᵀ g, where g is the gradient of y. `flow` needs only the tangent x G that it
gives y, and its norm. With few rows, (x xᵀ) g gives the first for much less work and memory, and <g, x G> the square
of the second. A lookup in a table is such a product too, and the uses of a shared weight are just more rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtrace_cli.model.corridor import Corridor
from gradtrace_cli.numerics.arithmetic import MOST_CANCELLING, Pending, pending_norm, pending_product, read
from gradtrace_cli.numerics.axes import row_norms
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.torch_compat.nodes import saved_tensors, saved_value
from gradtrace_cli.torch_compat.tensors import Gradients

# By node: the name under which it saves x, and the slot of W.
_PRODUCTS = {"MmBackward0": ("self", 1), "AddmmBackward0": ("mat1", 2), "EmbeddingBackward0": ("indices", 0)}
_LOOSEST_TOLERANCE = 1e-4  # above that of float32. Narrower types and TF32 have too few digits for squares.
_SAFE_NORMS = (1e-8, 1e8)  # outside these, products of four values may underflow or overflow


@dataclass
class Product:
    """One use of a weight."""

    edges: list[int]  # from the weight to the product, perhaps through a transpose
    operand: Tensor  # x, or the indices of a lookup
    output: int  # y
    padding: int | None  # the index that a lookup sends no gradient to

    @property
    def is_transposed(self) -> bool:
        return len(self.edges) == 2

    @property
    def count(self) -> int:
        return len(self.operand) if self.operand.is_floating_point() else self.operand.numel()

    def rows(self, weight: Tensor) -> Tensor:
        """x, which for a lookup has a single 1 in each row."""
        if self.operand.is_floating_point():
            return self.operand
        indices = self.operand.reshape(-1, 1).long()
        rows = weight.new_zeros(len(indices), weight.shape[self.is_transposed]).scatter_(1, indices, 1.0)
        if self.padding is not None and 0 <= self.padding < rows.shape[1]:
            rows[:, self.padding] = 0
        return rows


def low_rank_products(passes: Passes, between: Corridor) -> dict[int, list[Product]]:
    """For each source that can be spared, all its uses."""
    if passes.edits or passes.indexed or passes.graph.runs_user_code():  # a gradient may then differ from xᵀ g
        return {}
    if not between.tensors or passes.tolerance(between) > _LOOSEST_TOLERANCE:
        return {}
    leaves = between.tensors.intersection(between.sources, passes.graph.leaves.values())
    return {leaf: products for leaf in sorted(leaves) if (products := _products_of(passes, leaf))}


def _products_of(passes: Passes, leaf: int) -> list[Product]:
    """Empty unless the leaf has no other use, and the rows are few enough to repay the detour."""
    trace, weight = passes.graph.trace, passes.graph.leaf(leaf)
    if leaf in trace.roots or not is_plain(weight) or weight.dim() != 2 or not weight.is_floating_point():
        return []
    products, rows = [], 0
    for edge in trace.uses[leaf]:
        product = _product_after(passes, edge)
        if product is None:
            return []
        products.append(product)
        rows += product.count
        if not 0 < 2 * rows * sum(weight.shape) <= weight.numel():
            return []
    return products


def _product_after(passes: Passes, edge: int) -> Product | None:
    trace, edges = passes.graph.trace, [edge]
    if trace.nodes[trace.edges[edge].consumer].grad_fn == "TBackward0":
        transposed = trace.outputs[trace.edges[edge].consumer][0]
        if len(trace.uses[transposed]) != 1 or transposed in trace.roots:
            return None
        edges += trace.uses[transposed]
    last = trace.edges[edges[-1]]
    name, slot = _PRODUCTS.get(trace.nodes[last.consumer].grad_fn, ("", None))
    node = passes.graph.nodes[last.consumer]
    if last.slot != slot or saved_value(node, "alpha") not in (None, 1) or saved_value(node, "scale_grad_by_freq"):
        return None
    # Under a checkpoint x is not among the saved tensors, and reading it would run the forward pass again.
    if name not in dict(saved_tensors(node)) or not is_plain(operand := saved_value(node, name)):
        return None
    return Product(edges, operand.detach(), trace.outputs[last.consumer][0], saved_value(node, "padding_idx"))


class LowRankGradient:
    """A weight's gradient as leftᵀ right. Each row of x gives both of those a row."""

    def __init__(self, weight: Tensor, products: Sequence[Product], of_outputs: Gradients) -> None:
        self._uses = [(product, g.to_dense()) for product, g in zip(products, of_outputs, strict=True) if g is not None]
        self._rows = [product.rows(weight) for product, _ in self._uses]
        lefts, rights = [], []
        for (product, gradient), rows in zip(self._uses, self._rows, strict=True):
            flat = gradient.reshape(len(rows), -1)
            lefts.append(flat if product.is_transposed else rows)
            rights.append(rows if product.is_transposed else flat)
        self._left, self._right = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (lefts, rights))
        self._tangents: list[Tensor] | None = self._tangents_from_factors()
        left, right = row_norms(self._left), row_norms(self._right)
        squares = [pending_product(g, tangent) for (_, g), tangent in zip(self._uses, self._tangents, strict=True)]
        self.measures = [*map(pending_norm, (left, right, left * right)), *squares]

    def norm_from(self, measures: Sequence[float]) -> Pending:
        """Takes `measures` once they are read. If the factors lose digits, the whole gradient is used from now on."""
        norms, square = measures[:3], sum(measures[3:])
        is_in_range = all(_SAFE_NORMS[0] < norm < _SAFE_NORMS[1] for norm in norms)
        # Rounding errors go with the squares of the rows' own gradients, however much those cancel in the sum.
        if is_in_range and norms[-1] ** 2 < MOST_CANCELLING * square:
            return math.sqrt(square)
        self._tangents = None
        return pending_norm(self.whole())

    def whole(self) -> Tensor:
        return self._left.T @ self._right

    def uses(self, in_units: Callable[[Tensor], Tensor]) -> Iterator[tuple[Product, Tensor, Tensor]]:
        """Each product with the gradient of its result, and the tangent that the weight gives that result."""
        tangents = (
            self._tangents_from(in_units(self.whole())) if self._tangents is None else map(in_units, self._tangents)
        )
        self._tangents = None  # the caller frees each once it has used it
        for (product, gradient), tangent in zip(self._uses, tangents, strict=True):
            yield product, gradient, tangent

    def _tangents_from_factors(self) -> list[Tensor]:
        tangents = []
        for (product, gradient), rows in zip(self._uses, self._rows, strict=True):
            near, far = (self._right, self._left) if product.is_transposed else (self._left, self._right)
            tangents.append(((rows @ near.T) @ far).view(gradient.shape))
        return tangents

    def _tangents_from(self, whole: Tensor) -> Iterator[Tensor]:
        for (product, gradient), rows in zip(self._uses, self._rows, strict=True):
            yield (rows @ (whole.T if product.is_transposed else whole)).view(gradient.shape)


def settled_norms(gradients: Collection[LowRankGradient]) -> list[Pending]:
    """Call this before their `uses`. It waits once for all of them."""
    values = iter(read(measure for gradient in gradients for measure in gradient.measures))
    return [gradient.norm_from([next(values) for _ in gradient.measures]) for gradient in gradients]
