"""The parent's side of the guard: it prepares the scratch folder, keeps it from filling the disk, and reports on it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from stat import S_ISDIR

from gradtrace_cli.model.errors import GradtraceError, RefusedWriteError
from gradtrace_cli.model.folders import OUR_FOLDER, is_within
from gradtrace_cli.run.guard import landlock
from gradtrace_cli.run.guard.caches import HUB_REPOSITORY, cache_folders, downloads_in, is_cache_entry, keep_downloads
from gradtrace_cli.run.guard.copying import bytes_on_disk
from gradtrace_cli.run.guard.diversion import SITECUSTOMIZE
from gradtrace_cli.run.guard.journal import Journal
from gradtrace_cli.run.guard.scratch import Scratch, folder_on_disk, job_name, users_temp
from gradtrace_cli.run.guard.settings import Settings
from gradtrace_cli.run.guard.view import View

_LONGEST_TEMP = 70  # the path of a loader worker's socket adds over 30 characters, and may have 107
_NAMES_SHOWN = 3


class Workspace:
    """The scratch folder of one run, from before its child starts until after it has ended."""

    def __init__(
        self, users_folders: Sequence[str], write_to: Sequence[str], allows_programs: bool, hidden: Sequence[str]
    ) -> None:
        """No cache that holds one of `users_folders` is let through. The script does not find the `hidden` files."""
        self._users_folders = [os.path.realpath(folder) for folder in users_folders]
        temp = users_temp()
        with ExitStack() as cleanup:
            scratch = Scratch(folder_on_disk(temp), job_name())
            cleanup.callback(scratch.release)
            self._journal = Journal(str(scratch.path))
            cleanup.callback(self._journal.close)
            through = [*cache_folders(self._users_folders), *(self._let_through(name, cleanup) for name in write_to)]
            self._hidden = _to_hide(hidden, through)
            for path in self._hidden:
                self._journal.hide(path)
            # The guard must let shared memory be written, so it does not cover a project that is kept there.
            is_covered = not any(is_within(folder, landlock.SHARED_MEMORY) for folder in self._users_folders)
            is_guarded = landlock.version() > 0 and is_covered
            own_temp = _temp_in(scratch, cleanup)
            self.settings = Settings(str(scratch.path), own_temp, temp, through, is_guarded, allows_programs, {})
            _write_sitecustomize(Path(self.settings.boot))
            self._free_at_start = shutil.disk_usage(scratch.path).free
            self._cleanup = cleanup.pop_all()

    def check_room(self) -> GradtraceError | None:
        """The scratch folder may take half of the room that the disk would have without it."""
        free = shutil.disk_usage(self.settings.scratch).free
        if 2 * free > self._free_at_start:  # adding up its files is slow
            return None
        used = sum(bytes_on_disk(status) for _, status in _files_below(self.settings.scratch))
        if used <= free:
            return None
        return RefusedWriteError(
            f"The script was stopped, as the {used / 1e9:,.2f} GB that it wrote would soon fill the disk of the "
            "scratch folder. Set TMPDIR to a larger disk, or let it write for real with `--write-to DIR`."
        )

    def remarks(self) -> list[str]:
        """Call once the script has ended."""
        journal, view = self._journal, View(self.settings, self._journal)
        view.start_diverting()
        journal.catch_up()
        downloads = downloads_in(journal, view)
        keep_downloads(downloads, view)
        remarks = list(map(str, dict.fromkeys(journal.refusals)))[:_NAMES_SHOWN]
        if self._hidden:
            remarks.append(
                f"The script was not shown {_listed(self._hidden)}, so that it starts as the watched run did and does "
                "not resume from there."
            )
        if journal.trackers:
            remarks.append(
                "These were switched off, so that this run is not logged as an experiment: "
                f"{', '.join(sorted(journal.trackers))}."
            )
        if changed := [path for path in self._changed(view) if not any(is_within(path, kept) for kept in downloads)]:
            remarks.append(
                f"The script's changes to {_listed(changed)} were diverted to a scratch folder and dropped. "
                "`--write-to DIR` lets them through."
            )
        return remarks

    def close(self) -> None:
        self._cleanup.close()

    def _let_through(self, name: str, cleanup: ExitStack) -> str:
        folder = os.path.realpath(os.path.expanduser(name))
        if os.path.isdir(folder):
            return folder
        if os.path.lexists(folder):
            raise GradtraceError(f"--write-to takes a folder, and {name} is a file.")
        made = [path for path in (Path(folder), *Path(folder).parents) if not path.exists()]
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise GradtraceError(f"--write-to: cannot make the folder {name}: {error.strerror}.") from error
        # The guard needs it to exist. The script may download only if it does not, and so must not see it yet.
        self._journal.hide(folder)
        cleanup.callback(self._remove_if_unseen, made)
        return folder

    def _remove_if_unseen(self, made: Sequence[Path]) -> None:
        """The innermost comes first."""
        self._journal.catch_up()
        if self._journal.originals.get(str(made[0].parent), {}).get(made[0].name) is None:
            with suppress(OSError):  # a program has filled it
                for folder in made:
                    folder.rmdir()

    def _changed(self, view: View) -> list[str]:
        """The files that differ from the real ones, or else the folders. The project's come first."""
        written = [view.name_of_copy(copy) for copy, _ in _files_below(self.settings.copies)]
        entries = self._journal.originals.items()
        renamed_or_removed = [os.path.join(folder, name) for folder, names in entries for name in names]
        candidates = {*written, *renamed_or_removed} - {*self.settings.through, *self._hidden}
        changed = [path for path in candidates if _signature(view, path) != _signature(None, path)]
        if not changed:
            folders = (view.name_of_copy(folder) for folder, _, _ in os.walk(self.settings.copies))
            changed = [folder for folder in folders if not os.path.lexists(folder)]
        return sorted(changed, key=lambda path: (os.path.isabs(_shown(path)), path.count(os.sep), path))


