"""Copies and moves real files, with the functions that are not diverted."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from stat import S_IMODE, S_ISDIR, S_ISLNK

from gradtrace_cli.run.guard import real

PARTIAL = ".gradtrace-partial-"  # how the name of an unfinished copy starts
_BYTES_AT_ONCE = 1 << 22


def bytes_on_disk(status: os.stat_result) -> int:
    return min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)


def has_room(scratch: str, needed: int) -> bool:
    """Half of what is free stays free: a job that is running beside this one has checkpoints to save."""
    return 2 * needed <= shutil.disk_usage(scratch).free


def copy_file(original: str, copy: str, with_contents: bool = True) -> None:
    """The copy appears whole or not at all. If another rank's comes first, that one stays, with what was added."""
    status, partial = real.stat(original), _partial_beside(copy)
    try:
        with real.open_file(partial, "wb") as target:
            if with_contents:
                with real.open_file(original, "rb", buffering=0) as source:
                    for start, end in _stretches(source.fileno(), status.st_size):
                        source.seek(start)
                        target.seek(start)
                        target.write(source.read(end - start))
                target.truncate(status.st_size)
        real.chmod(partial, S_IMODE(status.st_mode))
        real.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        with suppress(FileExistsError):
            real.link(partial, copy)
    finally:
        real.unlink(partial)


def move(source: str, destination: str) -> None:
    """As `os.replace`, but also from one disk to another. Before Linux 5.19 the guard takes each folder for a disk."""
    try:
        return real.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    mode, partial = real.lstat(source).st_mode, _partial_beside(destination)
    if S_ISDIR(mode):
        real.mkdir(partial)
        for name in real.listdir(source):
            move(os.path.join(source, name), os.path.join(partial, name))
    elif S_ISLNK(mode):
        real.symlink(real.readlink(source), partial)
    else:
        copy_file(source, partial)
    real.replace(partial, destination)
    return real.rmdir(source) if S_ISDIR(mode) else real.unlink(source)


def _partial_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f"{PARTIAL}{os.urandom(8).hex()}")


def _stretches(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    """The parts that hold data. A database or a memmap may be mostly holes, and far larger than the disk."""
    start = 0
    while start < size:
        end = size
        if hasattr(os, "SEEK_DATA"):
            try:
                start = os.lseek(descriptor, start, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:  # only a hole is left
                    return
                raise
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
        end = min(end, start + _BYTES_AT_ONCE)
        yield start, end
        start = end
