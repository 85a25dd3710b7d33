"""Applies edits to gradients. Never in place: the two edges of an add share one buffer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from gradtrace_cli.model.edits import Edit, EditPlan
from gradtrace_cli.model.trace import EditedEdge, Grad, Trace
from gradtrace_cli.numerics.arithmetic import norm_of
from gradtrace_cli.torch_compat.tensors import Gradients

Measure = Callable[[Tensor | None], Grad | None]


def apply_edit(edit: Edit, gradient: Tensor, scale: float = 1.0) -> Tensor:
    """`scale` is GradScaler's factor; limits are meant for the unscaled gradient."""
    limit = edit.amount * scale
    if edit.action == "zero":
        return torch.zeros_like(gradient)  # multiplying by 0 would keep a NaN
    if edit.action == "scale":
        return gradient * edit.amount
    if edit.action == "reverse":
        return -gradient
    if edit.action == "clipnorm":
        norm = norm_of(gradient)
        return gradient * (limit / norm) if norm > limit else gradient
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        return torch.sparse_coo_tensor(gradient.indices(), apply_edit(edit, gradient.values(), scale), gradient.shape)
    if gradient.is_complex():
        return torch.view_as_complex(apply_edit(edit, torch.view_as_real(gradient.resolve_conj()), scale).contiguous())
    if edit.action == "clip":
        limit = min(limit, torch.finfo(gradient.dtype).max)
        return gradient.clamp(-limit, limit)
    return torch.nan_to_num(gradient)


def edit_results(
    trace: Trace, plan: EditPlan, node: int, results: Gradients, scale: float, measure: Measure | None = None
) -> tuple[Gradients, list[EditedEdge]]:
    """A node's results after the edits on its edges, and with `measure`, what each edit did."""
    edited, done = list(results), []
    for edge in trace.inputs[node]:
        slot = trace.edges[edge].slot
        for edit in plan.get(edge, ()):
            before = edited[slot]
            if before is not None:
                edited[slot] = apply_edit(edit, before, scale)
            if measure is not None:
                done.append(EditedEdge(edit.text, edge, measure(before), measure(edited[slot])))
    return tuple(edited), done
