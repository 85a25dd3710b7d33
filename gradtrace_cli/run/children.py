"""Keeps a script from training unseen in a process of its own, where gradtrace could neither answer nor stop it."""

from __future__ import annotations

from functools import partial
from os import _exit  # the real one: a script's own call is watched
from typing import Any

import torch

from gradtrace_cli.loop.backward import intercept_backward
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.run.arrival import run_in_new_children
from gradtrace_cli.run.child import Child
from gradtrace_cli.run.guard.diversion import divert
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.patches import Patches

_TRAINS_UNSEEN = GradtraceError(
    "The script trains in child processes, which gradtrace cannot follow. Run it in one process, or start "
    "the ranks with torch.multiprocessing.spawn or `torchrun -m gradtrace_cli COMMAND SCRIPT`."
)


def watch_children(patches: Patches, child: Child, folder: str) -> None:
    """A forked process inherits our patches. One that is spawned, or made by a fork server, must be given them."""
    without_work = Child(child.assignment)
    run_in_new_children(patches, folder, lambda: partial(_arrive, without_work, folder))


def backward_in_other_process(child: Child, call: BackwardCall) -> Any:
    """A data set may run backward. In any other process of the script's, it ends the run."""
    if torch.utils.data.get_worker_info() is not None:
        return call.run()
    child.call("stop", _TRAINS_UNSEEN)
    _exit(0)


def _arrive(child: Child, folder: str) -> None:
    if child.assignment.settings is not None and child.assignment.is_diverted:
        divert(child.assignment.settings)  # it is already, unless the script has changed PYTHONPATH
    patches = Patches()  # never undone
    intercept_backward(patches, partial(backward_in_other_process, child))
    watch_children(patches, child, folder)
