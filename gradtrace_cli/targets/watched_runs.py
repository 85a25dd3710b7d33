"""What it takes to see a step of a watched run again. It is kept in the user's cache, and in no file of theirs."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.files import written_whole
from gradtrace_cli.targets.options import Invocation, RunOptions
from gradtrace_cli.targets.remembered import command_line

_SAME_LOSS = 0.05  # compiled kernels and a GPU's own order of sums may move it a little


def stamp_of(path: str) -> tuple[int, int] | None:
    """It changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class StartingFiles(msgspec.Struct):
    """The disk as a script saw it before its first backward call, which is when it looks for a checkpoint."""

    missing: list[str] = []
    listings: dict[str, list[str]] = {}
    read: dict[str, tuple[int, int] | None] = {}  # each with its stamp

    def new(self) -> list[str]:
        """What the script would find now, and did not then."""
        found = list(filter(os.path.lexists, self.missing))
        for folder, names in self.listings.items():
            with suppress(OSError):
                found += [os.path.join(folder, name) for name in sorted(set(os.listdir(folder)).difference(names))]
        return list(dict.fromkeys(found))

    def why_gone(self) -> str | None:
        """Why no run can start as that one did, if none can."""
        changed = next((path for path, stamp in self.read.items() if stamp_of(path) != stamp), None)
        if changed is None:
            return None
        return (
            f"it read {os.path.basename(changed)} at its start, and that file has changed since, as when a script "
            "resumes from its last checkpoint"
        )


class WatchedRun(msgspec.Struct):
    """A run of `watch` that gave alerts."""

    seeds: list[int]
    script: tuple[int, int] | None  # its stamp
    files: StartingFiles
    losses: dict[int, float | None]  # by each call that an alert suggests to look at; None if it was not finite

    def doubt(self, call: int, loss: Callable[[], float]) -> str | None:
        """Gives a warning if this is a call of an alert, and has another loss than `watch` saw."""
        if call not in self.losses:
            return None
        now, then = loss(), self.losses[call]
        if not math.isfinite(now) if then is None else math.isclose(now, then, rel_tol=_SAME_LOSS):
            return None
        seeds = ",".join(map(str, self.seeds))
        reason = self.files.why_gone() or (
            f"it had --seed {seeds}. With the same seed, the script may resume from a checkpoint, or use random "
            "numbers that no seed controls"
        )
        return (
            f"Warning: this is not the step that `watch` saw. The loss of call {call:,} was "
            f"{'not finite' if then is None else f'{then:.4g}'} there, and is {now:.4g} here. That run cannot be "
            f"repeated like this: {reason}."
        )


def keep_watched(folder: str, invocation: Invocation, run: WatchedRun) -> None:
    """`folder` is where the command was typed."""
    with suppress(OSError, GradtraceError, UnicodeError):  # a read-only home is no reason to fail
        file = _folder_of(folder, invocation) / f"{run.seeds[0]}.json"
        file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with written_whole(file) as partial:
            partial.write_bytes(msgspec.json.encode(run))


def find_watched(options: RunOptions, call: int) -> WatchedRun | None:
    """The run with this target and seed whose alert suggests this call. With no seed, the latest such run."""
    with suppress(OSError, msgspec.MsgspecError):
        files = _folder_of(os.getcwd(), options.invocation).glob(f"{options.seed if options.seeds else '*'}.json")
        for file in sorted(files, key=os.path.getmtime, reverse=True):
            run = msgspec.json.decode(file.read_bytes(), type=WatchedRun)
            if call in run.losses and run.script == stamp_of(options.invocation.target):
                return run
    return None


def _folder_of(folder: str, invocation: Invocation) -> Path:
    name = hashlib.sha256(os.fsencode(f"{folder}\0{command_line(invocation)}")).hexdigest()[:24]
    return platformdirs.user_cache_path("gradtrace") / "watched" / name
