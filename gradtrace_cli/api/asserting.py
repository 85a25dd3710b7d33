"""`check` as an assertion, for the user's own test suite."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.api.recording import Recording, state_for_a_block
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.run.policies.tracing import Asserting

Step = Callable[[], object]


def assert_gradients_ok(
    *what: Step | Tensor | Recording | nn.Module | torch.optim.Optimizer,
    steps: int = 1,
    ignore: str | Iterable[str] = (),
) -> None:
    """Raise AssertionError, with the findings as its message, if anything is wrong with the gradients.

    Give it one of these, and beside it any models and optimizers that should learn:

    - a function that runs a training step, or that only returns the loss; it is called `steps` times,
    - a finished `gt.trace`,
    - a loss. Its forward pass is over by then, so lost gradients are found but their lines are not.
    """
    __tracebackhide__ = True  # pytest shows the user's line, and not this one
    watched = [item for item in what if isinstance(item, (nn.Module, torch.optim.Optimizer))]
    subject = _only_subject([item for item in what if not isinstance(item, (nn.Module, torch.optim.Optimizer))])
    if steps < 1:
        raise ValueError(f"steps must be 1 or more, and is {steps}.")
    if isinstance(subject, Recording):
        recording, crash = subject, None
    else:
        recording = Recording(watched, Asserting(state_for_a_block()))
        crash = _record(recording, subject, steps, sys._getframe(1))
    if crash is not None and not recording.crash_explained:
        raise crash
    report = recording.check(ignore)
    if report.findings:
        raise AssertionError(f"\n{report}") from crash
    if crash is not None:
        raise crash
    if not recording.saw_backward:
        raise GradtraceError("Nothing was checked: the step neither called backward nor returned a loss.")


def _only_subject(subjects: list[Any]) -> Recording | Tensor | Callable[[], object]:
    if len(subjects) != 1 or not (isinstance(subjects[0], (Recording, Tensor)) or callable(subjects[0])):
        raise TypeError(
            "Give one step function, trace or loss, as in assert_gradients_ok(lambda: model(x).sum(), model)."
        )
    subject: Recording | Tensor | Callable[[], object] = subjects[0]
    return subject


def _record(
    recording: Recording, subject: Tensor | Callable[[], object], steps: int, caller: FrameType
) -> BaseException | None:
    """Gives what the step raised, if anything."""
    __tracebackhide__ = True
    result: object = subject
    crash = None
    recording.start(caller)
    try:
        if not isinstance(subject, Tensor):
            for _ in range(steps):
                result = subject()
    except BaseException as error:
        crash = error
    recording.stop(crash, result if isinstance(result, Tensor) else None, by_name=False)
    return crash
