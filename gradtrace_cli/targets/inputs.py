"""Makes the inputs of a model: from `--input`, from its file, or from its first layer."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradtrace_cli.capture.models import kind_of
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.numerics.transfers import free_bytes
from gradtrace_cli.targets.input_specs import INTEGERS, InputSpec
from gradtrace_cli.targets.weights import read_tensors
from gradtrace_cli.torch_compat.jit import is_torchscript, script_forward

_IMAGE_SIDES = (32, 28, 64, 224)


@dataclass
class Signature:
    """The arguments that a model's `forward` takes."""

    names: list[str]
    required: list[str]
    keyword_only: Sequence[str] = ()
    any_positional: bool = False
    any_keyword: bool = False

    def takes(self, name: str) -> bool:
        return name in self.names or self.any_keyword

    def __str__(self) -> str:
        return ", ".join(self.names) or "no named inputs"


@dataclass
class Inputs:
    """The values that a model is called with."""

    args: dict[str, Any] = field(default_factory=dict)  # by position, under the names that forward gives them
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def named(self) -> dict[str, Any]:
        return {**self.args, **self.kwargs}

    def __str__(self) -> str:
        return ", ".join(f"{name}={_spell(value)}" for name, value in self.named.items())


def _spell(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{'x'.join(map(str, value.shape)) or '()'}:{str(value.dtype).removeprefix('torch.')}"


def _on_device(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_on_device(item, device) for item in value)
    if type(value) is dict:
        return {key: _on_device(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def signature_of(model: nn.Module) -> Signature:
    if is_torchscript(model):
        method = script_forward(model)
        if method is None:
            raise GradtraceError("This TorchScript file has no forward method, so there is nothing to run.")
        arguments = method.schema.arguments[1:]
        return Signature([a.name for a in arguments], [a.name for a in arguments if not a.has_default_value()])
    parameters = list(inspect.signature(model.forward).parameters.values())
    kinds = {parameter.kind for parameter in parameters}
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Signature(
        names=[p.name for p in plain],
        required=[p.name for p in plain if p.default is p.empty],
        keyword_only=[p.name for p in plain if p.kind is p.KEYWORD_ONLY],
        any_positional=inspect.Parameter.VAR_POSITIONAL in kinds,
        any_keyword=inspect.Parameter.VAR_KEYWORD in kinds,
    )


class InputMaker:
    """Makes the inputs of one model, from `--input` or by guessing from its first layers."""

    def __init__(self, model: nn.Module, device: torch.device, seed: int, remark: Callable[[str], None]) -> None:
        self._model, self._device, self._seed, self._remark = model, device, seed, remark
        self.signature = signature_of(model)
        self.keywords: Sequence[str] = ()  # an export takes each input only in the way that it was exported with
        self.constants: dict[str, Any] = {}  # for the arguments that are not given

    def given(self, specs: Sequence[InputSpec]) -> Inputs:
        generator = torch.Generator().manual_seed(self._seed)
        values: list[tuple[str | None, Any]] = []
        for spec in specs:
            values += self._from_file(spec) if spec.file else [(spec.name, self._random(spec, generator))]
        return self.arranged(values)

    def arranged(self, values: Sequence[tuple[str | None, Any]]) -> Inputs:
        """Fits values, of which only some may have names, to the arguments of `forward`."""
        label = self._label_of_first([name for name, _ in values])
        if label:
            values = [(None, values[0][1]), *values[1:]]
        by_name, extra = self._assigned(values)
        by_name = {**self.constants, **by_name}
        if missing := [name for name in self.signature.required if name not in by_name]:
            raise GradtraceError(f"forward also needs {', '.join(missing)}. Add --input {missing[0]}=SHAPE.")
        args = {name: by_name.pop(name) for name in self._positional(by_name)} | extra
        if label and args:
            first = next(iter(args))
            self._remark(f"{label} was passed as forward's first argument, {first}.")
            args = {label if name == first else name: value for name, value in args.items()}
        return Inputs(args, by_name)

    def _assigned(self, values: Sequence[tuple[str | None, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values by the argument that each is for, and those that are left for `*args`."""
        signature, given = self.signature, {name for name, _ in values}
        free = [name for name in signature.names if name not in given]
        by_name: dict[str, Any] = {}
        extra: dict[str, Any] = {}
        for name, value in values:
            value = _on_device(value, self._device)
            if name in by_name:
                raise GradtraceError(f"--input gives '{name}' twice.")
            if name and not signature.takes(name):
                raise GradtraceError(f"--input names '{name}', and forward takes {signature}.")
            if name or free:
                by_name[name or free.pop(0)] = value
            elif signature.any_positional:
                extra[f"input{len(extra) or ''}"] = value
            else:
                raise GradtraceError(f"There are {len(values)} inputs, and forward takes {signature}.")
        return by_name, extra

    def _positional(self, given: Collection[str]) -> list[str]:
        """The leading arguments of `forward`, up to the first that is not given or must go by keyword."""
        by_position = set(given).difference(self.keywords, self.signature.keyword_only)
        return list(itertools.takewhile(by_position.__contains__, self.signature.names))

    def _label_of_first(self, names: Sequence[str | None]) -> str | None:
        """A name that forward does not know can only be the user's word for its first argument: x for `input`."""
        signature = self.signature
        if not names or names[0] in signature.names or (len(names) > 1 and not signature.any_keyword):
            return None
        if signature.names:
            return None if signature.names[0] in names else names[0]
        return names[0] if signature.any_positional and len(names) == 1 else None

    def inferred(self) -> Inputs:
        if not self.signature.names and not self.signature.any_positional:
            return Inputs()
        for layer, spec in self._guesses():
            inputs = self.given([spec])
            if self._accepts(inputs):
                self._remark(
                    f"The input is random, and its shape was inferred from {layer}: {inputs}. Set it with --input."
                )
                return inputs
        needed = self.signature.required or self.signature.names[:1] or ["x"]
        example = " ".join(f"--input {name}=SHAPE" for name in needed)
        raise GradtraceError(
            f"The model's input cannot be inferred. Give it as {example}, with a shape such as 2x3x32x32."
        )

    def _guesses(self) -> Iterator[tuple[str, InputSpec]]:
        if len(self.signature.required) > 1:
            return
        layers = [(path, layer) for path, layer in self._model.named_modules() if list(layer.parameters(recurse=False))]
        for path, layer in layers[:3]:
            kind, weight = kind_of(layer), next(layer.parameters())
            if nn.parameter.is_lazy(weight) or weight.dim() == 0:
                continue
            label = path or kind
            if kind.startswith("Embedding") or isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
                yield label, InputSpec("", shape=(2, 8), dtype="int64", high=weight.shape[0])
            elif weight.dim() > 2:
                channels = getattr(layer, "in_channels", weight.shape[1])
                sides = _IMAGE_SIDES if weight.dim() < 5 else _IMAGE_SIDES[:1]  # a large volume takes too much memory
                for side in sides:
                    yield label, InputSpec("", shape=(2, channels, *[side] * (weight.dim() - 2)))
            else:
                shapes = [(2, weight.shape[-1]), (2, 8, weight.shape[-1])]
                if kind in ("RNN", "GRU", "LSTM", "MultiheadAttention"):
                    shapes.reverse()  # try a sequence first
                yield from ((label, InputSpec("", shape=shape)) for shape in shapes)

    def _accepts(self, inputs: Inputs) -> bool:
        """Tried in eval mode, and with the buffers put back, so that the real run is the model's first."""
        modes = {module: module.training for module in self._model.modules() if hasattr(module, "training")}
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                for module in modes:
                    module.training = False
                self._model(*inputs.args.values(), **inputs.kwargs)
        except Exception:  # whatever the model raises, the guess was wrong
            return False
        finally:
            for module, training in modes.items():
                module.training = training
            for buffer, before in buffers:
                buffer.copy_(before)
        return True

    def _random(self, spec: InputSpec, generator: torch.Generator) -> Tensor:
        floats = (parameter.dtype for parameter in self._model.parameters() if parameter.is_floating_point())
        dtype = getattr(torch, spec.dtype) if spec.dtype else next(floats, torch.float32)
        size = math.prod(spec.shape) * dtype.itemsize
        free = free_bytes(self._device)
        if size > free / 4:  # the model needs room for several tensors of this size
            raise GradtraceError(
                f"--input {spec.text} is too large: it alone takes {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB "
                "is free. Use a smaller shape."
            )
        if spec.dtype in INTEGERS:
            return torch.randint(int(spec.high or self._default_high(spec)), spec.shape, generator=generator).to(dtype)
        if spec.high is not None:
            return torch.rand(spec.shape, generator=generator, dtype=dtype) * spec.high
        return torch.randn(spec.shape, generator=generator, dtype=dtype)

    def _default_high(self, spec: InputSpec) -> int:
        tables = (layer for layer in self._model.modules() if kind_of(layer).startswith("Embedding"))
        rows = next((weight.shape[0] for layer in tables for weight in layer.parameters(recurse=False)), 2)
        high = min(rows, INTEGERS[spec.dtype or "int64"])
        if spec.dtype != "bool":
            self._remark(f"Integer inputs without a bound are below {high}. Set it as in ids=1x8:int64:{high}.")
        return high

    def _from_file(self, spec: InputSpec) -> list[tuple[str | None, Any]]:
        """A file gives one value if `--input` names it, and otherwise all that it holds."""
        assert spec.file is not None
        found = _read_arrays(spec.file) if spec.file.lower().endswith((".npy", ".npz")) else read_tensors(spec.file)
        values: list[tuple[str | None, Any]]
        if isinstance(found, Mapping):
            values = self._from_mapping(spec, found)
        elif isinstance(found, (list, tuple)) and spec.name is None:
            values = [(None, value) for value in found]
        else:
            values = [(spec.name, found)]
        return [(name, self._cast(value)) for name, value in values]

    def _from_mapping(self, spec: InputSpec, found: Mapping[Any, Any]) -> list[tuple[str | None, Any]]:
        if spec.name and spec.name in found:
            return [(spec.name, found[spec.name])]
        if len(found) == 1:
            [(key, value)] = found.items()
            return [(spec.name or (key if key in self.signature.names else None), value)]
        if spec.name:  # the whole mapping is that one argument
            return [(spec.name, found)]
        if all(map(self.signature.takes, found)):
            return list(found.items())
        if all(str(key).startswith("arr_") for key in found):  # what np.savez calls the arrays that it gets by position
            return [(None, value) for value in found.values()]
        raise GradtraceError(
            f"{spec.file} holds {', '.join(map(str, list(found)[:8]))}, and forward takes "
            f"{', '.join(self.signature.names)}. Pick one, as in --input NAME={spec.file}."
        )

    def _cast(self, value: Any) -> Any:
        """NumPy saves float64 unless told otherwise."""
        wanted = {parameter.dtype for parameter in self._model.parameters()}
        if isinstance(value, Tensor) and value.dtype is torch.float64 and wanted == {torch.float32}:
            self._remark("A float64 input was converted to the model's float32.")
            return value.float()
        return value


def _read_arrays(path: str) -> Tensor | dict[str, Tensor]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return torch.from_numpy(loaded)
        with loaded:
            return {name: torch.from_numpy(loaded[name]) for name in loaded.files}
    except Exception as error:  # NumPy raises many kinds for a damaged file
        raise GradtraceError(f"Cannot read numbers from {path}: {error}") from error
