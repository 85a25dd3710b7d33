"""Matrix products for gradtrace's own passes, by the faster of the two libraries that torch has for a CPU."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from gradtrace_cli.torch_compat.features import in_some_versions

in_some_versions("_linear_pointwise")

_FEWEST_MULTIPLICATIONS = 1 << 24  # oneDNN prepares a kernel for each new shape, which a smaller product does not repay


def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, with no history.

    torch gives float32 to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
    """
    is_large = len(left) * right.numel() >= _FEWEST_MULTIPLICATIONS
    if is_large and _suits_onednn(left) and _suits_onednn(right) and _has_onednn() and torch.backends.mkldnn.enabled:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return product
    return left @ right


def _suits_onednn(matrix: Tensor) -> bool:
    if type(matrix) not in (Tensor, torch.nn.Parameter) or matrix.layout is not torch.strided:
        return False
    return matrix.is_cpu and matrix.dtype is torch.float32 and (matrix.is_contiguous() or matrix.T.is_contiguous())


@cache
def _has_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
