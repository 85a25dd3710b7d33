"""Notes which optimizers there are, and tells the other probes when they step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from gradtrace_cli.capture.events import CheckedCall, Events, OperationCall
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import Origin, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.loop.events import OptimizerStep
from gradtrace_cli.model.evidence import OptimizerFacts
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import ModeLifted


@dataclass
class _Stepping:
    where: CodePosition
    was_listening: bool
    pause: ExitStack


class Optimizers(Probe):
    """The probe that knows the program's optimizers. It passes each step on to the others, with the user's line."""

    provides = (OptimizerFacts,)
    lasts = True  # the session may step back inside a step's closure

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._steps: dict[OptimizerStep, _Stepping] = {}

    def before_backward(self, checked: CheckedCall) -> Iterable[OptimizerFacts]:
        return map(self.forward.describe_optimizer, self.forward.optimizers)

    @contextmanager
    def around_new_group(self, optimizer: Optimizer, group: dict[str, Any]) -> Iterator[None]:
        where = self.session.here()
        self.forward.add_optimizer(optimizer, where)
        with self.session.aside():
            try:
                yield
            except ValueError:
                refused = [tensor for tensor in tensors_in(group) if not tensor.is_leaf]
                add, origin = Optimizer.add_param_group, Origin(where, None)
                call = OperationCall(Operation("optimizer"), add, refused, {}, origin, None)
                self.session.subscribers.tell(Events.operation_failed, call)
                raise

    def step_began(self, step: OptimizerStep) -> None:
        session = self.session
        stepping = self._steps[step] = _Stepping(session.here(), session.listening, ExitStack())
        self.forward.add_optimizer(step.optimizer, stepping.where)
        if session.on_own_thread:
            stepping.pause.enter_context(session.paused())  # the step's own arithmetic is of no interest
        with ModeLifted(session.mode):
            session.subscribers.tell(Events.before_step, step.optimizer, stepping.where)

    @contextmanager
    def around_closure(self, step: OptimizerStep) -> Iterator[None]:
        if step not in self._steps or not self._steps[step].was_listening:
            yield
            return
        with self.session.paused(False):
            yield
        self.session.subscribers.tell(Events.after_closure, step.optimizer)

    def step_ended(self, step: OptimizerStep) -> None:
        if (stepping := self._steps.pop(step, None)) is not None:  # or it began before the session did
            with stepping.pause, ModeLifted(self.session.mode):
                self.session.subscribers.tell(Events.after_step, step.optimizer, stepping.where)

    def step_failed(self, step: OptimizerStep) -> None:
        if (stepping := self._steps.pop(step, None)) is not None:
            stepping.pause.close()
