"""The elements of a gradient that an index picks."""

from __future__ import annotations

from torch import Tensor

from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.numerics.layouts import gathered


def picked(gradient: Tensor, selection: Selection) -> Tensor:
    return gradient if selection.axes is None else gathered(gradient).to_dense()[selection.key]


def placed(elements: Tensor, selection: Selection, like: Tensor) -> Tensor:
    """The inverse of `picked`: a whole tensor, with zeros for the other elements."""
    if selection.axes is None:
        return elements
    whole = elements.new_zeros(like.shape)
    whole[selection.key] = elements
    return whole


def masked(gradient: Tensor, selection: Selection) -> Tensor:
    return placed(picked(gradient, selection), selection, gradient)
