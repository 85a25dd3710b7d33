"""Runs a random operation with the CPU's generator, since a device draws other numbers from the same seed."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.operations import Operation

_CPU = torch.device("cpu")
_DRAWS = re.compile(
    r"rand(n|int|perm|om)?(_like)?|(log_|trunc_|kaiming_)?normal|(kaiming_)?uniform|bernoulli|binomial|multinomial"
    r"|poisson|exponential|geometric|cauchy|standard_gamma|sample_dirichlet|gumbel_softmax|fractional_max_pool.*"
)
_MASKS = re.compile(r"(feature_)?dropout([123]d)?")  # each multiplies its input by a random mask
# Operations that draw only while training. For each, where its rate and its training flag are, if it has them.
_Argument = tuple[int, str] | None
_WHILE_TRAINING: dict[str, tuple[_Argument, _Argument]] = {
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), ((1, "p"), (2, "training"))),
    "rrelu": (None, (3, "training")),
    "scaled_dot_product_attention": ((4, "dropout_p"), None),
    "multi_head_attention_forward": ((10, "dropout_p"), (13, "training")),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def has_cpu_generator(kwargs: dict[str, Any]) -> bool:
    generator = kwargs.get("generator")
    return isinstance(generator, torch.Generator) and generator.device.type == "cpu"


def is_random(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    def given(argument: _Argument) -> Any:
        if argument is None:
            return True
        position, keyword = argument
        return args[position] if position < len(args) else kwargs.get(keyword)

    name = operation.name
    if operation.custom is not None or kwargs.get("generator") is not None:
        return False
    if _MASKS.fullmatch(name):
        return bool(given((1, "p")) and (given((2, "training")) or kwargs.get("train")))
    if name in _RECURRENT:  # the rate is the one float, and the training flag follows it
        return any(type(value) is float and value > 0 and args[at + 1] for at, value in enumerate(args))
    if name in _WHILE_TRAINING:
        return all(map(given, _WHILE_TRAINING[name]))
    return bool(_DRAWS.fullmatch(name))


def draw_on_cpu(
    operation: Operation, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], home: torch.device
) -> Any:
    """Gives the result on the device `home`."""
    is_written = operation.writes(kwargs)
    if _MASKS.fullmatch(operation.name) and args:  # only the mask travels, so the graph is that of a CPU run
        mask = function(torch.ones_like(args[0], device=_CPU), *args[1:], **kwargs).to(home)
        return args[0].mul_(mask) if is_written else args[0] * mask
    cpu_kwargs = dict(kwargs)
    if "device" in kwargs:
        cpu_kwargs["device"] = _CPU
    is_new_leaf = cpu_kwargs.pop("requires_grad", False)  # a copy of a leaf would not be one
    # nn.init switches grad mode off only inside, so the copy back into a parameter has to do that too.
    is_fill = is_written and bool(_DRAWS.fullmatch(operation.name))
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_fill):
        result = function(*moved_to(_CPU, args), **moved_to(_CPU, cpu_kwargs))
        if is_written:
            return operation.written_to(args, kwargs)[0].copy_(result)
    return result.to(home).requires_grad_() if is_new_leaf else moved_to(home, result)


def moved_to(device: torch.device, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(moved_to(device, item) for item in value)
    if type(value) is dict:
        return {key: moved_to(device, item) for key, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
