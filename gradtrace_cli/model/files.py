"""Writes gradtrace's own files: whole or not at all, and on the real disk while the script's are diverted."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from gradtrace_cli.model.errors import GradtraceError

T = TypeVar("T")

# A child that may not write sets this to a function that makes a call in its parent.
call_in_parent: Callable[..., Any] | None = None


def on_real_disk(function: Callable[..., T], *args: Any) -> T:
    """Calls a function where nothing is diverted. It may be sent to another process, so it must be a module's own."""
    result: T = function(*args) if call_in_parent is None else call_in_parent(function, *args)
    return result


def check_writable(path: Path) -> None:
    """To be called before a long run, so that it is not wasted."""
    if path.is_dir():
        raise GradtraceError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise GradtraceError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    if not _is_device(path):
        with _partial_file(path):
            pass


def holds_something(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def keep_under_another_name(path: Path) -> str:
    """run.gtrace becomes run.1.gtrace, or the next number that is free. Gives a sentence that says so."""
    real = Path(os.path.realpath(path))
    names = (real.with_name(f"{real.stem}.{number}{real.suffix}") for number in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    try:
        real.rename(kept)
    except OSError as error:
        raise GradtraceError(f"Cannot keep the earlier {path}: {error.strerror}.") from error
    return f"The earlier {path.name} is kept as {kept.name}."


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Gives a path to write to. It replaces `path` only if the block ends without an error."""
    if call_in_parent is None and not _is_device(path):
        with _replacing(path) as partial:
            yield partial
        return
    with _errors_named(path), tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "output")
        on_real_disk(_copy_into_place, Path(folder, "output"), path)


def _copy_into_place(finished: Path, path: Path) -> None:
    if _is_device(path):
        with _errors_named(path):
            path.write_bytes(finished.read_bytes())
        return
    with _replacing(path) as partial:
        shutil.copyfile(finished, partial)


def _is_device(path: Path) -> bool:
    """Such as /dev/null, which must not be replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path = Path(os.path.realpath(path))
    with _partial_file(path) as partial:
        # The new file gets the permissions of the old one, or else the usual ones, whatever its writer would give it.
        status = (path if path.exists() else partial).stat()
        partial.chmod(0o600)
        yield partial
        with suppress(OSError, AttributeError):  # only root can give a file away, and Windows has no owners
            os.chown(partial, -1, status.st_gid)
            os.chown(partial, status.st_uid, -1)
        partial.chmod(status.st_mode)
        os.replace(partial, path)


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
    try:
        with _errors_named(path):
            partial.touch()
            yield partial
    finally:
        if os.path.lexists(partial):
            partial.unlink()


@contextmanager
def _errors_named(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GradtraceError(f"Cannot write {path}: {error.strerror or error}.") from error
