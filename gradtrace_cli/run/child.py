"""The process in which the target runs: its streams, its guard, and its way out."""

from __future__ import annotations

import _thread
import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from os import _exit  # the real one: a script's own call is watched
from typing import Any, NoReturn, TextIO

import psutil

from gradtrace_cli.model import files
from gradtrace_cli.model.errors import Ending, Outcome, RefusedWriteError
from gradtrace_cli.model.reporting import Progress
from gradtrace_cli.run import CHILD_VARIABLE
from gradtrace_cli.run.guard import trackers
from gradtrace_cli.run.guard.diversion import Diversion, divert_and_guard, prepare_to_divert
from gradtrace_cli.run.guard.journal import Journal
from gradtrace_cli.run.guard.settings import Settings
from gradtrace_cli.run.link import ParentLink

_SECONDS_TO_END = 1.0
_SECONDS_OF_QUIET, _MOST_SECONDS_FOR_WRITES = 0.25, 60.0
_CLEAN_UP_AFTER_US = ("resource_tracker", "torch_shm_manager")  # they free shared memory, and then end by themselves


@dataclass
class Assignment:
    """What the parent tells a child. The child carries out the same command line, and this time runs the target."""

    words: list[str]
    link: ParentLink
    is_terminal: bool  # of the parent's standard output
    encoding: str
    settings: Settings | None  # None if it is the user's own run
    is_diverted: bool
    keeps_stdout: bool  # otherwise all that the script prints goes to standard error

    def as_text(self) -> str:
        return pickle.dumps(self).hex()


@dataclass
class SpawnedRank:
    """A process that a script has started, which runs one of its functions in place of the whole script."""

    number: int
    work: Callable[[], object]
    seed: int  # which it was given before it imported the script


class Child:
    """This process, as the child of a runner. It also serves as the command's standard output."""

    def __init__(self, assignment: Assignment, rank: SpawnedRank | None = None) -> None:
        self.assignment, self.rank = assignment, rank
        self.is_terminal, self.encoding = assignment.is_terminal, assignment.encoding
        self._pid = os.getpid()

    @classmethod
    def from_environment(cls) -> Child:
        return cls(pickle.loads(bytes.fromhex(os.environ.pop(CHILD_VARIABLE))))

    @property
    def is_this_process(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._pid

    def call(self, method: str, *args: Any) -> Any:
        """A method of the parent's `Desk`."""
        return self.assignment.link.call(method, *args)

    def write(self, text: str, encoding: str | None = None) -> None:
        self.call("write", text, encoding)

    def begin(self, at_interrupt: Callable[[], None]) -> TextIO:
        """Gives a standard error that the script cannot close. The user's own run deals with Ctrl-C by itself."""
        _thread.start_new_thread(self._end_with_parent, ())  # not with `threading`, where the script would see it
        # With that thread, Python 3.12 and later would blame the script for every fork.
        warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)
        if not self.assignment.keeps_stdout:
            os.dup2(2, 1)
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(line_buffering=True)  # to stay in order with standard error
        if self.assignment.settings is None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        else:
            signal.signal(signal.SIGINT, lambda *_: at_interrupt() if self.is_this_process else _interrupted())
        if self.assignment.settings is not None and self.assignment.is_diverted:
            prepare_to_divert(self.assignment.settings)
        return os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="backslashreplace")

    @contextmanager
    def importing_torch(self) -> Iterator[None]:
        """That makes no garbage. Looking for some would take a tenth of the start-up, and slow each later look."""
        gc.disable()
        try:
            yield
        finally:
            if self.assignment.settings is not None:  # a frozen object would keep the files of the user's own run open
                gc.freeze()
            gc.enable()

    def guard(self) -> None:
        """Call just before the user's code. A spawned rank has inherited it."""
        settings = self.assignment.settings
        if settings is None:
            return
        files.call_in_parent = lambda function, *args: self.call("run", function, args)
        if self.assignment.is_diverted and self.rank is None:
            divert_and_guard(settings)
        elif not self.assignment.is_diverted:
            trackers.switch_off(Journal(settings.scratch), settings.temp)

    def refusal_behind(self, error: BaseException) -> RefusedWriteError | None:
        """If it is the guard's doing that the script died of this error."""
        return None if Diversion.active is None else Diversion.active.refusal_behind(error)

    def announce(self, ending: Ending) -> None:
        _flush_open_files()  # Python's own exit does not reach every file that is still open
        self.call("hear", None if self.rank is None else self.rank.number, ending)

    def leave(self, ending: Ending) -> NoReturn:
        """Stops the script where it is. No `finally` block or exit handler runs, so none can save or upload."""
        try:
            self.announce(ending)
            if not self.assignment.is_diverted:
                _let_writes_finish()
                _flush_open_files()
            if ending.was_stopped or self.assignment.settings is not None:  # and not the user's own os._exit
                _end_descendants()
        finally:
            _exit(ending.code)

    def _end_with_parent(self) -> None:
        self.assignment.link.wait_for_parents_end()
        try:
            _end_descendants()
        finally:
            _exit(1)


@dataclass
class Host:
    """What the command line lends to a run."""

    child: Child
    progress: Progress
    say: Callable[[str], None]
    show_error: Callable[[BaseException], Ending]
    leave: Callable[[Outcome], NoReturn]
    run_as_rank: Callable[[Child], int]  # carries out a child's command line; it can be pickled


def _interrupted() -> NoReturn:
    raise KeyboardInterrupt


def _flush_open_files() -> None:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    # Not unpacked into one sequence, which would be among the objects, and so hold itself and all the others.
    for file in chain((sys.__stdout__, sys.__stderr__), gc.get_objects()):
        if type(file) in kinds:
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()  # type: ignore[union-attr]


def _let_writes_finish() -> None:
    """A thread or a process of the script's may be half-way through a real checkpoint."""
    process = psutil.Process()
    has_threads = any(not thread.daemon for thread in threading.enumerate() if thread is not threading.current_thread())
    if not (has_threads or process.children()) or not hasattr(process, "io_counters"):
        return
    written, deadline = None, time.monotonic() + _MOST_SECONDS_FOR_WRITES
    with suppress(psutil.Error):
        while time.monotonic() < deadline:
            before, written = written, [one.io_counters().write_bytes for one in (process, *process.children(True))]
            if written == before:
                return
            time.sleep(_SECONDS_OF_QUIET)


def _end_descendants() -> None:
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a DataLoader takes the end of a worker for an error
    if (multiprocessing := sys.modules.get("multiprocessing.util")) is not None:
        multiprocessing._run_finalizers(0)  # its named semaphores would stay in the system
    end_processes(psutil.Process().children(recursive=True))


def end_processes(processes: list[psutil.Process]) -> None:
    asked = []
    for process in processes:
        with suppress(psutil.Error):
            if not any(name in word for name in _CLEAN_UP_AFTER_US for word in process.cmdline()):
                process.terminate()
                asked.append(process)
    deadline = time.monotonic() + _SECONDS_TO_END
    for process in asked:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
            process.kill()
