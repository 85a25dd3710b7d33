"""Keeps the garbage collector out of work that makes no garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_ALLOWED = 100_000  # objects


@contextmanager
def collector_paused() -> Iterator[None]:
    """Making a million small objects would set off many full collections, none of which frees anything."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class CollectorAllowance:
    """A raise of the garbage collector's threshold by as many objects as gradtrace keeps.

    Python collects after so many new objects, and now and then looks through all that torch has made. What gradtrace
    keeps of a long forward pass would set that off again and again. With the allowance, the program's garbage is
    collected about as often as it would be without gradtrace.
    """

    def __init__(self) -> None:
        self._granted = 0
        self._raised_to: int | None = None

    def grant(self, objects: int) -> None:
        threshold = gc.get_threshold()[0]
        if threshold != self._raised_to:  # the program has set its own since
            self._granted = 0
        if threshold and self._granted < _MOST_ALLOWED:  # at 0 the collector is off
            self._granted += objects
            self._raised_to = threshold + objects
            gc.set_threshold(self._raised_to)

    def withdraw(self) -> None:
        if gc.get_threshold()[0] == self._raised_to:
            gc.set_threshold(self._raised_to - self._granted)
        self._granted, self._raised_to = 0, None
