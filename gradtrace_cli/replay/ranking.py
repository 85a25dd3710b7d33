"""Picks the largest of some paths on their device, so that the pass need not wait to learn which those are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtrace_cli.numerics.arithmetic import pending_norm
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.numerics.transfers import on_host
from gradtrace_cli.torch_compat.accelerators import has_float64

# Beyond this the copies would cost memory, and a wait is short beside the kernels on lanes so large.
_MOST_EXTRA_BYTES = 64 << 20


@dataclass(slots=True)
class Ranking:
    """The routes of some paths, and their order by size, which stays on the device until the pass is over."""

    routes: list[Onward]
    order: Tensor  # positions in `routes`, with the largest path first


@dataclass(slots=True)
class Ranked:
    """The route of whichever path has a certain place in a ranking."""

    ranking: Ranking
    place: int


# The way on to the root: an edge, the tensor that its consumer made, and the rest.
Onward = tuple[int, int, "Onward"] | Ranked | None


def can_rank_on_device(gradient: Tensor | None, width: int) -> bool:
    if gradient is None or gradient.is_cpu or not is_plain(gradient) or not has_float64(gradient.device):
        return False
    return 0 < 2 * width * gradient.nbytes <= _MOST_EXTRA_BYTES


def order_by_size(gradients: Sequence[Tensor]) -> Tensor:
    """Their positions, with the largest first. NaN counts as largest, and of equals the earlier wins."""
    norms = torch.stack([torch.as_tensor(pending_norm(own), device=own.device) for own in gradients])
    return norms.nan_to_num(torch.inf, torch.inf).argsort(descending=True, stable=True)


def largest_and_rest(gradients: Sequence[Tensor], order: Tensor, width: int) -> Sequence[Tensor]:
    """The first `width` gradients in an order, and then the sum of the others."""
    rows = gradients[0].new_zeros(width + 1, *gradients[0].shape)
    for gradient, row in zip(gradients, order.argsort().clamp(max=width).split(1), strict=True):
        rows.index_add_(0, row, gradient.unsqueeze(0))
    return rows.unbind()


def fetch_orders(rankings: Sequence[Ranking]) -> None:
    for ranking, order in zip(rankings, on_host([ranking.order for ranking in rankings]), strict=True):
        ranking.order = order


def steps_of(route: Onward) -> list[tuple[int, int]]:
    """Each edge on the way to the root, with the tensor that its consumer made. Call `fetch_orders` first."""
    steps = []
    while route is not None:
        if isinstance(route, Ranked):
            route = route.ranking.routes[int(route.ranking.order[route.place])]
        else:
            edge, tensor, route = route
            steps.append((edge, tensor))
    return steps