def _to_hide(paths: Sequence[str], through: Sequence[str]) -> list[str]:
    """The outermost of them, without what has been downloaded into a cache or is written for real."""
    hidden: list[str] = []
    for path in sorted(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in paths):
        is_cached = is_cache_entry(path) or any(HUB_REPOSITORY.fullmatch(part) for part in Path(path).parts)
        if not is_cached and not any(is_within(path, folder) for folder in (*through, *hidden)):
            hidden.append(path)
    return hidden


def _temp_in(scratch: Scratch, cleanup: ExitStack) -> str:
    temp = scratch.path / "tmp"
    temp.mkdir(exist_ok=True)
    if len(os.fsencode(temp)) <= _LONGEST_TEMP or os.name != "posix":
        return str(temp)
    short = Scratch.with_short_path()
    cleanup.callback(short.release)
    (short.path / "tmp").symlink_to(temp)
    return str(short.path / "tmp")


def _write_sitecustomize(folder: Path) -> None:
    """Whole or not at all, since another rank's script may be starting a Python."""
    folder.mkdir(exist_ok=True)
    partial = folder / f"{os.getpid()}.partial"
    partial.write_text(SITECUSTOMIZE.format(package=os.path.join(OUR_FOLDER, "__init__.py")), encoding="utf-8")
    partial.replace(folder / "sitecustomize.py")


def _files_below(top: str) -> Iterator[tuple[str, os.stat_result]]:
    for folder, _, names in os.walk(top):
        for path in (os.path.join(folder, name) for name in names):
            with suppress(OSError):  # the script may still be running
                yield path, os.lstat(path)


def _signature(view: View | None, path: str) -> tuple[int, int, int] | None:
    """Of what the script saw at its end, or with no view, of the real file. A copy keeps it until it is changed."""
    try:
        status = os.lstat(path if view is None else view.locate(path, follow=False).real)
    except OSError:
        return None
    return (status.st_mode, 0, 0) if S_ISDIR(status.st_mode) else (status.st_mode, status.st_size, status.st_mtime_ns)


def _listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _NAMES_SHOWN:,} more" if len(paths) > _NAMES_SHOWN else ""
    return ", ".join(map(_shown, paths[:_NAMES_SHOWN])) + more


def _shown(path: str) -> str:
    return os.path.relpath(path) if is_within(path, os.getcwd()) else path
