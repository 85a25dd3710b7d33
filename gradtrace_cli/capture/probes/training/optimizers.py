"""Notes which optimizers there are, and tells the other probes when they step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from gradtrace_cli.capture.events import CheckedCall, Events, OperationCall
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import Origin, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model.evidence import OptimizerFacts
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.steps import Arguments, around_steps, with_closure


class Optimizers(Probe):
    provides = (OptimizerFacts,)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._stepping: set[Optimizer] = set()

    def install(self, patches: Patches) -> None:
        patches.wrap(Optimizer, "add_param_group", self._add_group)
        around_steps(patches, self._step)

    def before_backward(self, checked: CheckedCall) -> Iterable[OptimizerFacts]:
        return map(self.forward.describe_optimizer, self.forward.optimizers)

    def _add_group(self, original: Callable[..., None], optimizer: Optimizer, group: dict[str, Any]) -> None:
        where = self.session.here()
        self.forward.add_optimizer(optimizer, where)
        with self.session.aside():
            try:
                original(optimizer, group)
            except ValueError:
                refused = [tensor for tensor in tensors_in(group) if not tensor.is_leaf]
                call = OperationCall(Operation("optimizer"), original, refused, {}, Origin(where, None), None)
                self.session.subscribers.tell(Events.operation_failed, call)
                raise

    @contextmanager
    def _step(self, optimizer: Optimizer, arguments: Arguments) -> Iterator[Arguments]:
        if optimizer in self._stepping:  # a subclass's step may call its parent's
            yield arguments
            return
        session = self.session
        where = session.here()
        self.forward.add_optimizer(optimizer, where)
        if session.listening:
            arguments = with_closure(arguments, partial(self._observed, optimizer)) or arguments
        with ExitStack() as step:
            self._stepping.add(optimizer)
            step.callback(self._stepping.remove, optimizer)
            if session.on_own_thread:
                step.enter_context(session.paused())  # the step's own arithmetic is of no interest
            session.subscribers.tell(Events.before_step, optimizer, where)
            yield arguments
            session.subscribers.tell(Events.after_step, optimizer, where)

    def _observed(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        def observed(*args: Any, **kwargs: Any) -> Any:
            with self.session.paused(False):
                result = closure(*args, **kwargs)
            self.session.subscribers.tell(Events.after_closure, optimizer)
            return result

        return observed
