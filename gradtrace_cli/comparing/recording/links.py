"""Moves values between the layouts of the two sides, and compares the values that linked weights start with."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradtrace_cli.comparing.records import Law, Link, Part, Weight
from gradtrace_cli.model.trace import Shape
from gradtrace_cli.numerics.arithmetic import cosine_of, norm_of

_MOST_SAMPLED = 1 << 16
_DEVIATIONS = 6.0  # by chance, two samples of one distribution are that far apart once in 10⁸ times


def squeezed(shape: Shape) -> Shape:
    """Axes of length 1 are left out, so that a 1×1 convolution pairs with a linear layer."""
    return tuple(length for length in shape if length != 1) or (1,)


def shape_in_link(weight: Weight, is_transposed: bool) -> Shape:
    return squeezed(weight.shape)[:: -1 if is_transposed else 1]


def joined(tensors: Sequence[Tensor], parts: Sequence[Part]) -> Tensor:
    shaped = [tensor.reshape(squeezed(tuple(tensor.shape))) for tensor in tensors]
    turned = [tensor.T if part.is_transposed else tensor for tensor, part in zip(shaped, parts, strict=True)]
    return turned[0] if len(turned) == 1 else torch.cat(turned)


def split(joint: Tensor, parts: Sequence[Part], weights: Sequence[Weight]) -> list[Tensor]:
    pieces = joint.split([shape_in_link(weights[part.index], part.is_transposed)[0] for part in parts])
    turned = [piece.T if part.is_transposed else piece for piece, part in zip(pieces, parts, strict=True)]
    return [piece.reshape(weights[part.index].shape) for piece, part in zip(turned, parts, strict=True)]


def epsilon_of(*tensors: Tensor) -> float:
    """Of the coarsest. A float64 weight may have been a float32 one."""
    types = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    return max(torch.finfo(dtype).eps for dtype in (torch.float32, *types))


def change_between(a: Tensor, b: Tensor) -> float:
    if a.dtype == b.dtype and torch.equal(a, b):
        return 0.0
    dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    a, b = a.to(dtype), b.to(dtype)
    scale = max(norm_of(a), norm_of(b))
    return norm_of(a - b) / scale if scale else 0.0


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Apart from rounding."""
    return a.shape == b.shape and change_between(a, b) <= 2 * epsilon_of(a, b)


def judge_start(link: Link, a: Tensor, b: Tensor, of_a: Sequence[Weight], of_b: Sequence[Weight]) -> None:
    """Fills in how the joined initial values of a link compare."""
    link.change = change_between(a, b)
    weights = [*(of_a[part.index] for part in link.a), *(of_b[part.index] for part in link.b)]
    if not link.change > 2 * epsilon_of(a, b):
        link.start = "rounded" if link.change else "same"
    elif all(weight.is_drawn for weight in weights):
        link.reason = _other_law(weights[: len(link.a)], weights[len(link.a) :]) or _other_sample(a, b)
        link.start = "different" if link.reason else "redrawn"
    elif len(link.a) != len(link.b) and are_equal(a.reshape(-1).sort().values, b.reshape(-1).sort().values):
        link.start = "rearranged"
    else:
        link.start, link.reason = "different", _why_not_drawn(weights[0], weights[-1])


def _why_not_drawn(a: Weight, b: Weight) -> str:
    if a.is_drawn == b.is_drawn:
        return "Both sides load or set these values, and neither draws them at random."
    drawing, other = ("A", "B") if a.is_drawn else ("B", "A")
    return f"{drawing} draws these values at random, and {other} loads or sets them."


def _other_law(of_a: Sequence[Weight], of_b: Sequence[Weight]) -> str:
    for a in (weight.law for weight in of_a):
        for b in (weight.law for weight in of_b):
            if a is not None and b is not None and not _is_same_law(a, b):
                return f"A draws them {_described(a)}, and B {_described(b)}."
    return ""


def _is_same_law(a: Law, b: Law) -> bool:
    allowed = 1e-4 * a.deviation  # a bound may have been typed with four digits
    return a.family == b.family and abs(a.mean - b.mean) <= allowed and abs(a.deviation - b.deviation) <= allowed


def _described(law: Law) -> str:
    return f"from a {law.family} distribution with mean {law.mean:.4g} and standard deviation {law.deviation:.4g}"


def _other_sample(a: Tensor, b: Tensor) -> str:
    """What the values themselves say, for draws whose distribution was not seen."""
    every = a.numel() // _MOST_SAMPLED + 1
    a, b = (tensor.reshape(-1)[::every].double() for tensor in (a, b))
    count = a.numel()
    if count < 2:
        return ""
    if (cosine_of(a - a.mean(), b - b.mean()) or 0.0) > max(0.9, _DEVIATIONS / math.sqrt(count)):
        return "Both sides draw the same numbers, and one of them then changes them."
    both = torch.cat([a, b])
    ranks = [torch.searchsorted(one.sort().values, both, right=True) for one in (a, b)]
    is_other_shape = float((ranks[0] - ranks[1]).abs().max()) > _DEVIATIONS * math.sqrt(count / 2) * 1.1
    if is_other_shape or _have_other_means(a, b) or _have_other_means(a.square(), b.square()):
        return (
            f"A's have mean {a.mean():.3g} and standard deviation {a.std():.3g}, "
            f"and B's {b.mean():.3g} and {b.std():.3g}."
        )
    return ""


def _have_other_means(a: Tensor, b: Tensor) -> bool:
    error = math.sqrt(2 * float(torch.cat([a, b]).var()) / a.numel())
    return abs(float(a.mean() - b.mean())) > _DEVIATIONS * error
