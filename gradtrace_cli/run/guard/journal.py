"""What the processes of a run tell each other, in a file of the scratch folder that only grows."""

from __future__ import annotations

import json
import mmap
import os
import threading
from typing import Any, NamedTuple

from gradtrace_cli.model.folders import is_within
from gradtrace_cli.run.guard import real

UNCHANGED = bytes(8)


class Refusal(NamedTuple):
    """Something that the script was not allowed to do, with the user's line that led to it."""

    message: str
    file: str | None
    line: int | None

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}: {self.message}" if self.file else self.message


class Journal:
    """The record of what the script deleted, renamed or was refused. What it wrote is in the scratch folder."""

    def __init__(self, scratch: str) -> None:
        # By folder and name: the real file that a name now stands for, or None if the real one is hidden.
        self.originals: dict[str, dict[str, str | None]] = {}
        self.refusals: list[Refusal] = []
        self.trackers: set[str] = set()  # those that the script tried to use
        self.caches: set[str] = set()  # those that the script chose for itself
        self._path, self._read = os.path.join(scratch, "journal"), 0
        self._lock = threading.RLock()
        with real.open_file(os.path.join(scratch, "version"), "a+b") as file:
            file.truncate(len(UNCHANGED))
            # New after each change. It is shared memory, so a read learns without a system call that nothing changed.
            self.version = mmap.mmap(file.fileno(), len(UNCHANGED))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_lock)

    def close(self) -> None:
        self.version.close()

    def note_change(self) -> None:
        self.version[:] = os.urandom(len(UNCHANGED))

    def hide(self, path: str) -> None:
        self._add("point", path, None)

    def point(self, path: str, original: str | None) -> None:
        self._add("point", path, original)

    def move_contents(self, source: str, destination: str) -> None:
        """What is known of the things below a folder goes with it when it is renamed."""
        self._add("move", source, destination)

    def add_refusal(self, refusal: Refusal) -> None:
        self._add("refusal", *refusal)

    def add_tracker(self, name: str) -> None:
        if name not in self.trackers:
            self._add("tracker", name)

    def add_cache(self, folder: str) -> None:
        if folder not in self.caches:
            self._add("cache", folder)

    def catch_up(self) -> None:
        with self._lock:
            try:
                with real.open_file(self._path, "rb") as file:
                    file.seek(self._read)
                    *lines, _unfinished = file.read().split(b"\n")
            except FileNotFoundError:
                return
            for line in lines:
                self._read += len(line) + 1
                self._apply(*json.loads(line))

    def _add(self, *entry: object) -> None:
        with real.open_file(self._path, "ab", buffering=0) as file:  # one write, which no other process can split
            file.write(json.dumps(entry).encode() + b"\n")
        self.note_change()
        self.catch_up()

    def _apply(self, kind: str, *values: Any) -> None:
        if kind == "point":
            folder, name = os.path.split(values[0])
            self.originals.setdefault(folder, {})[name] = values[1]
        elif kind == "move":
            self._move(*values)
        elif kind == "refusal":
            self.refusals.append(Refusal(*values))
        elif kind == "tracker":
            self.trackers.add(values[0])
        else:
            self.caches.add(values[0])

    def _move(self, source: str, destination: str) -> None:
        for folder in [folder for folder in self.originals if is_within(folder, destination)]:
            del self.originals[folder]
        for folder in [folder for folder in self.originals if is_within(folder, source)]:
            self.originals[destination + folder[len(source) :]] = self.originals.pop(folder)

    def _forget_lock(self) -> None:
        """The thread that held it does not exist in a forked child."""
        self._lock = threading.RLock()
