"""Divides backward at some tensors, the stops. Each path belongs to the stop on it that is nearest to the root."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.trace import MOST_VALUES, Grad, Trace
from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.numerics.statistics import measure
from gradtrace_cli.replay.passes import Passes, plus
from gradtrace_cli.torch_compat.tensors import Gradients


def reached_around(trace: Trace, stops: Collection[int]) -> set[int]:
    """The tensors that backward reaches without passing a stop."""
    roots = [root for root in trace.roots if root not in stops]
    return upstream(trace, roots, lambda edge: edge.tensor not in stops)


def arrivals(passes: Passes, stops: Collection[int], beyond: Sequence[int] = ()) -> tuple[dict[int, Tensor], Gradients]:
    """What reaches each stop without passing another, before its hooks, and what reaches `beyond` past them all."""
    trace = passes.graph.trace
    arrived: dict[int, Tensor | None] = {}
    starts = []
    for root, seed in zip(trace.roots, passes.seeds, strict=True):
        if root in stops:
            arrived[root] = plus(arrived.get(root), seed)
        elif trace.tensors[root].node is not None:
            starts.append((root, seed))

    def hold_back(node: int, results: Gradients, _: Gradients) -> Gradients:
        passed_on = list(results)
        for edge in (trace.edges[index] for index in trace.inputs[node]):
            gradient = results[edge.slot]
            if edge.tensor in stops and gradient is not None:
                arrived[edge.tensor] = plus(arrived.get(edge.tensor), gradient.clone())
                passed_on[edge.slot] = torch.zeros_like(gradient)  # the user's hooks would fail on None
        return tuple(passed_on)

    rest: Gradients = [None] * len(beyond)
    if starts:
        users = {trace.edges[edge].consumer for stop in stops for edge in trace.uses[stop]}
        wanted = [*beyond, *(stop for stop in stops if stop not in beyond)]
        with passes.hooks(users, hold_back):
            rest = passes.gradients(wanted, *zip(*starts, strict=True))[: len(beyond)]
    return {stop: gradient for stop, gradient in arrived.items() if gradient is not None}, rest


def gradients_from(passes: Passes, seeds: Mapping[int, Tensor], targets: Sequence[int]) -> Gradients:
    """One pass that starts at some stops."""
    return passes.gradients(targets, list(seeds), list(seeds.values())) if seeds else [None] * len(targets)


def picked_together(passes: Passes, targets: Sequence[int], gradients: Gradients) -> Gradients:
    return [passes.picked(target, gradient) for target, gradient in zip(targets, gradients, strict=True)]


def measure_together(passes: Passes, targets: Sequence[int], gradients: Gradients) -> Grad | None:
    """What is picked of the gradients of several tensors, as one flat vector."""
    if len(targets) == 1:
        return measure(gradients[0], passes.scale)
    grads = [grad for gradient in gradients if (grad := measure(gradient, passes.scale)) is not None]
    if not grads:
        return None
    selections = [passes.indexed.get(target, Selection(target)) for target in targets]
    size = sum(math.prod(part.shape(passes.graph.trace.tensors[part.tensor].shape) or ()) for part in selections)
    if size <= MOST_VALUES:
        return measure(_end_to_end(passes, targets, gradients), passes.scale)
    nans, infs = sum(grad.nans for grad in grads), sum(grad.infs for grad in grads)
    return Grad(math.nan if nans else math.hypot(*(grad.norm for grad in grads)), (size,), nans, infs)


def _end_to_end(passes: Passes, targets: Sequence[int], gradients: Gradients) -> Tensor:
    """One flat vector, with zeros for a gradient that is missing."""
    zeros = picked_together(passes, targets, list(map(passes.zeros, targets)))
    filled = [zero if gradient is None else gradient for zero, gradient in zip(zeros, gradients, strict=True)]
    return torch.cat([gradient.to_dense().flatten().cpu() for gradient in filled if gradient is not None])
