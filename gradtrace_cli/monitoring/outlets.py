"""Where a history goes while it grows."""

from __future__ import annotations

import glob
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from stat import S_IMODE
from typing import Protocol

from gradtrace_cli.model.files import holds_something, keep_under_another_name
from gradtrace_cli.model.formats.history_file import frame_of, save_history
from gradtrace_cli.model.history import History
from gradtrace_cli.model.thinning import MOST_STEPS


class Outlet(Protocol):
    """A place to which the history is written while it grows, such as a file or the terminal's last line."""

    @property
    def name(self) -> str: ...

    def write(self, history: History, news: History) -> None:
        """`news` has what was added since the last call, and all of it: the history may have been thinned."""

    def close(self, history: History, news: History) -> None:
        """In place of a last `write`."""


class HistoryFile:
    """It replaces no file but the one that it wrote. Any other is kept under another name, once there is a step."""

    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self.name, self._note = str(path), note
        self._path = Path(os.path.realpath(path))  # the script may change the working folder
        self._steps = 0  # in the file
        self._own: os.stat_result | None = None  # of the file, as it was last written

    def write(self, history: History, news: History) -> None:
        if not news.steps:
            return
        if self._steps <= 2 * MOST_STEPS - len(news.steps) and self._find_own():
            self._append(news)
        else:
            self.save(history)

    def close(self, history: History, news: History) -> None:
        if self._find_own():
            self._append(news)  # first, as the disk may have room for this and not for a second copy
        if history.steps:
            self.save(history)

    def save(self, history: History) -> None:
        earlier = self._path.stat() if not self._find_own() and holds_something(self._path) else None
        if earlier is not None:
            self._note(keep_under_another_name(self._path))
            self._path.touch(S_IMODE(earlier.st_mode))  # so that the new file gets its permissions
            self._path.chmod(earlier.st_mode)
        save_history(history, self._path)
        self._steps, self._own = len(history.steps), self._path.stat()

    def _find_own(self) -> bool:
        """A later run with the same -o may have moved the file, and this run then goes on under that name."""
        if self._own is None:
            return False
        moved = self._path.parent.glob(f"{glob.escape(self._path.stem)}.*{glob.escape(self._path.suffix)}")
        for path in itertools.chain([self._path], moved):
            with suppress(FileNotFoundError):
                status = path.stat()  # the time too, since the number of a deleted file is soon given to another
                if os.path.samestat(status, self._own) and status.st_mtime_ns == self._own.st_mtime_ns:
                    self._path = path
                    return True
        return False

    def _append(self, news: History) -> None:
        with self._path.open("ab", buffering=0) as file:  # or a process that is forked meanwhile would write it again
            frame = frame_of(news)
            try:
                while frame:
                    frame = frame[file.write(frame) :]
            finally:
                self._own = os.fstat(file.fileno())
        self._steps += len(news.steps)
