"""Finds each parameter in the flat buffers that FSDP1 and DeepSpeed's ZeRO shard over the ranks.

Their optimizers and graphs hold those buffers, which have no name of the user's. The functions at the end take any
parameter, so that a caller need not know how it is stored. FSDP2's shards are tensors that know their whole.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradtrace_cli.torch_compat import zero
from gradtrace_cli.torch_compat.features import Feature, in_some_versions
from gradtrace_cli.torch_compat.tensors import AccumulateGrad, AutogradNode

FLAT_PARAMETERS = Feature(
    "finding the parameters inside FSDP's flat ones",
    members=(
        *("_param_infos", "_shared_param_infos", "_shard_param_infos", "_shapes"),
        *("_is_padding_mask", "_params", "_local_shard", "_fsdp_wrapped_module"),
    ),
)
in_some_versions("_handle", "_is_flat_param")

_PIECES_OF_FLAT = WeakIdKeyDictionary()
_PIECE_OF_PARAMETER = WeakIdKeyDictionary()
_PIECES_OF_MODULE: weakref.WeakKeyDictionary[nn.Module, dict[str, FlatPiece]] = weakref.WeakKeyDictionary()


class FlatPiece:
    """One of the user's parameters inside a flat parameter of FSDP1's."""

    def __init__(self, flat: Any, number: int) -> None:
        self._flat, place = weakref.ref(flat), flat._shard_param_infos[number]
        self._span = slice(place.offset_in_shard or 0, (place.offset_in_shard or 0) + (place.numel_in_shard or 0))
        self.shard = (place.intra_param_start_idx if place.in_shard else zero.NO_PART,)
        self.device = flat.device
        original = flat._params[number] if flat._params else None  # there is one with use_orig_params
        self._original = None if original is None else weakref.ref(original)
        # No tensor is the whole parameter for longer than a pass, so one without values stands for it.
        empty = torch.empty(flat._shapes[number], dtype=flat.dtype, device="meta")
        self.whole = nn.Parameter(empty, (flat if original is None else original).requires_grad)

    @property
    def stored(self) -> Tensor:
        """The tensor by which an optimizer is known to have it."""
        original: Tensor | None = None if self._original is None else self._original()
        return self.whole if original is None else original

    def weights(self) -> Tensor:
        flat = self._flat()
        return self.whole if flat is None else flat._local_shard.detach()[self._span]

    def grad_holder(self) -> Tensor | None:
        return self._flat() if self._original is None else self._original()

    def gradient(self) -> Tensor | None:
        flat: Any = self._flat()
        holder = self.grad_holder()
        if flat is None or holder is None:
            return None
        if self._span.start == self._span.stop:
            return self.weights()  # this rank has none of it, which adds nothing to the norm
        if self._original is not None or holder.grad is None:
            return holder.grad
        is_reduced = holder.grad.shape == flat._local_shard.shape  # under no_sync it is whole, and this rank's
        return holder.grad[self._span] if is_reduced else None


def is_flat(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and "_is_flat_param" in vars(tensor)


def pieces_in(flat: Any) -> list[FlatPiece]:
    if flat not in _PIECES_OF_FLAT:
        with FLAT_PARAMETERS.required():
            pieces = [FlatPiece(flat, number) for number in range(len(flat._param_infos))]
            for piece, (name, module, *_) in zip(pieces, flat._param_infos, strict=True):
                _PIECE_OF_PARAMETER[piece.whole] = _PIECE_OF_PARAMETER[piece.stored] = piece
                _PIECES_OF_MODULE.setdefault(module, {})[name] = piece
            for name, module, _, first_name, first_module, _ in flat._shared_param_infos:  # tied weights
                _PIECES_OF_MODULE.setdefault(module, {})[name] = _PIECES_OF_MODULE[first_module][first_name]
        _PIECES_OF_FLAT[flat] = pieces
    return _PIECES_OF_FLAT[flat]  # type: ignore[no-any-return]


def notice_flat_parameters(models: Iterable[nn.Module]) -> None:
    """Only FSDP's wrappers know of them, so this comes before those are taken off."""
    for module in (module for model in models for module in model.modules()):
        if is_flat(flat := getattr(vars(module).get("_handle"), "flat_param", None)):
            pieces_in(flat)


def pieces_of_module(module: nn.Module) -> dict[str, FlatPiece]:
    return _PIECES_OF_MODULE.get(module, {})


def inside_sharding(module: Any) -> nn.Module | None:
    """The model inside FSDP1's wrapper or DeepSpeed's engine, and None for any other module."""
    kind = type(module).__name__
    if kind == "FullyShardedDataParallel":
        with FLAT_PARAMETERS.required():
            return module._fsdp_wrapped_module  # type: ignore[no-any-return]
    return module.module if kind == "DeepSpeedEngine" else None


def parameter_viewed_by(node: AutogradNode) -> Tensor | None:
    """FSDP1 splits its flat parameter, and gives each part its shape. That view is the user's parameter."""
    if type(node).__name__ != "ViewBackward0":
        return None
    split, slot = node.next_functions[0]
    leaf = split.next_functions[0][0] if type(split).__name__ == "SplitWithSizesBackward0" else None
    if type(leaf) is not AccumulateGrad or not is_flat(flat := leaf.variable):  # type: ignore[union-attr]
        return None
    with FLAT_PARAMETERS.required():
        piece: FlatPiece = pieces_in(flat)[slot - sum(flat._is_padding_mask[:slot])]
    piece.whole.requires_grad_(piece.stored.requires_grad)
    return piece.whole


def piece_of(parameter: Tensor) -> FlatPiece | zero.ZeroPiece | None:
    """None for a parameter that is stored by itself."""
    return (_PIECE_OF_PARAMETER.get(parameter) if _PIECE_OF_PARAMETER.data else None) or zero.piece_of(parameter)


def groups_of(optimizer: Optimizer) -> list[list[Tensor]]:
    """For each of its groups, the user's parameters that it trains."""
    groups = zero.groups_of(optimizer) or [group["params"] for group in getattr(optimizer, "param_groups", ())]
    return [_unflattened(group) if group and any(map(is_flat, group)) else group for group in groups]


def _unflattened(group: list[Tensor]) -> list[Tensor]:
    return [found for held in group for found in ([p.stored for p in pieces_in(held)] if is_flat(held) else [held])]


def local_weights(parameter: Tensor) -> Tensor:
    """This rank's part of the values that the optimizer changes."""
    piece = piece_of(parameter)
    return parameter if piece is None else piece.weights()


def local_gradient(parameter: Tensor) -> Tensor | None:
    piece = piece_of(parameter)
    return parameter.grad if piece is None else piece.gradient()


def stored_gradient(parameter: Tensor) -> Tensor | None:
    """The `.grad` that `local_gradient` is a part of. It stays the same object for as long as that does."""
    piece = piece_of(parameter)
    holder = parameter if piece is None else piece.grad_holder()
    return None if holder is None else holder.grad


def whole_shape(parameter: Tensor) -> tuple[int, ...] | None:
    """None unless the parameter's own shape is that of a shard."""
    piece = _PIECE_OF_PARAMETER.get(parameter) if _PIECE_OF_PARAMETER.data else None
    return zero.whole_shape(parameter) if piece is None else tuple(piece.whole.shape)


def device_of(parameter: Tensor) -> torch.device:
    piece = _PIECE_OF_PARAMETER.get(parameter) if parameter.is_meta else None
    return (piece or parameter).device
