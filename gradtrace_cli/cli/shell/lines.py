"""Where the shell's commands come from: a prompt on a terminal, and otherwise a pipe."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle


class Lines:
    """The source of the shell's lines."""

    def __init__(self, source: TextIO, screen: TextIO) -> None:
        self._source = source
        self._prompt: PromptSession[str] | None = None
        if source.isatty():
            output = create_output(screen, always_prefer_tty=True)
            self._prompt = PromptSession(
                history=_history(),
                complete_style=CompleteStyle.READLINE_LIKE,  # a menu would keep eight rows of the screen empty
                input=create_input(source),
                output=output,
            )
        elif isinstance(source, io.TextIOWrapper):
            source.reconfigure(encoding="utf-8-sig", errors="replace")

    @property
    def is_typed(self) -> bool:
        return self._prompt is not None

    @contextmanager
    def kept_from_script(self) -> Iterator[None]:
        """A script that calls input() must not eat the questions in a pipe."""
        with open(os.devnull) as nothing:
            sys.stdin = self._source if self.is_typed else nothing
            try:
                yield
            finally:
                sys.stdin = self._source

    def read(self, prompt: str, completer: Completer) -> str | None:
        """None at the end of input."""
        if self._prompt is None:
            return self._source.readline() or None
        try:
            # In a thread, since the script may be in an event loop of its own.
            return self._prompt.prompt(prompt, completer=completer, in_thread=True)
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None


def _history() -> History:
    file = platformdirs.user_cache_path("gradtrace") / "shell-history"
    with suppress(OSError):  # a read-only home is no reason to fail
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode=0o600)
        return FileHistory(file)
    return InMemoryHistory()
