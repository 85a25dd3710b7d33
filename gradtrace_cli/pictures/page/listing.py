"""The two forms in which the scripts get many things at once: a list to show, and a set to test against."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gradtrace_cli.names.spelling import consecutive_runs

MOST_LISTED = 1000

Json = dict[str, Any]
Entry = tuple[str, str, int | None]  # its text, a note, and the tensor that a click on it finds


def listing(title: str, entries: Sequence[Entry], count: int | None = None) -> Json:
    return {"title": title, "entries": entries[:MOST_LISTED], "count": len(entries) if count is None else count}


def tensor_listing(title: str, tensors: Sequence[int]) -> Json:
    """The scripts take each tensor's name and gradient from the index."""
    return {"title": title, "tensors": tensors[:MOST_LISTED], "count": len(tensors)}


def runs(numbers: Iterable[int]) -> list[list[int]]:
    return consecutive_runs(sorted(set(numbers)))
