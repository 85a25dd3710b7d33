"""Diverts Python's own file functions. pathlib, shutil, glob, logging, NumPy and imports are all built on these."""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable, Generator
from functools import partial
from stat import S_ISDIR, S_ISLNK
from types import BuiltinFunctionType
from typing import Any

from gradtrace_cli.run.guard import real
from gradtrace_cli.run.guard.changes import WRITING, Changes
from gradtrace_cli.run.guard.listing import DivertedEntry, Scan
from gradtrace_cli.run.guard.stand_ins import Around, replace_everywhere
from gradtrace_cli.run.guard.view import Folder, View

Original = Callable[..., Any]
_NAMES = (str, bytes, os.PathLike)


class OsCalls:
    """The stand-ins for the functions of `os` and `io`. Each gets the original first."""

    def __init__(self, view: View, changes: Changes) -> None:
        self._view, self._changes = view, changes
        self._open_folders: dict[int, tuple[str, os.stat_result]] = {}  # by descriptor, for `dir_fd`

    def install(self) -> None:
        on_one_path: dict[str, Around] = {
            **dict.fromkeys(("statvfs", "pathconf", "getxattr", "listxattr"), self._read),
            "readlink": partial(self._read, follow=False),
            **dict.fromkeys(("chmod", "chown", "chflags", "utime", "setxattr", "removexattr"), self._restamp),
            **dict.fromkeys(("lchmod", "lchown", "lchflags"), partial(self._restamp, follow=False)),
            **dict.fromkeys(("mkfifo", "mknod"), self._make),
            **dict.fromkeys(("remove", "unlink"), lambda _, name: self._changes.remove(name)),
            "rmdir": lambda _, name: self._changes.remove_folder(name),
            "mkdir": lambda _, name, mode=0o777: self._changes.make_folder(name, mode),
            "truncate": self._truncate,
            "open": self._open_descriptor,
            "chdir": self._change_folder,
        }
        arounds: dict[str, Around] = {name: partial(self._with_name, work) for name, work in on_one_path.items()}
        arounds.update(stat=partial(self._stat, True), lstat=partial(self._stat, False))
        arounds.update(rename=self._rename, replace=self._rename, link=self._link, symlink=self._symlink)
        arounds.update(listdir=self._list, scandir=self._scan, access=self._access, fchdir=self._change_to_descriptor)
        arounds.update(getcwd=self._working_folder, getcwdb=self._working_folder)
        tests = ("exists", "lexists", "isdir", "isfile", "islink")  # on Windows they do without os.stat
        native = [name for name in tests if isinstance(getattr(os.path, name), BuiltinFunctionType)]
        replace_everywhere(
            {
                os: arounds,
                os.path: dict.fromkeys(native, self._access),
                builtins: {"open": self._open},
                io: {"FileIO": self._open_raw, "open_code": partial(self._with_name, self._read)},
            }
        )
        io.FileIO.base = self._diverted_subclass(io.FileIO.__wrapped__)  # type: ignore[attr-defined]

    def _diverted_subclass(self, raw_file: type) -> type:
        def initialise(file: Any, *args: Any, **kwargs: Any) -> None:
            self._open_raw(partial(raw_file.__init__, file), *args, **kwargs)  # type: ignore[misc]

        return type(raw_file.__name__, (raw_file,), {"__init__": initialise})

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Through an opener, so that the file keeps the name that the script gave. Its own opener calls os.open."""
        is_plain_read = mode in ("r", "rb", "rt") and self._view.is_unchanged
        if not is_plain_read and len(args) < 6 and kwargs.get("opener") is None:
            kwargs["opener"] = self._opener
        return original(file, mode, *args, **kwargs)

    def _open_raw(
        self, original: Original, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
    ) -> Any:
        return original(file, mode, closefd, opener or self._opener)

    def _opener(self, file: Any, flags: int) -> int:
        is_plain_read = not flags & (WRITING | os.O_CREAT) and type(file) is str
        if is_plain_read and self._view.is_in_untouched_folder(file):
            try:
                return real.open_descriptor(file, flags | os.O_NOFOLLOW)
            except OSError:  # it may be a link
                pass
        try:
            return real.open_descriptor(self._changes.for_opening(os.fsdecode(file), flags), flags, 0o666)
        except OSError as error:
            error.filename = file
            raise

    def _with_name(self, work: Around, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Gives `work` the path as text that needs no `dir_fd`. An error names the path as the script gave it."""
        name = self._name(path, kwargs.get("dir_fd")) if isinstance(path, _NAMES) else None
        if name is None:
            return original(path, *args, **kwargs)
        kwargs.pop("dir_fd", None)
        try:
            result = work(original, name, *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(path)
            raise
        return os.fsencode(result) if isinstance(result, str) and isinstance(os.fspath(path), bytes) else result

    def _name(self, path: Any, dir_fd: int | None) -> str | None:
        """None if it is relative to a descriptor that was not opened from Python."""
        name = os.fsdecode(path)
        if dir_fd is None or not name or os.path.isabs(name):
            return name
        folder, status = self._open_folders.get(dir_fd, (None, None))
        if folder is None or status is None or not os.path.samestat(status, real.fstat(dir_fd)):
            return None
        return os.path.join(folder, name)

    def _read(self, original: Original, name: str, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
        return original(self._view.for_reading(name, kwargs.get("follow_symlinks", follow)), *args, **kwargs)

    def _stat(self, follow: bool, original: Original, path: Any, **kwargs: Any) -> Any:
        """As `_read`, with one system call for the usual case. Every import and every sample may come through here."""
        if self._view.is_unchanged:
            return original(path, **kwargs)
        name = None if isinstance(path, int) or kwargs.get("dir_fd") is not None else os.fspath(path)
        if type(name) is str and self._view.is_in_untouched_folder(name):
            status = real.lstat(name)
            if not (follow and S_ISLNK(status.st_mode)):
                return status
        return self._with_name(partial(self._stat_by_name, follow=follow), original, path, **kwargs)

    def _stat_by_name(self, original: Original, name: str, **kwargs: Any) -> Any:
        """A script may pick its latest run by the times of the folders."""
        status = self._read(original, name, **kwargs)
        changed = self._view.time_of_change(name) if S_ISDIR(status.st_mode) else None
        if changed is None or changed < status.st_mtime_ns:
            return status
        numbers, named = status.__reduce__()[1]
        seconds = changed / 1e9
        return os.stat_result(
            (*numbers[:8], int(seconds), numbers[9]), named | {"st_mtime": seconds, "st_mtime_ns": changed}
        )

    def _access(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._with_name(self._read, original, path, *args, **kwargs)
        except OSError:
            return False

    def _restamp(self, original: Original, name: str, *args: Any, follow: bool = True, **kwargs: Any) -> None:
        path = self._changes.for_restamping(name, kwargs.get("follow_symlinks", follow))
        if path is not None:
            original(path, *args, **kwargs)

    def _make(self, original: Original, name: str, *args: Any, **kwargs: Any) -> None:
        original(self._changes.for_making(name), *args, **kwargs)

    def _truncate(self, original: Original, name: str, length: int) -> None:
        original(self._changes.for_opening(name, os.O_WRONLY | (0 if length else os.O_TRUNC)), length)

    def _open_descriptor(self, original: Original, name: str, flags: int, mode: int = 0o777) -> int:
        descriptor: int = original(self._changes.for_opening(name, flags), flags, mode)
        status = real.fstat(descriptor)
        if S_ISDIR(status.st_mode):
            self._open_folders[descriptor] = self._view.locate(name).path, status
        return descriptor

    def _change_folder(self, original: Original, name: str) -> None:
        place = self._view.folder(name or os.devnull).place
        is_renamed = place.original not in (None, place.path)  # its real path would give away its old name
        original(self._changes.for_filling(name) if is_renamed else place.real)
        self._view.forget_working_folder()

    def _change_to_descriptor(self, original: Original, fd: Any) -> None:
        original(fd)
        self._view.forget_working_folder()

    def _working_folder(self, original: Original) -> Any:
        folder = self._view.working_folder()
        return os.fsencode(folder) if isinstance(original(), bytes) else folder

    def _symlink(self, original: Original, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        def link_at(path: Any, *args: Any, **kwargs: Any) -> None:
            original(src, path, *args, **kwargs)

        try:
            self._with_name(self._make, link_at, dst, *args, **kwargs)
        except OSError as error:
            error.filename, error.filename2 = os.fspath(src), os.fspath(dst)
            raise

    def _link(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        follow = kwargs.get("follow_symlinks", sys.platform != "linux")
        self._with_two_names(partial(self._changes.link, follow=follow), original, src, dst, kwargs)

    def _rename(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        self._with_two_names(self._changes.rename, original, src, dst, kwargs)

    def _with_two_names(self, work: Around, original: Original, src: Any, dst: Any, kwargs: dict[str, Any]) -> None:
        names = self._name(src, kwargs.get("src_dir_fd")), self._name(dst, kwargs.get("dst_dir_fd"))
        try:
            original(src, dst, **kwargs) if None in names else work(*names)
        except OSError as error:
            error.filename, error.filename2 = os.fspath(src), os.fspath(dst)
            raise

    def _list(self, original: Original, path: Any = None) -> Any:
        folder = self._folder_to_list(path)
        if folder is None or folder.is_untouched:
            return original(path)
        return [_spelled_like(path, name) for name in self._view.names_in(folder)]

    def _scan(self, original: Original, path: Any = None) -> Any:
        folder = self._folder_to_list(path)
        if folder is None:
            return original(path)
        given = "" if isinstance(path, int) else os.curdir if path is None else os.fspath(path)

        def entry(name: Any) -> DivertedEntry:
            return DivertedEntry(name, os.path.join(given, name), os.path.join(folder.place.path, os.fsdecode(name)))

        def with_links_diverted(scan: Any) -> Generator[Any, None, None]:
            with scan:
                yield from (entry(found.name) if found.is_symlink() else found for found in scan)

        if folder.is_untouched:
            return Scan(with_links_diverted(original(path)))
        return Scan(entry(_spelled_like(path, name)) for name in self._view.names_in(folder))

    def _folder_to_list(self, path: Any) -> Folder | None:
        """None if the system can list it by itself."""
        if self._view.is_unchanged:
            return None
        name = (
            self._name(os.curdir, path) if isinstance(path, int) else os.fsdecode(os.curdir if path is None else path)
        )
        try:
            return self._view.folder(name) if name else None
        except OSError as error:
            error.filename = os.fspath(path) if isinstance(path, _NAMES) else path
            raise


def _spelled_like(path: Any, name: str) -> str | bytes:
    return os.fsencode(name) if isinstance(path, _NAMES) and isinstance(os.fspath(path), bytes) else name
