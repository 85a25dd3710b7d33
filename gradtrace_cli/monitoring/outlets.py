"""Where a history goes while it grows."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from gradtrace_cli.model.history import History
from gradtrace_cli.model.history_file import frame_of, save_history
from gradtrace_cli.model.thinning import MOST_STEPS


class Outlet(Protocol):
    @property
    def name(self) -> str: ...

    def write(self, history: History, news: History) -> None:
        """`news` has what was added since the last call, and all of it: the history may have been thinned."""

    def close(self, history: History, news: History) -> None:
        """In place of a last `write`."""


class HistoryFile:
    """Until there is a step to put in it, an earlier file of that name stays."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()  # the script may change the working folder
        self._steps = 0  # in the file

    def write(self, history: History, news: History) -> None:
        if not news.steps:
            return
        if 0 < self._steps <= 2 * MOST_STEPS - len(news.steps) and self._path.exists():
            self._append(news)
        else:
            save_history(history, self._path)
            self._steps = len(history.steps)

    def close(self, history: History, news: History) -> None:
        if self._steps and self._path.exists():
            self._append(news)  # first, as the disk may have room for this and not for a second copy
        if history.steps:
            save_history(history, self._path)

    def _append(self, news: History) -> None:
        with self._path.open("ab", buffering=0) as file:  # or a process that is forked meanwhile would write it again
            frame = frame_of(news)
            while frame:
                frame = frame[file.write(frame) :]
        self._steps += len(news.steps)
