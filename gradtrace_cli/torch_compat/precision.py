"""Which float32 operations on CUDA are set to round their operands to TF32, which has ten bits of precision."""

from __future__ import annotations

from typing import Any

import torch

from gradtrace_cli.model import operations

TF32_EPSILON = 2.0**-10


def uses_tf32(op: str) -> bool:
    backends: Any = torch.backends
    if op == "convolution":
        return backends.cudnn.enabled and _allows_tf32(getattr(backends.cudnn, "conv", None), backends.cudnn)
    if op in operations.RECURRENT_LAYERS:
        return backends.cudnn.enabled and _allows_tf32(getattr(backends.cudnn, "rnn", None), backends.cudnn)
    if op in operations.MATRIX_PRODUCTS or op == "attention":
        return _allows_tf32(backends.cuda.matmul, backends.cuda.matmul)
    return False


def _allows_tf32(newer: Any, older: Any) -> bool:
    """Newer torch has a setting for each kind of operation, and raises if the older flag is read after it was used."""
    precision = getattr(newer, "fp32_precision", None)
    return bool(older.allow_tf32) if precision is None else precision == "tf32"
