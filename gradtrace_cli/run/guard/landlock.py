"""The system's guard on Linux 5.13 and later. It needs no privileges, cannot be lifted, and passes on to programs."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from gradtrace_cli.run.guard import real

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _MAKE_AND_REMOVE, _MOVE, _TRUNCATE = 1 << 1, 0b111111111 << 4, 1 << 13, 1 << 14

SHARED_MEMORY = "/dev/shm"  # loader workers pass their batches through it
# CUDA writes to the first two. The last two are the files to which the user has sent the output.
_WRITTEN_IN_PLACE = ("/dev", "/proc", "/dev/stdout", "/dev/stderr")


def version() -> int:
    """0 where there is no guard."""
    if sys.platform != "linux":
        return 0
    with suppress(OSError):
        return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    return 0


def refuse_writes_outside(folders: Iterable[str]) -> None:
    """Holds for this thread, and for every thread and process that it starts from now on."""
    in_place = _WRITE_FILE | (_TRUNCATE if version() >= 3 else 0)
    every_write = in_place | _MAKE_AND_REMOVE | (_MOVE if version() >= 2 else 0)
    handled = struct.pack("=Q", every_write)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for folder in (*folders, SHARED_MEMORY):
            _allow(ruleset, folder, every_write)
        for path in _WRITTEN_IN_PLACE:
            _allow(ruleset, path, in_place)
        _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, access: int) -> None:
    with suppress(OSError):  # it is missing, or it is a pipe, which needs no rule
        descriptor = real.open_descriptor(path, os.O_PATH)
        try:
            _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
        finally:
            os.close(descriptor)


def _call(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
