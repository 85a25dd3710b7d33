"""The disk as the script sees it: the real files, with what the script has done to them laid on top."""

from __future__ import annotations

import errno
import os
from stat import S_ISDIR, S_ISLNK
from typing import NamedTuple

from gradtrace_cli.model.folders import is_within
from gradtrace_cli.run.guard import real
from gradtrace_cli.run.guard.copying import PARTIAL
from gradtrace_cli.run.guard.journal import UNCHANGED, Journal
from gradtrace_cli.run.guard.settings import Settings

_MOST_LINKS = 40  # as in Linux
_SYSTEM_FOLDERS = ("/proc", "/sys")  # they hold no files, and only the system can follow their links
_NOT_PLAIN_NAMES = ("", os.pardir)
_SEPARATORS = os.sep + (os.altsep or "")


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def mode_of(path: str | None) -> int:
    """The type and permissions of what is really there, or 0."""
    try:
        return real.lstat(path).st_mode if path else 0
    except (FileNotFoundError, NotADirectoryError):
        return 0


class Resolved(NamedTuple):
    """What a name leads to, whether or not anything is there."""

    path: str  # as the script knows it: absolute, with links resolved
    copy: str  # where the scratch folder has it, or would have it
    original: str | None  # where the real disk has it, or would have it; None if the script has deleted that
    mode: int  # 0 if nothing is there
    is_copied: bool  # the script sees `copy`, and not `original`
    is_through: bool  # it is in a folder that is written for real
    is_plain: bool  # the system would find the same thing under the name that was given

    @property
    def real(self) -> str:
        """The path to give to the system."""
        return self.copy if self.is_copied or self.original is None else self.original


class Folder(NamedTuple):
    """A folder that exists, with what is needed to look up a name in it."""

    place: Resolved
    has_copies: bool
    originals: dict[str, str | None]  # the journal's entries for it
    is_through: bool  # what is in it is written for real
    is_untouched: bool  # the system would list it just as the script should see it


