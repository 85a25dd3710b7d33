"""Makes a script plainer without a change to its source, for --against and for the runs that test a difference."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from gradtrace_cli.comparing.orders import Order
from gradtrace_cli.comparing.recording.origins import Call
from gradtrace_cli.model import operations
from gradtrace_cli.targets.placement import Placement
from gradtrace_cli.torch_compat.nodes import REENTRANT
from gradtrace_cli.torch_compat.patches import Patches

_CHECKPOINT_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state", "early_stop")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_NARROWING = ("half", "bfloat16", "float")


class Plainer:
    """The changes that one run makes to its script."""

    def __init__(self, order: Order, altered: list[str]) -> None:
        """`altered` gets the name of each change once it has had an effect."""
        self._order, self._ways, self._altered = order, order.side.plainer, altered
        self._wide_name = next((way for way in ("float64", "float32") if way in self._ways), None)
        self.wide: torch.dtype | None = getattr(torch, self._wide_name) if self._wide_name else None
        self._placement = Placement(torch.device("cpu")) if "cpu" in self._ways else None
        self.is_eager = "eager" in self._ways

    def install(self, patches: Patches, own_work: Callable[[], AbstractContextManager[None]]) -> None:
        if self.wide is not None:
            patches.wrap(DistributedDataParallel, "__init__", partial(self._widen_before_wrapping, own_work))
            patches.wrap(torch.autocast, "__init__", self._without_autocast)
            patches.wrap(torch, "set_default_dtype", lambda original, dtype: original(self._without_half(dtype)))
        if "no-checkpoint" in self._ways:
            patches.wrap(torch.utils.checkpoint, "checkpoint", self._without_checkpoint)
            if REENTRANT.is_available:
                reentrant = torch.utils.checkpoint.CheckpointFunction
                patches.set(reentrant, "apply", staticmethod(lambda function, _, *args: function(*args)))
        if "math" in self._ways:
            _use_plain_kernels(patches)
        if self._placement is not None:
            self._placement.install(patches)
        if self._order.has_steady_dropout:
            _steady_dropout(patches)

    def note(self, way: str | None) -> None:
        if way is not None and not torch.compiler.is_compiling() and way not in self._altered:
            self._altered.append(way)

    def place(self, call: Call) -> None:
        if self._placement is not None:
            call.function, call.args, call.kwargs = self._placement.adapt(
                call.operation, call.function, call.args, call.kwargs
            )

    def keep_from_half(self, call: Call) -> None:
        """For the making of weights and data. What the script makes in float32 stays so, and has the same values."""
        if self.wide is None or call.operation.name in ("view", "frombuffer"):  # these take a dtype to read bytes as
            return
        if call.operation.name in ("half", "bfloat16"):
            self.note(self._wide_name)
            call.function = Tensor.float
        call.args = tuple(map(self._without_half, call.args))
        call.kwargs = {name: self._without_half(value) for name, value in call.kwargs.items()}

    def widen_in_place(self, tensor: Tensor) -> None:
        """For a weight or a buffer. It was set up in the script's own precision, and so has the same values."""
        if self.wide is not None and self._is_narrow(tensor.dtype):
            self.note(self._wide_name)
            tensor.data = tensor.data.to(self.wide)
            if tensor.grad is not None:
                tensor.grad = tensor.grad.to(self.wide)

    def widened(self, value: Any) -> Any:
        """The same arguments or results, with each narrow tensor or dtype made wide."""
        if type(value) in (list, tuple):
            return type(value)(map(self.widened, value))
        if type(value) is dict:
            return {key: self.widened(item) for key, item in value.items()}
        if self.wide is None or not self._is_narrow(value.dtype if isinstance(value, Tensor) else value):
            return value
        self.note(self._wide_name)
        return value.to(self.wide) if isinstance(value, Tensor) else self.wide

    def run_wide(self, call: Call, run: Callable[[Call], Any]) -> Any:
        name = call.operation.name
        if self.wide is None or name in operations.VIEWS:  # a view must stay one of the script's own tensor
            return run(call)
        if name in _NARROWING and self._is_narrow(getattr(torch, name)):
            self.note(self._wide_name)
            return call.args[0].to(self.wide)
        written = call.operation.written_to(call.args, call.kwargs) if call.operation.writes(call.kwargs) else []
        if any(self._is_narrow(tensor.dtype) for tensor in written):
            narrow = written[0].dtype
            call.args = [a.to(narrow) if isinstance(a, Tensor) and a.dtype == self.wide else a for a in call.args]
            return run(call)
        call.args, call.kwargs = self.widened(tuple(call.args)), self.widened(call.kwargs)
        return self.widened(run(call))

    def _widen_before_wrapping(
        self,
        own_work: Callable[[], AbstractContextManager[None]],
        original: Callable[..., None],
        wrapper: DistributedDataParallel,
        /,
        module: nn.Module,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """DDP's hooks are on nodes that a change of dtype replaces, and it would then average nothing."""
        with own_work():
            for parameter in module.parameters():
                self.widen_in_place(parameter)
        original(wrapper, module, *args, **kwargs)

    def _without_half(self, value: Any) -> Any:
        if value is not torch.float16 and value is not torch.bfloat16:
            return value
        self.note(self._wide_name)
        return torch.float32

    def _is_narrow(self, dtype: object) -> bool:
        if self.wide is None or not isinstance(dtype, torch.dtype):
            return False
        return dtype.is_floating_point and 1 < dtype.itemsize < self.wide.itemsize

    def _without_autocast(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        if bound.arguments.get("enabled", True):
            self.note(self._wide_name)
        bound.arguments["enabled"] = False
        original(*bound.args, **bound.kwargs)

    def _without_checkpoint(self, _: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.note("no-checkpoint")
        return function(*args, **{name: value for name, value in kwargs.items() if name not in _CHECKPOINT_OPTIONS})


def _use_plain_kernels(patches: Patches) -> None:
    def attend(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return original(*args, **kwargs)

    def make_optimizer(names: list[str], original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | dict.fromkeys(names, False))

    patches.wrap(functional, "scaled_dot_product_attention", attend)
    patches.enter_context(sdpa_kernel(SDPBackend.MATH))
    patches.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    for kind in [kind for kind in vars(torch.optim).values() if isinstance(kind, type) and "__init__" in vars(kind)]:
        if names := [name for name in ("fused", "foreach") if name in inspect.signature(kind).parameters]:
            patches.wrap(kind, "__init__", partial(make_optimizer, names))


def switch_off_tf32() -> None:
    """Call before each forward pass, since the script may have switched it on."""
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False


def _steady_dropout(patches: Patches) -> None:
    """Each dropout scales by a constant that depends on its rate, so a rate that differs still shows."""

    def drop(
        default: bool, _: object, input: Tensor, p: float = 0.5, training: Any = None, inplace: bool = False
    ) -> Any:
        if not (default if training is None else training):
            return input
        return input.mul_(1 - p / 2) if inplace else input * (1 - p / 2)

    def attend(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return original(*args[:4], 0.0, *args[5:], **kwargs) * (1 - float(args[4]) / 2)
        rate: float = kwargs.pop("dropout_p", 0.0)
        return original(*args, **kwargs) * (1 - rate / 2)

    for name in _DROPOUTS:
        patches.wrap(functional, name, partial(drop, "alpha" not in name))
    patches.wrap(functional, "scaled_dot_product_attention", attend)
