"""The user's traceback as plain `python` would have shown it."""

from __future__ import annotations

import importlib
import os
import runpy
import traceback
from types import FrameType

from gradtrace_cli.model.errors import TargetError
from gradtrace_cli.model.folders import OUR_FOLDER
from gradtrace_cli.source.positions import OURS, TORCH, USER, Positions, shown_path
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


def place_of(error: BaseException, positions: Positions) -> tuple[str | None, int | None]:
    """The user's innermost file and line on the way to the error."""
    if isinstance(error, SyntaxError) and error.filename and positions.kind_of_file(error.filename) == USER:
        return shown_path(error.filename), error.lineno
    lines = dict(traceback.walk_tb(error.__traceback__))  # a frame's own line has moved on if it had a `finally`
    frames = users_frames(error, positions)
    return (shown_path(frames[0].f_code.co_filename), lines[frames[0]]) if frames else (None, None)


def last_words(error: BaseException) -> str:
    """As a traceback ends, such as "KeyError: 'loss'"."""
    return "".join(line for line in traceback.format_exception_only(error) if not line.startswith("  ")).strip()


def crash_of(error: BaseException, positions: Positions) -> TargetError:
    return TargetError(last_words(error), *place_of(error, positions), traceback=users_traceback(error))


def describe_exit(ended: SystemExit) -> str:
    return f"exited with status {ended.code}" if isinstance(ended.code, int) else f'exited saying "{ended.code}"'


def is_from_our_hook(error: BaseException, positions: Positions) -> bool:
    """Our hooks run inside the script's backward call, and what goes wrong in them is not the script's fault."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [at for at, frame in enumerate(frames) if frame.f_code is BackwardCall.run.__code__]
    kinds = [positions.code_of(frame).kind for frame in frames[calls[-1] + 1 :]] if calls else []
    return kinds[:1] == [OURS] and max(kinds) <= TORCH
