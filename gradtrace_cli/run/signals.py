"""Lets the script get each signal once, as it would if it were the only process."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")  # a cluster warns with the last two
PASSED_ON = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_SECONDS_FOR_THE_REST = 0.05  # a sender that goes through the processes one by one reaches the witness within this


def hold_back() -> Callable[[], object]:
    """Until the function that it gives is called, signals wait. A child that starts meanwhile must call it too."""
    if sys.platform == "win32":
        return lambda: None
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    return lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Relay(ExitStack):
    """Passes on a signal that was sent to the parent alone.

    A terminal or a scheduler signals every process of a job. To pass that on would be a second Ctrl-C, which would
    cut short the checkpoint that the script saves after the first. A signal does not tell how it was addressed, so
    an idle third process is the witness: what reached it has reached the child as well.
    """

    def __init__(self, notice: Callable[[int], None]) -> None:
        """Make it while signals are held back. `notice` is called in the signal's handler."""
        super().__init__()
        if threading.current_thread() is threading.main_thread():
            for number in PASSED_ON:
                self.callback(signal.signal, number, signal.signal(number, lambda number, _: notice(number)))
        if sys.platform != "win32":  # there, Ctrl-C always reaches every process of the console
            self._start_witness()

    def pass_on(self, number: int, child: int) -> None:
        if sys.platform == "win32":
            return
        time.sleep(_SECONDS_FOR_THE_REST)
        with suppress(OSError):
            os.write(self._questions, bytes([number]))
            if os.read(self._answers, 1) == b"y":
                return
        with suppress(ProcessLookupError):
            os.kill(child, number)

    def _start_witness(self) -> None:
        (questions, self._questions), (self._answers, answers) = os.pipe(), os.pipe()
        witness = os.fork()
        if witness == 0:
            os.close(self._questions)
            _bear_witness(questions, answers)
        self.callback(os.waitpid, witness, 0)
        self.callback(os.kill, witness, signal.SIGKILL)
        for descriptor in (questions, answers):
            os.close(descriptor)
        for descriptor in (self._questions, self._answers):
            self.callback(os.close, descriptor)


def _bear_witness(questions: int, answers: int) -> NoReturn:
    """Its signals stay held back, so each is pending until it is asked for."""
    try:
        while asked := os.read(questions, 1):
            has_come = asked[0] in signal.sigpending()
            if has_come:
                signal.sigwait([asked[0]])
            os.write(answers, b"y" if has_come else b"n")
    finally:
        os._exit(0)
