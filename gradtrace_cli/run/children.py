"""Keeps a script from training unseen in a child process, where gradtrace could neither answer nor stop it."""

from __future__ import annotations

import multiprocessing.spawn
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from os import _exit  # the real one: a script's own call is watched
from pathlib import Path
from typing import Any, NoReturn

import torch

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.torch_compat.engine import BackwardCall, intercept_backward
from gradtrace_cli.torch_compat.patches import Patches


@dataclass
class RunOnArrival:
    """Unpickling this calls a function. In a new Python, that is before the script is imported."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


class Children:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._mark = Path(tempfile.gettempdir(), f"gradtrace-{os.urandom(8).hex()}")  # made by a child that trains
        self._refusal: GradtraceError | None = None

    @property
    def is_parent(self) -> bool:
        return os.getpid() == self._parent

    @property
    def refusal(self) -> GradtraceError | None:
        with suppress(FileNotFoundError):
            self._mark.unlink()
            self._refusal = GradtraceError(
                "The script trains in child processes, which gradtrace cannot follow. Run it in one process, or start "
                "the ranks with torch.multiprocessing.spawn or `torchrun -m gradtrace_cli COMMAND SCRIPT`."
            )
        return self._refusal

    def watch(self, patches: Patches) -> None:
        """A forked child inherits our patches. One that is spawned, or made by a fork server, must be given them."""
        send_to_new_children(patches, RunOnArrival(_guard, (self,)))

    def at_backward(self, call: BackwardCall) -> Any:
        """In a child. A data set may run backward; any other child is ended, and so is the script."""
        if torch.utils.data.get_worker_info() is not None:
            return call.run()
        with suppress(FileExistsError):
            self._mark.touch(exist_ok=False)
            os.kill(self._parent, signal.SIGINT)
        _exit(0)

    def end_forked_child(self, error: BaseException | None) -> NoReturn:
        """As Python would end it. It has nothing to report, and must not go on into gradtrace's code."""
        code = error.code if isinstance(error, SystemExit) else int(error is not None)
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        sys.stdout.flush()
        _exit(code if isinstance(code, int) else int(code is not None))


def send_to_new_children(patches: Patches, payload: RunOnArrival) -> None:
    patches.wrap(multiprocessing.spawn, "get_preparation_data", lambda get, name: {**get(name), "gradtrace": payload})


def _guard(children: Children) -> None:
    patches = Patches()  # never undone
    intercept_backward(patches, children.at_backward)
    children.watch(patches)
