"""The events of a training loop, as the methods of a subscriber."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradtrace_cli.torch_compat.engine import BackwardCall

Around = AbstractContextManager[object]
NOTHING: Around = nullcontext()  # from a subscriber that has nothing to do around this call


class CallKind(Enum):
    """What a call of the autograd engine is for. `--step` and `watch` count only the first kind."""

    COUNTED = auto()
    DERIVATIVE = auto()  # autograd.grad with create_graph, which is part of a forward pass
    NESTED = auto()  # inside another backward call, as with a reentrant checkpoint
    TRANSFORMED = auto()  # under vmap, torch.func or a tracer, where tensors are stand-ins


@dataclass(slots=True)
class CountedCall:
    """A backward call that counts, and what the engine gave for it once it has returned."""

    call: BackwardCall
    result: Any = None


@dataclass(eq=False, slots=True)
class OptimizerStep:
    """One call of an optimizer's `step`. If that calls the `step` of its base class, they are one step."""

    optimizer: Optimizer
    has_closure: bool  # then the gradients are computed during the step, and not before it
    outer: OptimizerStep | None  # the step of another optimizer that is making this one

    def is_inside(self, other: OptimizerStep) -> bool:
        return self.outer is not None and (self.outer is other or self.outer.is_inside(other))


@dataclass(slots=True)
class Clipping:
    """One call of `clip_grad_norm_` or its like."""

    parameters: Any  # as torch will get them
    limit: float | Tensor

    def leaves(self) -> list[Tensor]:
        """Call before torch does the clipping, which uses up an iterator."""
        given = self.parameters
        leaves = [given] if isinstance(given, Tensor) else list(given)
        if inspect.isgenerator(given):  # torch warns of an empty generator, so it must get a generator again
            self.parameters = (leaf for leaf in leaves)
        elif isinstance(given, Iterator):
            self.parameters = leaves
        return leaves


@dataclass(slots=True)
class ModelCall:
    """A call of a module from outside any other, and its result once it has returned."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


class LoopSubscriber:
    """Something that is told what a training loop does. It overrides the events that it wants, and gets no others.

    An `around_` method gives a context, and the program's call runs inside that.
    """

    # True if torch.compile stays on beside this subscriber. It must then be kept from compiling the hooks.
    leaves_compiler_on: ClassVar[bool] = False

    def is_at_own_work(self) -> bool:
        """Whether a backward call made now, on this thread, is this subscriber's own. Nobody is told of those."""
        return False

    def around_backward(self, counted: CountedCall) -> Around:
        return NOTHING

    def make_backward_call(self, call: BackwardCall, kind: CallKind) -> Any:
        """Runs the call in the program's place. Only the latest subscriber that overrides this is asked."""
        return call.run()

    def around_new_group(self, optimizer: Optimizer, group: dict[str, Any]) -> Around:
        """An optimizer gets some parameters, which happens first when it is made."""
        return NOTHING

    def step_began(self, step: OptimizerStep) -> None: ...

    def around_closure(self, step: OptimizerStep) -> Around:
        """LBFGS and Lightning run the model inside the step, perhaps several times."""
        return NOTHING

    def step_ended(self, step: OptimizerStep) -> None: ...

    def step_failed(self, step: OptimizerStep) -> None:
        """It has raised, so `step_ended` will not come."""

    def step_skipped(self, optimizer: Optimizer) -> None:
        """GradScaler has left out a step, since the gradients overflowed."""

    def around_clipping(self, clipping: Clipping) -> Around:
        """Clipping that is compiled into the program's code is not seen."""
        return NOTHING

    def around_clearing(self, owner: Optimizer | nn.Module) -> Around:
        """A call of `zero_grad`."""
        return NOTHING

    def loss_scaled(self, scaler: torch.amp.GradScaler, loss: Any, scaled: Any) -> None:
        """A GradScaler that is not enabled sends neither this nor the other events of a scaler."""

    def around_unscaling(self, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> Around:
        return NOTHING

    def scale_expired(self, scaler: torch.amp.GradScaler) -> None:
        """GradScaler is about to update its factor, for the next step."""

    def mode_set(self, module: nn.Module, training: bool) -> None:
        """The program has called `train` or `eval`. The calls that this makes on the module's parts are not told."""

    def around_model(self, call: ModelCall) -> Around:
        return NOTHING

    def model_wrapped(self, wrapper: DistributedDataParallel) -> None: ...

    def sync_suspended(self, wrapper: DistributedDataParallel) -> None:
        """The program has called `no_sync`."""

    def tensors_exchanged(self, name: str, arguments: list[Any]) -> None:
        """The program is about to call this function of `torch.distributed`."""

    def graph_capture_began(self) -> None:
        """From now on, kernels go into a CUDA graph, and nothing may wait for the device."""

    def graph_capture_ended(self) -> None: ...
