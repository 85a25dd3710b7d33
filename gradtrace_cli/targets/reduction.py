"""Makes a scalar to differentiate out of whatever a model returns or `--to` names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.names.spelling import Key, spell_accessor
from gradtrace_cli.targets.options import Reduction

DESCRIPTIONS = {
    "sum": "the sum",
    "mean": "the mean",
    "square": "the sum of the squares",
    "random": "a seeded random projection",
}


def projection_generator(seed: int) -> torch.Generator:
    # Not the inputs' seed: a layer norm has no gradient along its own input.
    return torch.Generator().manual_seed(seed + 1)


def weights_for(like: Tensor, how: Reduction, generator: torch.Generator) -> Tensor:
    """The gradient of the reduction with respect to the tensor."""
    if how == "random":
        return torch.randn(like.shape, generator=generator, device="cpu").to(like.device, like.dtype)
    if how == "square":
        return 2 * like.detach()
    return torch.ones_like(like) / (max(like.numel(), 1) if how == "mean" else 1)


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _named_tensors(getattr(value, field.name), f"{name}.{field.name}")
    elif isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _named_tensors(item, name + spell_accessor(Key(key)))


def loss_of(output: Any, how: Reduction | None, seed: int) -> tuple[Tensor, str]:
    """The model's own loss, or else a reduction of all its outputs. Also gives a remark that says which."""
    found = {name: t for name, t in _named_tensors(output, "output") if t.is_floating_point() or t.is_complex()}
    if not found:
        raise GradtraceError(
            f"The model returns no floating-point tensor ({type(output).__name__}), so it has no gradient."
        )
    if (own := _name_of_own_loss(output, found)) is not None:
        return _as_real_scalar(found[own]), f"loss is the model's own: {own}."
    found = {name: tensor for name, tensor in found.items() if tensor.requires_grad} or found
    how = how or "random"
    generator = projection_generator(seed)
    terms = [_reduced(tensor, how, generator) for tensor in found.values()]
    names = ", ".join(list(found)[:4]) + (f" and {len(found) - 4} more" if len(found) > 4 else "")
    return sum(terms[1:], terms[0]), f"loss is {DESCRIPTIONS[how]} of {names} (--reduce {how})."


def _name_of_own_loss(output: Any, tensors: Mapping[str, Tensor]) -> str | None:
    """The one output that is called loss, or else the one scalar. A dict would have called that loss if it were."""
    own = [name for name, tensor in tensors.items() if name.endswith((".loss", '["loss"]')) and tensor.numel() == 1]
    if not own and not isinstance(output, Mapping):
        own = [name for name, tensor in tensors.items() if tensor.dim() == 0]
    return own[0] if len(own) == 1 else None


def _as_real_scalar(loss: Tensor) -> Tensor:
    return loss.real.reshape(()) if loss.dim() or loss.is_complex() else loss


def _reduced(tensor: Tensor, how: Reduction, generator: torch.Generator) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if how == "random":
        tensor = tensor * weights_for(tensor, how, generator)
    elif how == "square":
        tensor = tensor.square()
    return tensor.mean() if how == "mean" else tensor.sum()
