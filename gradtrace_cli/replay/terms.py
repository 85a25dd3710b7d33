"""One backward pass for each term of the loss, checked against one for the whole."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradtrace_cli.capture.probes.tracing.loss_values import value_of
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.corridor import corridor, downstream
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.numerics.layouts import dense_values
from gradtrace_cli.numerics.transfers import free_bytes
from gradtrace_cli.queries.causes import TermGradient, TermGradients
from gradtrace_cli.replay.passes import CHECK_MARGIN, Passes
from gradtrace_cli.replay.stops import arrivals, gradients_from, measure_together, picked_together, reached_around
from gradtrace_cli.torch_compat.tensors import Gradients

_CHUNK = 1 << 16  # elements that are widened to float64 at a time
_MOST_ERROR = 0.05  # even in bfloat16


def split_terms(
    passes: Passes, snapshot: Snapshot, terms: Sequence[Sequence[int]], targets: Sequence[int]
) -> TermGradients:
    trace = passes.graph.trace
    stops = {tensor for term in terms for tensor in term}
    _check_fits(trace, len(terms), targets)
    has_rest = not reached_around(trace, stops).isdisjoint(targets)
    with passes.edits_applied(report=True):
        total = picked_together(passes, targets, passes.gradients(targets))
    with passes.edits_applied():
        arrived, rest = arrivals(passes, stops, targets if has_rest else ())
        parts, gradients = [], []
        for done, term in enumerate(terms):
            passes.progress("Running backward for each term", done, len(terms))
            seeds = {tensor: arrived[tensor] for tensor in term if tensor in arrived}
            gradients.append(picked_together(passes, targets, gradients_from(passes, seeds, targets)))
            grad = measure_together(passes, targets, gradients[-1])
            parts.append(TermGradient(grad, *_weight_and_value(snapshot, seeds, passes.scale)))
    if has_rest:
        gradients.append(picked_together(passes, targets, rest))
        parts.append(TermGradient(measure_together(passes, targets, gradients[-1])))
    products, squared_error = {}, 0.0
    for target, *of_target in zip(targets, *gradients, total, strict=True):
        if any(gradient is not None for gradient in of_target):
            table, error = _products(of_target)
            products[target] = (table / passes.scale**2).tolist()
            squared_error += error
    found = TermGradients(measure_together(passes, targets, total), parts, products)
    _check_sum(passes, found, targets, math.sqrt(squared_error) / passes.scale)
    return found


def _products(gradients: Gradients) -> tuple[Tensor, float]:
    """Their inner products, and the squared distance of the last one from the sum of the others."""
    flats = {at: dense_values(gradient).reshape(-1) for at, gradient in enumerate(gradients) if gradient is not None}
    device = next(iter(flats.values())).device
    signs = torch.tensor(
        [-1.0 if at == len(gradients) - 1 else 1.0 for at in flats], dtype=torch.float64, device=device
    )
    found, error = signs.new_zeros(len(flats), len(flats)), signs.new_zeros(())
    for chunks in zip(*(flat.split(_CHUNK) for flat in flats.values()), strict=True):
        rows = torch.stack(chunks).double()
        found += rows @ rows.T
        error += (signs @ rows).square().sum()
    table = torch.zeros(len(gradients), len(gradients), dtype=torch.float64, device="cpu")
    present = torch.tensor(list(flats), device="cpu")
    table[present[:, None], present] = found.cpu()
    return table, error.item()


def _weight_and_value(snapshot: Snapshot, seeds: Mapping[int, Tensor], scale: float) -> tuple[float | None, ...]:
    """Their product is what the term adds to the loss. A term with many elements counts as their mean, or as their
    sum if that is what the loss takes of them."""
    if not seeds or any(seed.is_complex() for seed in seeds.values()):
        return None, None
    weights = torch.cat([_flat(seed) / scale for seed in seeds.values()])
    is_summed = bool((weights == weights[:1]).all()) and not _is_averaged(snapshot.trace, list(seeds))
    weight = float(weights[:1].sum() if is_summed else weights.sum())
    known = [value for tensor in seeds if (value := value_of(snapshot, tensor)) is not None]
    if len(known) < len(seeds):
        return weight, None
    values = torch.cat(list(map(_flat, known)))
    if is_summed or len(values) == 1:
        return weight, float(values.sum())
    return weight, float(weights @ values) / weight if weight else None


def _flat(tensor: Tensor) -> Tensor:
    return dense_values(tensor).cpu().double().flatten()


def _is_averaged(trace: Trace, tensors: list[int]) -> bool:
    return any(
        trace.nodes[trace.tensors[later].node or 0].op == "mean" for later in downstream(trace, tensors) - {*tensors}
    )


def _check_fits(trace: Trace, count: int, targets: Sequence[int]) -> None:
    """The cosines need every term's gradient at once."""
    found = [trace.tensors[target] for target in targets]
    for device in {tensor.device for tensor in found}:
        sizes = (math.prod(t.shape or ()) * getattr(torch, t.dtype).itemsize for t in found if t.device == device)
        needed, free = (count + 1) * sum(sizes), free_bytes(torch.device(device))
        if needed > free:
            raise GradtraceError(
                f"The gradients of {count:,} terms need {needed / 1e9:,.1f} GB on {device}, and {free / 1e9:,.1f} GB "
                "is free. Pick fewer parameters with --of, or fewer terms with --term."
            )


def _check_sum(passes: Passes, found: TermGradients, targets: Sequence[int], error: float) -> None:
    """The total comes from a pass of its own, so this is an independent check."""
    trace = passes.graph.trace
    tolerance = min(_MOST_ERROR, CHECK_MARGIN * passes.tolerance(corridor(trace, targets, trace.roots)))
    size = sum(part.grad.norm for part in found.parts if part.grad)
    if math.isfinite(size) and error > tolerance * size:
        passes.remarks.add(
            f"Warning: the terms differ from autograd's total by a norm of {error:.3g}, against {size:.3g} for all "
            "terms. Trust the total. A hook, an edit or a custom backward that is not linear treats one term "
            "differently from their sum."
        )
