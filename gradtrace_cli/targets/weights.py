"""Reads files of tensors, never by unrestricted unpickling, and loads `--weights`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gradtrace_cli.model.errors import GradtraceError

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "weights")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def read_tensors(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        return load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format has its own errors
        pickled = "weights_only" in str(error) and "GLOBAL" in str(error)
        reason = "it holds objects other than tensors" if pickled else "it is empty, truncated or of another format"
        raise GradtraceError(
            f"Cannot read tensors from {path}: {reason}. Save them with torch.save or safetensors."
        ) from error


def load_weights(model: nn.Module, path: str, remark: Callable[[str], None]) -> None:
    state, own = _read_state_dict(path, remark), model.state_dict(keep_vars=True)
    for prefix in _WRAPPER_PREFIXES:
        if set(state).isdisjoint(own):
            state = {str(key).removeprefix(prefix): value for key, value in state.items()}
    if problems := _misfits(state, own):
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise GradtraceError(
            f"{path} does not fit the model: {'; '.join(problems[:3])}{more}. Check the model's arguments."
        )
    model.load_state_dict(dict(state), strict=False)


def _read_state_dict(path: str, remark: Callable[[str], None]) -> Mapping[str, Any]:
    """The file may also be a checkpoint that holds one."""
    state = read_tensors(path)
    for key in _CHECKPOINT_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            remark(f"The weights are those under '{key}' in {path}.")
            state = state[key]
    if not isinstance(state, Mapping):
        raise GradtraceError(f"{path} holds a {type(state).__name__}, and --weights needs a state dict.")
    return state


def _misfits(state: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """Each way in which the weights of a file do not fit the model's own."""
    # A tied weight is stored under only one of its names.
    given = {id(own[key]) for key in state if key in own}
    problems = [f"it lacks {key}" for key in own if id(own[key]) not in given]
    problems += [f"the model has no {key}" for key in state if key not in own]
    for key, value in state.items():
        comparable = key in own and isinstance(value, Tensor) and not nn.parameter.is_lazy(own[key])
        if comparable and value.shape != own[key].shape:
            problems.append(f"{key} is {list(value.shape)} there and {list(own[key].shape)} in the model")
    return problems
