"""The events of a run. A probe overrides the methods for those that it wants, and is called for no other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import ModuleCall, Origin, tensors_among
from gradtrace_cli.loop.events import LoopSubscriber
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import Gradients

P = ParamSpec("P")
T = TypeVar("T")


def not_callable(*args: object) -> NoReturn:
    """The function of an operation that ran outside Python."""
    raise NotImplementedError("it ran inside TorchScript")


@dataclass(slots=True)
class OperationCall:
    """One call of a torch function by the program, with its result once it has run."""

    operation: Operation
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    origin: Origin
    frame: FrameType | None
    result: Any = None
    _inputs: list[Tensor] | None = field(default=None, init=False, repr=False)

    @property
    def writes(self) -> bool:
        return self.operation.writes(self.kwargs)

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors whose values it reads."""
        found = self._inputs
        if found is None:
            reads = self.operation.reads
            found = tensors_among(self.args if reads is None else self.args[reads])
            if self.kwargs:
                found += tensors_among(self.kwargs.values())
            if self.result is not None:  # until it has run, a probe may change its arguments
                self._inputs = found
        return found

    @property
    def tensors(self) -> list[Tensor]:
        """All that are among its arguments, also those that only give a shape or a type."""
        return self.inputs if self.operation.reads is None else tensors_among([*self.args, *self.kwargs.values()])

    @property
    def outputs(self) -> list[Tensor]:
        return self.operation.outputs_of(self.args, self.kwargs, self.result)


@dataclass
class CheckedCall:
    """A backward call that the rules will judge, or the end of the program."""

    seen: Backward
    built: TraceBuilder
    call: BackwardCall
    where: CodePosition
    is_users: bool = False  # the program's own call runs, and not a pass of gradtrace's
    nodes_run: Sequence[int] = ()  # by node, whether backward has been through it


class Events(LoopSubscriber):
    """All that a probe can be told: the events below, and those of the training loop in `loop/events.py`."""

    def install(self, patches: Patches) -> None:
        """The session begins. What is patched here is put back when it ends."""

    def prepare_operation(self, call: OperationCall) -> None:
        """Before any operation. This may change the call's function and arguments."""

    def before_special(self, call: OperationCall) -> None:
        """Before an operation that computes no tensor, such as `.item()` or a read of `.grad`."""

    def after_operation(self, call: OperationCall) -> None:
        """After one that does."""

    def operation_failed(self, call: OperationCall) -> None: ...

    def before_model(self, model: nn.Module) -> None:
        """Before a module is called from outside any other."""

    def open_module(self, module: nn.Module) -> Callable[..., Any] | None:
        """For a model file's module: a stand-in for its forward that shows what happens inside."""

    def after_module(self, call: ModuleCall, output: Tensor) -> None: ...

    def see_frame(self, frame: FrameType) -> None:
        """The user's code is about to run an operation, or has returned."""

    def see_variable(self, function: str, name: str, tensor: Tensor) -> None:
        """A local has been assigned."""

    def before_step(self, optimizer: Optimizer, where: CodePosition) -> None: ...

    def after_closure(self, optimizer: Optimizer) -> None:
        """Inside a step, its closure has computed the gradients."""

    def after_step(self, optimizer: Optimizer, where: CodePosition) -> None: ...

    def before_engine(self, call: BackwardCall, where: CodePosition) -> None:
        """Just before any backward call of the program's runs, judged or not. What this raises, that call raises."""

    def derivative_returned(self, call: BackwardCall, result: Any, where: CodePosition) -> None:
        """After a call that is part of a forward pass: autograd.grad with create_graph, or one of torch.func's."""

    def before_backward(self, checked: CheckedCall) -> Iterable[object]:
        """Gives evidence for the rules. The graph is built, and still has what it saved."""
        return ()

    def after_node(self, checked: CheckedCall, node: int, results: Gradients, gradients: Gradients) -> None:
        """Inside backward, while the node still has what it saved."""

    def after_backward(self, checked: CheckedCall) -> Iterable[object]:
        """Gives evidence for the rules, also if backward raised or the program has ended."""
        return ()

    def backward_returned(self, call: BackwardCall, result: Any, where: CodePosition) -> None:
        """After any backward call of the program's, judged or not."""

    def start_afresh(self) -> None:
        """A new forward pass begins."""

    def sum_up(self, has_ended: bool) -> None:
        """The rules are about to be asked, so any evidence that was held back is due. The program may have ended."""


class Subscribers:
    """The probes that want each event. An attribute with the event's name lists their methods."""

    before_model: list[Callable[[nn.Module], None]]
    after_module: list[Callable[[ModuleCall, Tensor], None]]
    see_frame: list[Callable[[FrameType], None]]
    see_variable: list[Callable[[str, str, Tensor], None]]

    def __init__(self) -> None:
        vars(self).update({name: [] for name in vars(Events) if not name.startswith("_")})

    def add(self, probe: Events) -> None:
        for name, methods in vars(self).items():
            if getattr(type(probe), name) is not getattr(Events, name):
                methods.append(getattr(probe, name))

    def keep_only(self, patches: Patches, probes: Sequence[Events]) -> None:
        """Until `patches` are undone. The lists are changed in place, since hot paths hold them."""
        for methods in vars(self).values():
            patches.callback(methods.__setitem__, slice(None), list(methods))
            methods[:] = [method for method in methods if getattr(method, "__self__", None) in probes]

    def tell(self, event: Callable[Concatenate[Events, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """`tell(Events.after_step, optimizer, where)` calls every probe's after_step, and gives the results."""
        return [method(*args, **kwargs) for method in self.of(event)]

    def of(self, event: Callable[Concatenate[Events, P], T]) -> list[Callable[P, T]]:
        methods: list[Callable[P, T]] = getattr(self, event.__name__)
        return methods
