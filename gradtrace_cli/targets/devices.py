"""`--device`: checks that it is there, and steers a script's tensors to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.operations import Operation, Role
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.torch_compat.patches import Patches

Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]

_MOVES = ("to", "cpu", "copy", "type", "Parameter", "Variable", "pin_memory", "data", "detach")


def choose_device(name: str | None) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]{1,2})?", name or "cpu"):
        raise GradtraceError(f"--device '{name}' is not one of cpu, cuda, cuda:N, mps or auto.")
    device = torch.device(name or "cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        why = f"it sees {count} CUDA device{'s' * (count != 1)}" if torch.version.cuda else "it was built without CUDA"
        raise GradtraceError(
            f"There is no device {name} for torch {torch.__version__}: {why}. Use --device cpu or auto."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise GradtraceError("There is no device mps on this machine. Use --device cpu or auto.")
    return device if device.type == "cpu" else torch.device(device.type, device.index or 0)


class Steering(Probe):
    """Applies --device and --train or --eval to a script."""

    def __init__(self, session: Session, device: torch.device | None, train: bool | None) -> None:
        super().__init__(session)
        self.prepares_models = True
        self._device, self._train = device, train
        self._placement = None if device is None else Placement(device)

    def install(self, patches: Patches) -> None:
        if self._placement is not None:
            self._placement.install(patches)

    def prepare_operation(self, call: OperationCall) -> None:
        if self._placement is not None:
            call.function, call.args, call.kwargs = self._placement.adapt(
                call.operation, call.function, call.args, call.kwargs
            )

    def before_model(self, model: torch.nn.Module) -> None:
        if not self.prepares_models:
            return
        if self._device is not None and self._device.type != "cpu":
            model.to(self._device)
        if self._train is not None and any(part.training != self._train for part in model.modules()):
            model.train(self._train)
            self.forward.remarks.add(f"The script's models were put in {'train' if self._train else 'eval'} mode.")


class Placement:
    """Whatever the script sends to an accelerator goes to the chosen device instead.

    For an accelerator, a tensor also moves there when it first meets one that is there or that requires grad.
    Data sets stay on the CPU, and weights are drawn there, so they are the same as in a CPU run.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def install(self, patches: Patches) -> None:
        patches.wrap(torch, "set_default_device", lambda original, device: original(self._redirect(device)))
        patches.wrap(torch.nn.Module, "to", self._module_to)
        if self._device.type == "cpu":
            patches.set(torch.cuda, "is_available", lambda: False)
            patches.set(torch.backends.mps, "is_available", lambda: False)
            for name in ("synchronize", "set_device"):
                patches.set(torch.cuda, name, lambda *args, **kwargs: None)
            patches.wrap(
                torch, "load", lambda load, file, *_, **kwargs: load(file, **{**kwargs, "map_location": "cpu"})
            )

    def adapt(
        self, operation: Operation, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Call:
        if operation.name == "cuda":
            return Tensor.to, (args[0], self._device), {}
        if operation.name == "type" and len(args) > 1 and getattr(args[1], "is_cuda", False):
            return Tensor.to, (args[0], self._device, args[1].dtype), {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self._redirect(kwargs["device"])}
        if operation.name == "to":
            args = [self._redirect(value) if at == 1 else value for at, value in enumerate(args)]
        if self._device.type == "cpu":
            return (Tensor.contiguous, args[:1], {}) if operation.name == "pin_memory" else (function, args, kwargs)
        if operation.role is Role.ESCAPE:
            return function, (args[0].cpu(), *args[1:]), kwargs
        if operation.role is not Role.COMPUTE or operation.name in _MOVES:
            return function, args, kwargs
        if operation.in_place and args and isinstance(args[0], Tensor) and args[0].is_cpu:
            # What is written to may be a view, so it stays, and the operands come to it.
            return function, [value.cpu() if isinstance(value, Tensor) else value for value in args], kwargs
        learning = torch.is_grad_enabled()
        if any(not t.is_cpu or (learning and t.requires_grad) for t in tensors_in((args, kwargs))):
            return function, self._moved(args), {name: self._moved(value) for name, value in kwargs.items()}
        return function, args, kwargs

    def _module_to(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It looks up the device before it touches any tensor."""
        if "device" in kwargs:
            kwargs["device"] = self._redirect(kwargs["device"])
        return original(module, *map(self._redirect, args[:1]), *args[1:], **kwargs)

    def _redirect(self, device: Any) -> Any:
        named = isinstance(device, (str, torch.device)) and str(device).startswith(("cuda", "mps"))
        return self._device if named or type(device) is int else device

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        if not isinstance(value, Tensor) or not value.is_cpu:
            return value
        if value.requires_grad and value.is_leaf:
            value.data = value.data.to(self._device)  # the same object, so that its optimizer still holds it
            return value
        return value.to(self._device)