class View:
    """Finds out what a name leads to. It changes nothing."""

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.journal = journal
        self.through = [*settings.through, settings.scratch, os.path.dirname(settings.temp), *_SYSTEM_FOLDERS]
        self.is_diverting = False  # until then, every folder is written for real
        self._copies = settings.copies
        self._version = UNCHANGED
        self._folders: dict[str, Folder] = {}  # by the name that was given

    def start_diverting(self) -> None:
        self.is_diverting, self._folders = True, {}

    @property
    def is_unchanged(self) -> bool:
        return self.journal.version[:] == UNCHANGED

    def is_in_untouched_folder(self, name: str) -> bool:
        """Then the system can be given the name as it is, unless that is a link. Every read asks, so it is quick."""
        head, _, last = name.rpartition(os.sep)
        folder = self._folders.get(head) if head or last == name else None
        if folder is None or not folder.is_untouched or self.journal.version[:] != self._version:
            return False
        return last not in _NOT_PLAIN_NAMES and not os.altsep

    def for_reading(self, name: str, follow: bool = True) -> str:
        """The path to give to the system."""
        if self.is_unchanged or (self.is_in_untouched_folder(name) and not S_ISLNK(mode_of(name))):
            return name
        place = self.locate(name, follow)
        return name if place.is_plain else place.real

    def locate(self, name: str, follow: bool = True) -> Resolved:
        """Raises what the system would if a folder on the way is missing. `follow` is about the last link."""
        self._catch_up()
        if not name:
            raise os_error(errno.ENOENT)
        place = self._walk(name.rstrip(_SEPARATORS) or name, follow or name[-1] in _SEPARATORS, _MOST_LINKS)
        if name[-1] in _SEPARATORS and place.mode and not S_ISDIR(place.mode):
            raise os_error(errno.ENOTDIR)
        return place

    def folder(self, name: str) -> Folder:
        self._catch_up()
        return self._folder(name, _MOST_LINKS)

    def names_in(self, folder: Folder) -> list[str]:
        place = folder.place
        names = [] if place.is_copied else real.listdir(place.real)
        if folder.has_copies:
            names += [name for name in real.listdir(place.copy) if not name.startswith(PARTIAL)]
        names = list(dict.fromkeys([*names, *folder.originals]))
        return [name for name in names if name not in folder.originals or self._entry(folder, name).mode]

    def missing(self, name: str) -> str:
        """A path at which the system finds nothing, for a name whose folder the script does not see."""
        is_really_missing = not real.access(os.path.dirname(name) or os.curdir, os.F_OK)
        return name if is_really_missing else self._copy_of(os.path.abspath(name))

    def time_of_change(self, name: str) -> int | None:
        """For a real folder in which the script has made or removed something: when, in nanoseconds."""
        folder = self.folder(name)
        if folder.place.is_copied or not folder.has_copies:
            return None
        is_changed = folder.originals or any(
            self._entry(folder, entry).is_copied for entry in real.listdir(folder.place.copy)
        )
        return real.stat(folder.place.copy).st_mtime_ns if is_changed else None

    def working_folder(self) -> str:
        """The process really works in the scratch folder while the script is in a folder that only exists there."""
        return self.name_of_copy(real.getcwd())

    def forget_working_folder(self) -> None:
        self._folders = {}

    def name_of_copy(self, path: str) -> str:
        if not is_within(path, self._copies):
            return path
        below = path[len(self._copies) :] or os.sep
        return f"{below[1]}:{below[2:] or os.sep}" if os.name == "nt" else below

    def _copy_of(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self._copies, drive.strip(f":{os.sep}"), rest.lstrip(os.sep)).rstrip(os.sep)

    def _catch_up(self) -> None:
        version = self.journal.version[:]
        if version != self._version:
            self.journal.catch_up()
            self._folders, self._version = {}, version

    def _walk(self, name: str, follow: bool, links_left: int) -> Resolved:
        head, last = os.path.split(name)
        if not last and head == name:
            return self._start(name)
        folder = self._folder(head, links_left)
        if last in ("", os.curdir):
            return folder.place
        if last == os.pardir:
            return _reached_from(folder.place, self._folder(os.path.dirname(folder.place.path), links_left).place)
        place = self._entry(folder, last)
        if not (follow and S_ISLNK(place.mode)):
            return place
        if any(is_within(place.path, system) for system in _SYSTEM_FOLDERS):
            return place._replace(mode=real.stat(place.real).st_mode)
        if not links_left:
            raise os_error(errno.ELOOP)
        target = os.path.join(folder.place.path, real.readlink(place.real))
        return _reached_from(place, self._walk(target.rstrip(_SEPARATORS) or target, True, links_left - 1))

    def _start(self, name: str) -> Resolved:
        """The root, or for no name the working folder."""
        if name:
            root = os.path.abspath(name).replace("//", "/")
            return Resolved(root, self._copy_of(root), root, mode_of(root), False, False, True)
        working = self.working_folder()
        place = self._walk(working, True, _MOST_LINKS)
        return place._replace(is_plain=place.is_plain and working == real.getcwd())

    def _folder(self, name: str, links_left: int) -> Folder:
        known = self._folders  # another thread may replace it, and what is found here is then out of date
        if name in known:
            return known[name]
        place = self._walk(name, True, links_left)
        if not place.mode and place.path in self.through:  # a program's `mkdir -p` of it has left no trace
            place = place._replace(original=place.path, mode=mode_of(place.path))
        if not S_ISDIR(place.mode):
            raise os_error(errno.ENOTDIR if place.mode else errno.ENOENT)
        is_let_through = not place.is_copied and any(is_within(place.real, root) for root in self.through)
        is_through = is_let_through or not self.is_diverting
        has_copies = not is_through and S_ISDIR(mode_of(place.copy))
        originals = {} if is_through else self.journal.originals.get(place.path, {})
        is_untouched = place.is_plain and not has_copies and not originals
        known[name] = Folder(place, has_copies, originals, is_through, is_untouched)
        return known[name]

    def _entry(self, folder: Folder, name: str) -> Resolved:
        parent = folder.place
        path, copy = os.path.join(parent.path, name), os.path.join(parent.copy, name)
        if path == self._copies:  # a native library has handed back a path that it was given
            return self._start(os.sep)._replace(is_plain=False)
        usual = None if parent.is_copied else os.path.join(parent.real, name)
        original = folder.originals.get(name, usual)
        if original is None and path in self.through and real.listdir(path):
            original = path  # a program has written into a folder of --write-to, which the script has yet to make
        copy_mode = mode_of(copy) if folder.has_copies else 0
        original_mode = mode_of(original)
        # A folder that is in both places is the real one. Its copy only holds what the script wrote into it.
        is_copied = bool(copy_mode) and not (S_ISDIR(copy_mode) and S_ISDIR(original_mode))
        is_plain = parent.is_plain and original == usual and not is_copied
        mode = copy_mode if is_copied else original_mode
        return Resolved(path, copy, original, mode, is_copied, folder.is_through, is_plain)


def _reached_from(start: Resolved, end: Resolved) -> Resolved:
    return end if start.is_plain else end._replace(is_plain=False)
