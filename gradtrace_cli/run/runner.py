"""The one way to run a target: in a child, under a parent that does without torch.

The parent owns the scratch folder, standard output and the exit code. So it outlives whatever the script does to its
own process, be it `os._exit` or a segmentation fault, and can still clean up and answer.
"""

from __future__ import annotations

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from gradtrace_cli.model.errors import Ending, Failure, GradtraceError, Outcome, TargetError
from gradtrace_cli.model.reporting import Stdout
from gradtrace_cli.run import CHILD_VARIABLE, child, signals
from gradtrace_cli.run.child import Assignment, Child
from gradtrace_cli.run.guard.workspace import Workspace
from gradtrace_cli.run.link import Server

# A fork saves starting Python again. On macOS the system's libraries do not survive one.
CAN_FORK = sys.platform == "linux"
_SECONDS_BETWEEN_LOOKS = 0.02  # at the room on the disk


@dataclass
class Job:
    """One run of a target."""

    words: list[str]  # the command line
    stdout: Stdout
    make_workspace: Callable[[], Workspace] | None  # None for the user's own run, which needs no scratch folder
    is_diverted: bool
    keeps_stdout: bool


class Desk:
    """What a child can ask of the parent."""

    def __init__(self, stdout: Stdout, stop: Callable[[GradtraceError], None]) -> None:
        self.write, self.stop = stdout.write, stop
        self.ending: Ending | None = None
        self._ranks: dict[int, Ending] = {}

    def hear(self, rank: int | None, ending: Ending) -> None:
        if rank is None:
            self.ending = ending
        else:
            self._ranks[rank] = ending

    def take_ranks_endings(self) -> dict[int, Ending]:
        endings, self._ranks = self._ranks, {}
        return endings

    def run(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        return function(*args)


class Runner:
    """Runs one job."""

    def __init__(self, job: Job) -> None:
        self._job, self._desk = job, Desk(job.stdout, self._stop)
        self._pid = 0  # the child's
        self._why_stopped: GradtraceError | None = None
        self._events: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
        self.remarks: list[str] = []  # on what was diverted or switched off

    def run(self) -> Outcome | Child:
        """Like `os.fork`, this may return twice: in the child it gives the `Child`."""
        job = self._job
        with ExitStack() as cleanup:
            let_signals_come = signals.hold_back()
            cleanup.callback(let_signals_come)
            workspace = job.make_workspace() if job.make_workspace else None
            if workspace is not None:
                cleanup.callback(workspace.close)
            server = Server()
            cleanup.callback(server.close)
            settings, stdout = workspace.settings if workspace else None, job.stdout
            assignment = Assignment(
                job.words, server.link, stdout.is_terminal, stdout.encoding, settings, job.is_diverted, job.keeps_stdout
            )
            self._pid, wait = _fork() if CAN_FORK else _spawn(assignment, let_signals_come)
            if self._pid == 0:
                cleanup.pop_all()  # all of that is the parent's
                server.close()
                let_signals_come()
                return Child(assignment)
            relay = cleanup.enter_context(signals.Relay(lambda number: self._events.put(("signal", number))))
            server.serve(self._desk)
            threading.Thread(target=lambda: self._events.put(("end", wait())), daemon=True).start()
            let_signals_come()
            outcome = self._supervise(relay, workspace)
            self.remarks = workspace.remarks() if workspace else []
        return outcome

    def _supervise(self, relay: signals.Relay, workspace: Workspace | None) -> Outcome:
        while True:
            try:
                event, number = self._events.get(timeout=_SECONDS_BETWEEN_LOOKS if workspace else None)
            except queue.Empty:
                if workspace and (no_room := workspace.check_room()):
                    self._stop(no_room)
                continue
            if event == "end":
                return self._why_stopped or self._outcome_of(number)
            relay.pass_on(number, self._pid)

    def _stop(self, reason: GradtraceError) -> None:
        self._why_stopped = reason
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            process.suspend()  # or it would report the end of the others as a crash
            try:
                child.end_processes(process.children(recursive=True))
            finally:
                process.kill()

    def _outcome_of(self, status: int) -> Outcome:
        """A status below 0 is the signal that ended the child."""
        ending = self._desk.ending
        if status == -signal.SIGINT:
            return ending if ending and ending.failure else KeyboardInterrupt()
        if status < 0:
            message = f"The script was ended by {signal.Signals(-status).name} ({signal.strsignal(-status)})."
            # Any other is a crash, or the system taking back its memory.
            was_asked = -status in signals.PASSED_ON
            return Ending(status, Failure("interrupted", message)) if was_asked else TargetError(message)
        if ending is None:
            return TargetError(f"The script's process ended with status {status}, before gradtrace could answer.")
        if status not in (ending.code % 256, 0):
            return TargetError(f"The script's process ended with status {status}, as it was shutting down.")
        return ending


def _fork() -> tuple[int, Callable[[], int]]:
    """Gives the child's id, which is 0 in the child, and a function that waits for its status."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    pid = os.fork()
    return pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _spawn(assignment: Assignment, let_signals_come: Callable[[], object]) -> tuple[int, Callable[[], int]]:
    environment = {**os.environ, CHILD_VARIABLE: assignment.as_text()}
    start = partial(subprocess.Popen, [sys.executable, "-m", "gradtrace_cli"], env=environment, close_fds=False)
    process = start() if sys.platform == "win32" else start(preexec_fn=let_signals_come)
    return process.pid, process.wait
