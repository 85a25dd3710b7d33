"""Sends several lanes through a matrix product at once, so that the weight is read only once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradtrace_cli.torch_compat.nodes import SAVED_VALUES, saved_value
from gradtrace_cli.torch_compat.products import matrix_product
from gradtrace_cli.torch_compat.tensors import AutogradNode

PRODUCTS = {"MmBackward0": 0, "AddmmBackward0": 1}  # with the slot of the left operand
_MOST_BATCH_BYTES = 24 << 20  # larger blocks come fresh from the system each time, which costs more than is gained


def batch_size(node: AutogradNode, slots: Sequence[int], gradient: Tensor) -> int:
    """How many lanes like this one `through_product` can take. 0 if it does not apply."""
    if list(slots) != [PRODUCTS.get(type(node).__name__)] or not gradient.is_floating_point():
        return 0
    if not SAVED_VALUES.is_available:
        return 0
    weight = saved_value(node, "mat2")
    dense = weight.layout is torch.strided and gradient.layout is torch.strided
    if not dense or saved_value(node, "alpha") not in (None, 1):
        return 0
    lane_bytes = len(gradient) * max(weight.shape) * gradient.element_size()
    return max(1, _MOST_BATCH_BYTES // lane_bytes) if lane_bytes else 1


def through_product(node: AutogradNode, lanes: Sequence[tuple[Tensor, range | None]]) -> list[Tensor]:
    """The gradient of the left operand, for each gradient of the product. One with a range has only those columns."""
    weight: Tensor = saved_value(node, "mat2")
    results = {}
    for columns in dict.fromkeys(columns for _, columns in lanes):
        alike = [gradient for gradient, own in lanes if own == columns]
        # The copy is dense, which the faster library needs.
        part = weight if columns is None else weight[:, columns.start : columns.stop].clone()
        results[columns] = iter(matrix_product(torch.cat(alike), part.T).chunk(len(alike)))
    return [next(results[columns]) for _, columns in lanes]
