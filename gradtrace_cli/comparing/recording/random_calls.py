"""What is known of torch's random operations: what they draw, and how to run one on values that are given."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.comparing.recording.origins import Call, family_of
from gradtrace_cli.comparing.recording.prints import dtype_name
from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Shape
from gradtrace_cli.targets.random_draws import is_random
from gradtrace_cli.torch_compat.accelerators import module_of

DROPOUT = "dropout"
_ATTENTION = "scaled_dot_product_attention"
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_FACTORIES = ("rand", "randn", "randint")
# Where each operation that has a dropout takes its rate.
_RATES = {_ATTENTION: (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}


def draws_now(call: Call) -> bool:
    others = {name: value for name, value in call.kwargs.items() if name != "generator"}
    if call.operation.name == DROPOUT and "train" in others:
        return bool(others["train"] and call.argument(1, "p"))
    return is_random(call.operation, call.args, others)


def dropout_rate(call: Call, is_drawing: bool) -> float | None:
    """None for an operation that has no dropout, and 0 for one whose dropout is switched off."""
    name = call.operation.name
    if name in operations.RECURRENT_LAYERS:
        return next((value for value in call.args if type(value) is float and is_drawing), 0.0)
    if DROPOUT not in name and name not in _RATES:
        return None
    return float(call.argument(*_RATES.get(name, (1, "p")))) if is_drawing else 0.0


class DeviceGenerator:
    """The default generator of a device such as MPS, which torch offers only through the device's module."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, module_of(device.type)

    def get_state(self) -> Tensor:
        state: Tensor = self._module.get_rng_state(self.device)
        return state

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self.device)

    def initial_seed(self) -> int:
        """MPS does not tell its own, and `torch.manual_seed` gives it the CPU's."""
        return int(getattr(self._module, "initial_seed", torch.initial_seed)())


Generator = torch.Generator | DeviceGenerator


def generator_for(call: Call) -> Generator | None:
    """None on a device that has none, such as meta."""
    given = call.kwargs.get("generator")
    if isinstance(given, torch.Generator):
        return given
    device = _device_of(call)
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return DeviceGenerator(device) if hasattr(module_of(device.type), "get_rng_state") else None


def _device_of(call: Call) -> torch.device:
    like = next(tensors_in((call.args, call.kwargs)), None)
    return torch.device(call.kwargs.get("device") or (torch.get_default_device() if like is None else like.device))


class RandomCall:
    """One call of a random operation, with the shape and type of what it draws."""

    def __init__(self, call: Call) -> None:
        self.call, self._result = call, None
        self._name = family_of(call.operation.name)
        self.family = DROPOUT if self._name == _ATTENTION else self._name
        like = next(tensors_in((call.args, call.kwargs)), None)
        if like is None or self._name in _FACTORIES:
            like = self._result = call.run()  # only its result tells its shape
        self.shape: Shape = () if like.is_nested else tuple(like.shape)
        self.dtype: torch.dtype = like.dtype
        if self._name == _ATTENTION and not like.is_nested:
            self.shape = (*self.shape[:-1], call.argument(1, "key").shape[-2])

    @property
    def key(self) -> str:
        """It leaves out the batch axis, which a micro-batch changes."""
        rest = self.shape[-1:] if self.family == DROPOUT and len(self.shape) > 1 else self.shape[1:]
        return f"{self.family}{rest}{self._bounds() if self._name == 'randint' else ''}"

    @property
    def type_name(self) -> str:
        """Calls with one state draw the same only in the same type. The CPU's dropout is the same in all."""
        is_any = self.family == DROPOUT and _device_of(self.call).type == "cpu"
        return dtype_name(torch.float32 if is_any else self.dtype)

    @property
    def can_take_values(self) -> bool:
        return bool(self.shape) and (self.family == DROPOUT or self._name in _FACTORIES)

    def own_result(self) -> Any:
        return self.call.run() if self._result is None else self._result

    def sample(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """What the call would draw at another size. For a dropout, that is the factor for each element."""
        call, device = self.call, _device_of(self.call)
        if self.family == DROPOUT:
            return functional.dropout(torch.ones(shape, dtype=dtype, device=device), dropout_rate(call, True) or 0.0)
        factory = getattr(torch, self._name)
        bounds = self._bounds() if self._name == "randint" else ()
        drawn: Tensor = factory(*bounds, shape, dtype=dtype, device=device, generator=call.kwargs.get("generator"))
        return drawn

    def result_with(self, values: Tensor) -> Any:
        call = self.call
        if self._result is not None:
            self._result.detach().copy_(values)
            return self._result
        if self._name == _ATTENTION:
            return self._attention_with(values)
        source = call.argument(0, "input")
        factors = (values != 0).to(source.dtype) / (1 - (dropout_rate(call, True) or 0.0) or 1)
        return source.mul_(factors) if call.operation.writes(call.kwargs) else source * factors

    def _bounds(self) -> tuple[int, ...]:
        given = [*self.call.args, self.call.kwargs.get("low"), self.call.kwargs.get("high")]
        return (0, *(value for value in given if type(value) is int))[-2:]

    def _attention_with(self, factors: Tensor) -> Tensor:
        """With the identity in place of the values, attention gives its weights."""
        arguments = dict(zip(_ATTENTION_ARGUMENTS, self.call.args, strict=False)) | self.call.kwargs
        value, length = arguments["value"], self.shape[-1]
        identity = torch.eye(length, dtype=value.dtype, device=value.device).expand(*value.shape[:-1], length)
        weights: Tensor = self.call.function(**arguments | {"value": identity, "dropout_p": 0.0})
        if arguments.get("enable_gqa"):
            value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
        kept = (factors != 0).to(weights.dtype) / (1 - arguments["dropout_p"] or 1)
        attended: Tensor = (weights * kept) @ value
        return attended
