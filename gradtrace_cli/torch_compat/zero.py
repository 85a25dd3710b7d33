"""What gradtrace knows of DeepSpeed's ZeRO. DeepSpeed is never imported for gradtrace's sake.

A ZeRO optimizer wraps one of torch's, and has that step flat copies of this rank's part of the weights, once for each
group. It unscales, clips and clears the gradients itself, and keeps none in `.grad`.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.imports import when_imported
from gradtrace_cli.torch_compat.features import in_some_versions
from gradtrace_cli.torch_compat.patches import Patches

in_some_versions("_hp_mapping", "_index_in_param_group")  # DeepSpeed's, on the parameters of stages 1 and 2

NO_PART = -1  # in place of the start of a shard, on a rank that has none of a parameter

# By module: the class, and its attribute with the groups of the user's parameters.
_CLASSES = {
    "deepspeed.runtime.zero.stage_1_and_2": ("DeepSpeedZeroOptimizer", "bit16_groups"),
    "deepspeed.runtime.zero.stage3": ("DeepSpeedZeroOptimizer_Stage3", "fp16_groups"),
    "deepspeed.runtime.bf16_optimizer": ("BF16_Optimizer", "bf16_groups"),
}
_WRAPPERS: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_PIECES = WeakIdKeyDictionary()


class ZeroPiece:
    """This rank's part of one of the user's parameters."""

    def __init__(self, wrapper: Any, parameter: Any) -> None:
        self._wrapper, self._parameter = weakref.ref(wrapper), weakref.ref(parameter)
        if hasattr(parameter, "ds_id"):
            self.shard = (torch.distributed.get_rank(parameter.ds_process_group),)
        else:
            place = getattr(parameter, "_hp_mapping", None)
            self.shard = (NO_PART if place is None else int(place.lp_fragment_address.start),)

    @property
    def is_alive(self) -> bool:
        return self._wrapper() is not None

    def weights(self) -> Tensor:
        """The optimizer's own copy, which has more digits than the model's."""
        wrapper: Any = self._wrapper()
        parameter: Any = self._parameter()
        if not hasattr(parameter, "ds_id"):
            place = parameter._hp_mapping
            return parameter.new_empty(0) if place is None else place.hp_fragment.detach()  # type: ignore[no-any-return]
        group, start, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
        flat: Tensor = wrapper.fp32_partitioned_groups_flat[group]
        if not flat.numel():
            raise GradtraceError("ZeRO keeps the optimizer's weights on disk, where gradtrace cannot measure them.")
        return flat.detach().narrow(0, start, size)

    def grad_holder(self) -> None:
        return None

    def gradient(self) -> Tensor | None:
        """Only as the step begins. It is averaged over the ranks by then, and still scaled and unclipped."""
        wrapper: Any = self._wrapper()
        parameter: Any = self._parameter()
        if wrapper not in _ABOUT_TO_STEP:
            return None
        if hasattr(parameter, "ds_id"):
            return wrapper.get_local_fp32_grad_for_param(parameter)  # type: ignore[no-any-return]
        if (place := parameter._hp_mapping) is None:
            return self.weights()
        gradient: Tensor = place.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
        span = place.lp_fragment_address
        return gradient if len(gradient) == span.numel else gradient.narrow(0, span.start, span.numel)


_ABOUT_TO_STEP: weakref.WeakSet[Any] = weakref.WeakSet()


class ZeroScaler:
    """A ZeRO optimizer's loss scale, with the part of GradScaler's interface that gradtrace reads."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def get_scale(self) -> float:
        return float(getattr(self._wrapper, "loss_scale", 1.0))

    def is_enabled(self) -> bool:
        return self.get_scale() != 1


def around_method(patches: Patches, name: str, around: Callable[..., Any]) -> None:
    """Wraps a method of each kind of ZeRO optimizer, now or when the script imports it."""
    later = patches.enter_context(Patches())

    def wrap(module: ModuleType) -> None:
        kind = getattr(module, _CLASSES[module.__name__][0], None)
        if hasattr(kind, name):
            later.wrap(kind, name, around)

    for module in _CLASSES:
        patches.callback(when_imported(module, wrap))


def notice(wrapper: Any) -> Optimizer | None:
    """Remembers a ZeRO optimizer, and gives torch's inside it."""
    inner = getattr(wrapper, "optimizer", None)
    if not isinstance(inner, Optimizer):
        return None
    if _wrapper_of(inner) is not wrapper:
        _WRAPPERS[inner] = weakref.ref(wrapper)
        for parameter in (parameter for group in groups_of(inner) or () for parameter in group):
            _PIECES[parameter] = ZeroPiece(wrapper, parameter)
    return inner


def with_gradients_shown(wrapper: Any, look: Callable[[], object]) -> None:
    """For the moment before its step, which is the only one at which they are complete."""
    _ABOUT_TO_STEP.add(wrapper)
    try:
        look()
    finally:
        _ABOUT_TO_STEP.discard(wrapper)


def _wrapper_of(optimizer: Optimizer) -> Any:
    known = _WRAPPERS.get(optimizer) if _WRAPPERS else None
    return known and known()


def is_inside_zero(optimizer: Optimizer) -> bool:
    return _wrapper_of(optimizer) is not None


def groups_of(optimizer: Optimizer) -> list[list[Tensor]] | None:
    if (wrapper := _wrapper_of(optimizer)) is None:
        return None
    attribute = next(_CLASSES[kind.__module__][1] for kind in type(wrapper).__mro__ if kind.__module__ in _CLASSES)
    groups: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
    for number, members in enumerate(getattr(wrapper, attribute)):  # stage 3 divides the groups further
        groups[getattr(wrapper, "sub_group_to_group_id", {}).get(number, number)] += members
    return groups


def scale_of(optimizer: Optimizer) -> Tensor | None:
    """The factor that is in the gradients as the step begins."""
    if (wrapper := _wrapper_of(optimizer)) is None:
        return None
    scaler = getattr(wrapper, "torch_autocast_gradscaler", None) or ZeroScaler(wrapper)
    return torch.tensor(scaler.get_scale(), device="cpu") if scaler.is_enabled() else None


def piece_of(parameter: Tensor) -> ZeroPiece | None:
    piece: ZeroPiece | None = _PIECES.get(parameter) if _PIECES.data else None
    return piece if piece is not None and piece.is_alive else None


def whole_shape(parameter: Tensor) -> tuple[int, ...] | None:
    """Stage 3 leaves a parameter empty between its uses."""
    shape = getattr(parameter, "ds_shape", None) if "deepspeed" in sys.modules else None
    return None if shape is None else tuple(shape)
