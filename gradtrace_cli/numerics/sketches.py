"""A few random projections of a large gradient. Two norms can agree while the gradients point apart."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gradtrace_cli.model.trace import SKETCH_SIZE
from gradtrace_cli.torch_compat.precision import uses_tf32

_ROW = 1024


@lru_cache(maxsize=64)
def _signs(seed: int, count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    # These signs are part of the file format. RandomState's stream is frozen, and torch's is not.
    signs = np.where(np.random.RandomState(seed).random_sample((count, SKETCH_SIZE)) < 0.5, -1.0, 1.0)
    return torch.from_numpy(signs).to(device, dtype)


def sketch_of(flat: Tensor) -> Tensor:
    """The mean square of the difference of two sketches estimates the squared distance between the gradients."""
    # A product in TF32 would put more noise into the sketch than the gradient has.
    is_rounded = flat.is_cuda and uses_tf32("mm")
    flat = flat.to(torch.float64 if is_rounded else torch.promote_types(flat.dtype, torch.float32))
    whole = flat.numel() // _ROW * _ROW
    columns = _signs(0, _ROW, flat.device, flat.dtype)
    with torch.autocast(flat.device.type, enabled=False):
        rows = torch.cat([flat[:whole].view(-1, _ROW) @ columns, flat[None, whole:] @ columns[: flat.numel() - whole]])
    return (rows.double() * _signs(1, len(rows), flat.device, torch.float64)).sum(dim=0)
