"""The user's traceback as plain `python` would have shown it."""

from __future__ import annotations

import importlib
import os
import runpy
import traceback
from types import FrameType

from gradtrace_cli.model.errors import TargetError
from gradtrace_cli.source.positions import OUR_FOLDER, OURS, TORCH, USER, Positions
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.frames import REDISPATCH

_STARTERS = (runpy.__file__, importlib.__file__, "<frozen runpy>", "<frozen importlib.")


def _is_hidden(file: str) -> bool:
    return file.startswith(_STARTERS) or os.path.realpath(file).startswith(OUR_FOLDER)


def users_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        part = pending.pop()
        kept: list[traceback.FrameSummary] = []
        for frame in part.stack:
            if frame.name == REDISPATCH:
                del kept[-1:]
            elif not _is_hidden(frame.filename):
                kept.append(frame)
        part.stack[:] = kept
        pending += filter(None, (part.__cause__, part.__context__))
    return "".join(summary.format()).rstrip()


def users_frames(error: BaseException, positions: Positions) -> list[FrameType]:
    """Innermost first. They still hold their variables."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [index for index, frame in enumerate(frames) if frame.f_code.co_name == "run_user_code"]
    return [frame for frame in reversed(frames[ours[0] if ours else 0 :]) if positions.code_of(frame).kind == USER]


def failure_of(error: BaseException, options: RunOptions) -> TargetError:
    if isinstance(error, SystemExit):
        how = f"with status {error.code}" if isinstance(error.code, int) else f'saying "{error.code}"'
        return TargetError(
            f"{options.invocation} exited {how} before the backward call. Its own arguments go after --."
        )
    return TargetError(users_traceback(error))


def is_from_our_hook(error: BaseException, positions: Positions) -> bool:
    """Our hooks run inside the script's backward call, and what goes wrong in them is not the script's fault."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [at for at, frame in enumerate(frames) if frame.f_code is BackwardCall.run.__code__]
    kinds = [positions.code_of(frame).kind for frame in frames[calls[-1] + 1 :]] if calls else []
    return kinds[:1] == [OURS] and max(kinds) <= TORCH
