"""Ctrl-C in the shell ends what is being done, and leaves the script as it is."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    """Switches what Ctrl-C does as the shell goes from a question to the script and back."""

    def __init__(self, runs_script: Callable[[], bool]) -> None:
        """`runs_script` tells whether this is the script's process, and not its parent."""
        self._usual: Any = None
        if hasattr(os, "register_at_fork"):
            # A terminal also sends it to DataLoader workers, and their death would be the script's.
            os.register_at_fork(after_in_child=lambda: runs_script() and signal.signal(signal.SIGINT, signal.SIG_IGN))

    def end_the_question(self) -> None:
        self._handle_with(signal.default_int_handler)

    def call_once(self, action: Callable[[], None]) -> None:
        """A second one has its usual effect."""

        def handle(*_: object) -> None:
            self.as_usual()
            action()

        self._handle_with(handle)

    @contextmanager
    def left_to_child(self) -> Iterator[None]:
        """The terminal sends it to a child too, which may have a report to print before it ends."""
        self._handle_with(lambda *_: None)
        try:
            yield
        finally:
            self.end_the_question()

    def as_usual(self) -> None:
        if self._usual is not None:
            self._handle_with(self._usual)
            self._usual = None

    def _handle_with(self, handler: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # no other can set a handler
            earlier = signal.signal(signal.SIGINT, handler)
            self._usual = earlier if self._usual is None else self._usual
