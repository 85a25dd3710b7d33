"""Notices a script that trains in child processes, where gradtrace could neither answer nor stop it."""

from __future__ import annotations

import mmap
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import torch

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.torch_compat.patches import Patches


class Children:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._trained = mmap.mmap(-1, 1)  # one byte that forked children share

    @property
    def is_parent(self) -> bool:
        return os.getpid() == self._parent

    @property
    def refusal(self) -> GradtraceError | None:
        if not self._trained[0]:
            return None
        return GradtraceError(
            "The script trains in child processes, which gradtrace cannot follow. Run it in one process, or start "
            "the ranks with `torchrun -m gradtrace_cli COMMAND SCRIPT`."
        )

    def refuse_spawning(self, patches: Patches, stop: Callable[[], NoReturn]) -> None:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            self._trained[0] = True
            stop()

        for owner in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            patches.set(owner, "start_processes", refuse)

    def in_data_worker(self) -> bool:
        """Ask at a backward call. A data set may run one; any other forked child is ended, and so is its parent."""
        if self.is_parent:
            return False
        if torch.utils.data.get_worker_info() is not None:
            return True
        if not self._trained[0]:
            self._trained[0] = True
            os.kill(self._parent, signal.SIGINT)
        os._exit(0)
