"""What `check` does after its close look: the script goes on at its own speed, with only the lasting probes on."""

from __future__ import annotations

import _thread
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.optim import Optimizer

from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.findings import timeline as limits
from gradtrace_cli.loop.events import NOTHING, Around, CountedCall, ModelCall, OptimizerStep
from gradtrace_cli.model.course import LateNonFinite
from gradtrace_cli.run.agreement import StopAgreement
from gradtrace_cli.run.standard_input import StandardInput
from gradtrace_cli.run.state import RunState
from gradtrace_cli.torch_compat.patches import Patches

_SECONDS_BETWEEN_LOOKS = 0.1
# Once it is time to stop, the next backward call is waited for, then any call of a model, and then nothing.
_SECONDS_FOR_A_CALL, _SECONDS_FOR_A_MODEL = 3.0, 6.0
_PATIENCE_OF_A_RERUN = 4  # times the usual seconds


@dataclass
class LongLookPlan:
    """What the command wants of a long look."""

    show_progress: Callable[[int, float], None]  # gets the steps and the seconds so far
    rerun: LateNonFinite | None = None  # what an earlier run came to. The calls that led to it get a close look.


class LongLook(Probe):
    """The probe that steps the session back, counts what the script then does, and stops it."""

    lasts = True

    def __init__(self, session: Session, state: RunState, plan: LongLookPlan, finish: Callable[[], None]) -> None:
        super().__init__(session)
        assert state.checker is not None
        self._state, self._timeline, self._plan, self._finish = state, state.checker.timeline, plan, finish
        self.is_due = False  # the close look ends with the call that is running
        self.agreement: StopAgreement | None = None  # from then on
        self._steps: Counter[int] = Counter()  # by the optimizer's key
        self._calls_by_hand: Counter[bool] = Counter()  # by whether they write to `.grad`
        self._began = self._heard_at = self._asked_at = 0.0
        self._call_seconds = 0.0  # from the last call but one to the last
        self._answering = threading.RLock()  # never released by the thread that gives the answer
        self._is_closed = False

    def install(self, patches: Patches) -> None:
        self._state.standard_input = StandardInput(patches)
        patches.callback(setattr, self, "_is_closed", True)

    def close(self) -> None:
        """Call before answering. If the timer has begun to answer, this waits for the end of the process."""
        self._answering.acquire()
        self._is_closed = True

    @contextmanager
    def around_backward(self, counted: CountedCall) -> Iterator[None]:
        if self.session.is_over:
            yield
            return
        self._calls_by_hand[counted.call.accumulate_grad] += 1
        self._timeline.later_calls += self._timeline.is_far
        yield
        if self.is_due and self.agreement is None:
            self._begin()
        if self.agreement is not None:
            with self._answering:
                self._after_call(self.agreement)

    def step_ended(self, step: OptimizerStep) -> None:
        self._timeline.later_steps += self._timeline.is_far
        self.step_skipped(step.optimizer)
        self.session.settle_mode()

    def step_skipped(self, optimizer: Optimizer) -> None:
        if optimizer in self.forward.optimizers:
            self._steps[self.forward.optimizers[optimizer][0]] += 1

    def around_model(self, call: ModelCall) -> Around:
        if self.agreement is not None and not self.session.is_over and not self.session.is_at_own_work():
            self.session.settle_mode()
            if self._seconds_overdue() > _SECONDS_FOR_A_CALL:
                self._stop()
        return NOTHING

    def graph_capture_began(self) -> None:
        if self.agreement is not None:
            self._state.remarks.add(
                "The script was stopped where it captures a CUDA graph, since gradtrace cannot see inside one."
            )
            self._stop()

    @property
    def _seconds(self) -> float:
        return limits.MOST_SECONDS * (_PATIENCE_OF_A_RERUN if self._plan.rerun else 1)

    @property
    def _most_steps(self) -> int:
        """Of any one optimizer, so that an inner loop does not use them up. With none, each call is a step."""
        return max(list(self._steps.values()), default=self._calls_by_hand[True] or self._calls_by_hand[False])

    def _begin(self) -> None:
        self.agreement, self._timeline.is_far = StopAgreement(), True
        self._began = self._heard_at = time.monotonic()
        self.session.step_back()
        _thread.start_new_thread(self._keep_time, (self.agreement,))  # the script would see one of `threading`

    def _after_call(self, agreement: StopAgreement) -> None:
        calls, rerun = self.forward.backward_calls, self._plan.rerun
        now = time.monotonic()
        self._call_seconds, self._heard_at = now - self._heard_at, now
        if self._timeline.late_nonfinite or now - self._began > self._seconds:
            agreement.ask()
        is_far_enough = calls > rerun.call if rerun else self._most_steps >= limits.MOST_STEPS
        if is_far_enough or agreement.is_last(calls):
            self._stop()
        if rerun is not None and calls >= rerun.clean_calls and self.session.is_far:
            self.session.step_in()

    def _seconds_overdue(self) -> float:
        """By how much the backward call at which the script is to stop is late."""
        due = max(self._asked_at, self._heard_at + self._call_seconds)
        return time.monotonic() - due if self._asked_at else 0.0

    def _keep_time(self, agreement: StopAgreement) -> None:
        """In a thread, since the script may sleep, wait for input, or wait for a rank that has stopped."""
        options = self._state.options
        may_be_saving = options.write or bool(options.write_to)  # for real, and then it must not be cut short
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if self._is_closed:
                return
            seconds = time.monotonic() - self._began
            agreement.answer_others()
            if seconds > self._seconds:
                agreement.ask()
            if agreement.is_asked and not self._asked_at:
                self._asked_at = time.monotonic()
            self._plan.show_progress(self._most_steps, seconds)
            if self._seconds_overdue() > _SECONDS_FOR_A_MODEL and not may_be_saving:
                self._stop()

    def _stop(self) -> None:
        assert self.agreement is not None
        self.close()
        self.agreement.leave()
        with self.session.aside():
            self._finish()
