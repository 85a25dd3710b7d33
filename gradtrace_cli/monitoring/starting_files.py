"""Notes which files a script looks for before it trains, so that a rerun can start as it did. It changes no call."""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from gradtrace_cli.model.folders import INSTALLED_FOLDERS, OUR_FOLDER, is_in_a_package_folder
from gradtrace_cli.run.guard.stand_ins import StandIn
from gradtrace_cli.targets.watched_runs import StartingFiles, stamp_of
from gradtrace_cli.torch_compat.patches import Patches

# Checkpoints come a few to a folder, and a data set by the thousand.
_MOST_IN_A_FOLDER, _MOST_IN_A_LISTING, _MOST_PATHS = 32, 1000, 20_000
_NOT_THE_USERS = (*INSTALLED_FOLDERS, OUR_FOLDER, "/proc/", "/sys/", "/dev/", "/etc/")


class StartWatcher:
    """Sees Python's own file functions, from when it is made until `finish`."""

    def __init__(self) -> None:
        self.files = StartingFiles()
        self._looked_at: dict[str, None] = {}  # in order
        self._missing: dict[str, None] = {}
        self._listed: set[str] = set()
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._in_folder: Counter[str] = Counter()
        self._is_on, self._patches = True, Patches()
        for name in ("stat", "lstat", "access", "listdir", "scandir"):
            self._wrap(os, name, partial(self._look, name in ("listdir", "scandir")))
        self._wrap(os, "mkdir", self._make_folder)
        for owner in (builtins, io):
            self._wrap(owner, "open", self._open)

    def finish(self) -> None:
        if not self._is_on:
            return
        self._is_on = False
        self._patches.close()
        self.files.missing = [*self._missing, *(path for path in self._looked_at if not os.path.lexists(path))]
        self.files.read = {
            path: stamp_of(path) for path in self._read.difference(self._missing) if os.path.isfile(path)
        }
        for folder in self._listed:
            with suppress(OSError):
                if len(names := os.listdir(folder)) <= _MOST_IN_A_LISTING:
                    self.files.listings[folder] = names

    def _wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._patches.set(owner, name, StandIn.of(getattr(owner, name), around, is_method=False))

    def _look(self, lists: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = self._note(args[0] if args else kwargs.get("path", os.curdir))
        result = self._call(path, original, *args, **kwargs)
        if lists and path is not None:
            self._listed.add(path)
        return result

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = self._note(file)
        opened = self._call(path, original, file, mode, *args, **kwargs)
        if path is not None and "x" in mode:
            self._missing[path] = None
        if path is not None and path not in self._written and not path.endswith(".py"):
            (self._read if "r" in mode else self._written).add(path)
        return opened

    def _make_folder(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """A script may refuse to start if its folder exists."""
        original(*args, **kwargs)
        if (path := self._note(args[0] if args else kwargs.get("path"))) is not None:
            self._missing[path] = None

    def _call(self, path: str | None, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except FileNotFoundError:
            if path is not None:
                self._missing[path] = None
            raise

    def _note(self, name: Any) -> str | None:
        """None for what is of no interest."""
        if not self._is_on or not isinstance(name, (str, os.PathLike)) or len(self._looked_at) >= _MOST_PATHS:
            return None
        try:
            path = os.path.abspath(os.fsdecode(name))
        except OSError:  # the working folder is gone
            return None
        if path in self._looked_at:
            return path
        folder = os.path.dirname(path)
        if self._in_folder[folder] >= _MOST_IN_A_FOLDER and folder != sys.path[0]:
            return None
        if path.startswith(_NOT_THE_USERS) or is_in_a_package_folder(path) or "\0" in path:
            return None
        self._in_folder[folder] += 1
        self._looked_at[path] = None
        return path
