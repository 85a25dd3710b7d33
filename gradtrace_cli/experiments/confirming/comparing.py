"""Compares the gradients of two runs."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradtrace_cli.experiments.entries import Values
from gradtrace_cli.model.confirmations import GradientChange
from gradtrace_cli.numerics.arithmetic import rough_norms

_ROUNDINGS = 64  # how many times its epsilon a sum may move when its terms are grouped in another way


def finite_norms(tensors: Iterable[Tensor | None]) -> list[float]:
    """What is not finite proves nothing, and counts as 0."""
    return [norm if math.isfinite(norm) else 0.0 for norm in rough_norms(tensors)]


def change_between(usual: Values, undone: Values) -> GradientChange | None:
    """None if either is zero or not finite."""
    usual_norm, undone_norm = (math.hypot(*rough_norms(run.values())) for run in (usual, undone))
    if not (0 < usual_norm < math.inf and 0 < undone_norm < math.inf):
        return None
    # The distance between the two directions. A cosine would lose a small angle to rounding.
    gaps = (usual[slot] / usual_norm - undone[slot] / undone_norm for slot in usual if slot in undone)
    gap, ratio = math.hypot(*rough_norms(gaps)), usual_norm / undone_norm
    rounding = _ROUNDINGS * torch.finfo(torch.float32).eps
    angle = math.degrees(2 * math.asin(min(gap / 2, 1.0)))
    return GradientChange(ratio, angle, gap < rounding, gap < rounding and abs(ratio - 1) < rounding)
