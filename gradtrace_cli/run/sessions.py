"""Joins a session, which sees the program, to a policy, which decides what happens at its backward calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from gradtrace_cli.capture.session import ProbeMaker, Session
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.policies.base import Policy, UsersError
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.torch_compat.engine import BackwardCall

# Gets each call with a function that pauses the program at it. It gives what the call returns.
Gate = Callable[[BackwardCall, Callable[[], PausedProgram]], Any]


def session_under(policy: Policy, gate: Gate | None = None, probes: Sequence[ProbeMaker] = ()) -> Session:
    """Each backward call goes to the policy, or else to a `gate` that passes it on. `probes` come after its own."""

    def on_backward(call: BackwardCall, where: CodePosition, frames: list[FrameType]) -> Any:
        def pause() -> PausedProgram:
            return PausedProgram(session, call, where, Scope.of_frames(frames), frames)

        try:
            return policy.at_backward(pause()) if gate is None else gate(call, pause)
        except UsersError as wrapped:
            error = wrapped.__cause__ or wrapped
        raise error  # outside the handler, so that the program's traceback does not show ours

    checker = policy.state.checker
    session = Session([*policy.probes(), *probes], on_backward, checker.add_event if checker else lambda _: None)
    return session
