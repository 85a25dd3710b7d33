"""Reduces a layer's output to one number for each of its units, without waiting for the device."""

from __future__ import annotations

from torch import Tensor

from gradtrace_cli.model import operations

# The units of these operations are their channels, on the second axis. Those of the others are on the last.
CHANNELS_FIRST = operations.BATCH_NORMS | {"convolution", "group_norm"}

_SATURATED = 0.995  # of a tanh; its slope there is a hundredth of that at 0


def highest_by_unit(output: Tensor, has_channels_first: bool) -> Tensor:
    """A ReLU's unit is silent if this is not above 0."""
    return output.amax(_sample_axes(output, has_channels_first))


def unsaturated_by_unit(output: Tensor, has_channels_first: bool) -> Tensor:
    """For the output of a tanh: the fraction of each unit's values at which it still has a slope."""
    return (output.abs() < _SATURATED).float().mean(_sample_axes(output, has_channels_first))


def _sample_axes(output: Tensor, has_channels_first: bool) -> list[int]:
    is_image = output.dim() > 3
    units = 1 if has_channels_first or is_image else output.dim() - 1
    return [axis for axis in range(output.dim()) if axis != units]
