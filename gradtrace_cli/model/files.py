"""Writes files whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradtrace_cli.model.errors import GradtraceError


def check_writable(path: Path) -> None:
    """To be called before a long run, so that it is not wasted."""
    if path.is_dir():
        raise GradtraceError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise GradtraceError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    with _partial_file(path) as partial:
        partial.touch()


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Gives a path to write to. It replaces `path` only if the block ends without an error."""
    path = Path(os.path.realpath(path))
    with _partial_file(path) as partial:
        yield partial
        if path.exists() and not path.is_file():  # such as /dev/null, which must not be replaced
            path.write_bytes(partial.read_bytes())
        else:
            os.replace(partial, path)


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
    try:
        yield partial
    except OSError as error:
        raise GradtraceError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()
