"""Makes the script's changes in the scratch folder and the journal. Each fails where it would on the real disk."""

from __future__ import annotations

import errno
import os
import shutil
import sys
from contextlib import suppress
from stat import S_ISDIR, S_ISREG

from gradtrace_cli.model.folders import is_within
from gradtrace_cli.run.guard import real
from gradtrace_cli.run.guard.copying import bytes_on_disk, copy_file, has_room, move
from gradtrace_cli.run.guard.refusals import ADVICE, refuse
from gradtrace_cli.run.guard.settings import Settings
from gradtrace_cli.run.guard.view import Resolved, View, mode_of, os_error

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_UNNAMED = getattr(os, "O_TMPFILE", -1)


class Changes:
    """Carries out the script's writes, renames and deletions.

    A method whose name starts with `for` gives the path on which the system may then do the work itself.
    """

    def __init__(self, settings: Settings, view: View) -> None:
        self._settings, self._view, self._journal = settings, view, view.journal

    def for_opening(self, name: str, flags: int) -> str:
        is_exclusive = flags & _EXCLUSIVE == _EXCLUSIVE
        follow = not is_exclusive and not flags & _NO_FOLLOW
        if not flags & (WRITING | os.O_CREAT):
            return self._view.for_reading(name, follow)
        if flags & os.O_CREAT and name.endswith(os.sep):
            self._own_entry(name)
            raise os_error(errno.EISDIR)
        place = self._view.locate(name, follow)
        if place.is_through:
            return place.real
        if flags & _UNNAMED == _UNNAMED:
            return self._settings.temp
        if not place.mode:
            if not flags & os.O_CREAT:
                raise os_error(errno.ENOENT)
            return self._make_way(place)
        if is_exclusive:
            raise os_error(errno.EEXIST)
        if place.is_copied or not S_ISREG(place.mode) or not flags & WRITING:
            return place.real  # a device or a pipe keeps nothing, and the system refuses to write to a folder
        _check_writable(place.real)
        return self._copy(place, with_contents=not flags & os.O_TRUNC)

    def for_making(self, name: str) -> str:
        """For a new link, pipe or folder."""
        place = self._own_entry(name)
        if place.mode:
            raise os_error(errno.EEXIST)
        if name.endswith(os.sep):
            raise os_error(errno.ENOENT)
        return place.real if place.is_through else self._make_way(place)

    def for_restamping(self, name: str, follow: bool) -> str | None:
        """For new permissions, times or owners. None for a real folder, link or device, which keeps its own."""
        place = self._view.locate(name, follow)
        if not place.mode:
            raise os_error(errno.ENOENT)
        if place.is_through or place.is_copied:
            return place.real
        return self._copy(place, with_contents=True) if S_ISREG(place.mode) else None

    def for_filling(self, name: str) -> str:
        """For a folder in which native code makes files of its own."""
        os.makedirs(name, exist_ok=True)
        folder = self._view.folder(name)
        if folder.is_through:
            return folder.place.real
        self._make_folders(folder.place.copy)
        return folder.place.copy

    def make_folder(self, name: str, mode: int) -> None:
        place = self._own_entry(name)
        if not place.mode and place.path in self._view.through:
            self._journal.point(place.path, place.path)  # it was made beforehand, for the system's guard to know it
        else:
            real.mkdir(self.for_making(name.rstrip(os.sep) or name), mode)

    def remove(self, name: str) -> None:
        place = self._existing_entry(name)
        if place.is_through:
            return real.unlink(place.real)
        if S_ISDIR(place.mode):
            raise os_error(errno.EISDIR)
        return self._take_away(place)

    def remove_folder(self, name: str) -> None:
        place = self._existing_entry(name)
        if place.is_through:
            return real.rmdir(place.real)
        if os.path.basename(name) == os.curdir:
            raise os_error(errno.EINVAL)
        self._check_is_empty_folder(place)
        return self._take_away(place)

    def link(self, source_name: str, name: str, follow: bool) -> None:
        source = self._view.locate(source_name, follow)
        if not source.mode:
            raise os_error(errno.ENOENT)
        destination, path = self._own_entry(name), self.for_making(name)
        if S_ISDIR(source.mode):
            raise os_error(errno.EPERM)
        if not (source.is_copied or source.is_through or destination.is_through):
            return self._journal.point(destination.path, source.original)  # a link would let the real file be written
        if source.is_copied or (source.is_through and destination.is_through):
            with suppress(OSError):  # as between two disks
                return real.link(source.real, path, follow_symlinks=False)
        return copy_file(source.real, path)

    def rename(self, source_name: str, name: str) -> None:
        source, destination = self._own_entry(source_name), self._own_entry(name)
        if not source.mode:
            raise os_error(errno.ENOENT)
        if os.sep in (source_name[-1], name[-1]) and not S_ISDIR(source.mode):
            raise os_error(errno.ENOTDIR)
        if source.path == destination.path:
            return
        self._check_can_rename(source, destination)
        if destination.is_through:
            self._move_for_real(source, destination)
            return
        if destination.path in self._view.through and S_ISDIR(source.mode):
            self._move_contents_for_real(source, destination)
            return
        self._make_way(destination)
        if source.is_through:
            move(source.real, destination.copy)
        elif mode_of(source.copy):
            move(source.copy, destination.copy)
        else:
            _remove_copy(destination)
        # A real file is not copied, however large: its new name only points to it.
        self._journal.point(destination.path, None if source.is_copied or source.is_through else source.original)
        if S_ISDIR(source.mode):
            self._journal.move_contents(source.path, destination.path)
        if not source.is_through:
            self._journal.hide(source.path)

    def _check_can_rename(self, source: Resolved, destination: Resolved) -> None:
        if is_within(destination.path, source.path):
            raise os_error(errno.EINVAL)
        if is_within(source.path, destination.path):
            raise os_error(errno.ENOTEMPTY)
        if S_ISDIR(source.mode) and destination.mode:
            self._check_is_empty_folder(destination)
        elif S_ISDIR(destination.mode):
            raise os_error(errno.EISDIR)
        self._check_folder_is_writable(source)
        is_temporary = is_within(source.real, self._settings.scratch)
        holds_real_files = source.is_through or any(is_within(root, source.path) for root in self._view.through)
        if holds_real_files and not is_temporary and not destination.is_through:
            raise refuse(
                self._journal,
                f"The script moves {source.path}, which is written for real, to {destination.path}, which is not. "
                f"It would be lost with the scratch folder. {ADVICE}",
            )

    def _move_contents_for_real(self, source: Resolved, destination: Resolved) -> None:
        """The folder of --write-to cannot be replaced, since the system's guard knows that very one."""
        self._journal.point(destination.path, destination.path)
        for name in self._view.names_in(self._view.folder(source.path)):
            self.rename(os.path.join(source.path, name), os.path.join(destination.path, name))
        self.remove_folder(source.path)

    def _move_for_real(self, source: Resolved, destination: Resolved) -> None:
        if source.is_through:
            return move(source.real, destination.real)
        partial = f"{destination.path}.{os.getpid()}.partial"
        if S_ISDIR(source.mode):
            shutil.copytree(source.path, partial, symlinks=True)
        else:
            shutil.copy2(source.path, partial, follow_symlinks=False)
        os.replace(partial, destination.path)
        return shutil.rmtree(source.path) if S_ISDIR(source.mode) else self.remove(source.path)

    def _own_entry(self, name: str) -> Resolved:
        """A link stands for itself here, even with a slash after it."""
        return self._view.locate(name.rstrip(os.sep) or name, follow=False)

    def _existing_entry(self, name: str) -> Resolved:
        place = self._own_entry(name)
        if not place.mode:
            raise os_error(errno.ENOENT)
        if name.endswith(os.sep) and not S_ISDIR(place.mode):
            raise os_error(errno.ENOTDIR)
        return place

    def _check_is_empty_folder(self, place: Resolved) -> None:
        if not S_ISDIR(place.mode):
            raise os_error(errno.ENOTDIR)
        if self._view.names_in(self._view.folder(place.path)):
            raise os_error(errno.ENOTEMPTY)

    def _check_folder_is_writable(self, place: Resolved) -> None:
        _check_writable(self._view.folder(os.path.dirname(place.path)).place.real)

    def _take_away(self, place: Resolved) -> None:
        self._check_folder_is_writable(place)
        if mode_of(place.original):
            self._journal.hide(place.path)  # first, or another rank could see the real one for a moment
        _remove_copy(place)
        self._journal.note_change()

    def _make_way(self, place: Resolved) -> str:
        self._check_folder_is_writable(place)
        self._make_folders(os.path.dirname(place.copy))
        # Python lists a folder of modules again when its time changes, and that of the real one will not.
        sys.path_importer_cache.pop(os.path.dirname(place.path), None)
        return place.copy

    def _make_folders(self, copy: str) -> None:
        if not mode_of(copy):
            if copy != self._settings.copies:
                self._make_folders(os.path.dirname(copy))
            with suppress(FileExistsError):  # another rank was quicker
                real.mkdir(copy)
        self._journal.note_change()

    def _copy(self, place: Resolved, with_contents: bool) -> str:
        size = bytes_on_disk(real.stat(place.real))
        if with_contents and not has_room(self._settings.scratch, size):
            raise refuse(
                self._journal,
                f"The script opens {place.path} to change part of it, and the disk of the scratch folder has no room "
                f"for a copy ({size / 1e9:,.2f} GB). If it only reads that file, open it read-only. {ADVICE}",
            )
        self._make_folders(os.path.dirname(place.copy))
        copy_file(place.real, place.copy, with_contents)
        return place.copy


def _check_writable(path: str) -> None:
    if not real.access(path, os.W_OK):
        raise os_error(errno.EACCES)


def _remove_copy(place: Resolved) -> None:
    mode = mode_of(place.copy)
    if S_ISDIR(mode):
        real.rmdir(place.copy)
    elif mode:
        real.unlink(place.copy)
