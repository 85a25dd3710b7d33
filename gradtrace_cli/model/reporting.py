"""How a piece of work tells the user what it did beside its result, and how far it has come."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

# What is being done, how much of it is done, and out of how much.
Progress = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    """For callers that show none."""


class Stdout(Protocol):
    """Where results go."""

    is_terminal: bool
    encoding: str

    def write(self, text: str, encoding: str | None = None) -> None: ...


class Remarks(list[str]):
    """The sentences on whatever was approximated, hidden or altered, each said once."""

    def add(self, text: str) -> None:
        if text not in self:
            self.append(text)
