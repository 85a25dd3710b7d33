"""Which of the user's files an output may replace: only one of its own kind, and never a history."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum
from pathlib import Path

from safetensors import SafetensorError, safe_open

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.files import holds_something, keep_under_another_name
from gradtrace_cli.model.formats.header import is_history

GRADIENTS_MARK = {"gradtrace": "gradients"}  # in the metadata of what --save writes, which may look just like weights


class FileKind(Enum):
    """The value is how a message calls it."""

    GRADIENTS = "gradients that gradtrace saved"
    TRACE = "a trace"
    HISTORY = "the history of a run"
    TEXT = "text"
    OTHER = "something else"


def kind_of(path: Path) -> FileKind:
    try:
        return FileKind.HISTORY if is_history(path) else FileKind.TRACE
    except GradtraceError:
        if _is_marked(path):
            return FileKind.GRADIENTS
    with suppress(OSError), path.open("rb") as file:
        if b"\0" not in file.read(4096):
            return FileKind.TEXT
    return FileKind.OTHER


def check_replaceable(path: Path, kind: FileKind, override: str) -> None:
    """`override` tells the user how to have it replaced all the same."""
    if holds_something(path) and (found := kind_of(path)) is not kind:
        what = f"is {found.value}" if found is FileKind.HISTORY else f"does not hold {kind.value}"
        raise GradtraceError(f"{path} exists, and {what}. Use another name, or {override}.")


def keep_if_history(path: Path) -> str | None:
    """Call just before it is replaced. Gives a sentence for the user if it was moved."""
    if holds_something(path) and kind_of(path) is FileKind.HISTORY:
        return keep_under_another_name(path)
    return None


def _is_marked(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return GRADIENTS_MARK.items() <= (file.metadata() or {}).items()
    except (SafetensorError, OSError):
        return False
