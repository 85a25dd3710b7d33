"""The scratch folder: where it goes, who shares it, and who removes it.

Each process that uses one holds a shared lock on a file in it. So a folder whose lock can be had alone belongs to a
run that is over, however it ended.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.folders import is_within
from gradtrace_cli.run.guard.settings import LARGE_TEMP, SHORT_TEMP

if sys.platform != "win32":
    import fcntl

_PREFIX = "gradtrace-scratch-"
_IN_MEMORY = ("tmpfs", "ramfs")
# Together they tell one job from another. torchrun, accelerate and DeepSpeed set the first two.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")


def users_temp() -> str:
    named = os.environ.get("TMPDIR")
    if named and not os.path.isdir(named):  # Python would silently take another
        raise GradtraceError(f"The temp folder {named} does not exist. Make it, or set TMPDIR to one that does.")
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError:
        folder = os.getcwd()
    if folder == os.getcwd() and folder not in (named, SHORT_TEMP, LARGE_TEMP):  # Python's last resort
        raise GradtraceError("There is no temp folder that can be written. Set TMPDIR to one.")
    return folder


def folder_on_disk(temp: str) -> str:
    """Checkpoints in a temp folder that is kept in memory would take the model's room."""
    mounts = sorted(psutil.disk_partitions(all=True), key=lambda mount: len(mount.mountpoint))
    for folder in map(os.path.realpath, (temp, LARGE_TEMP, os.path.expanduser("~/.cache"))):
        kinds = [mount.fstype for mount in mounts if is_within(folder, mount.mountpoint)]
        if os.access(folder, os.W_OK) and not (kinds and kinds[-1] in _IN_MEMORY):
            return folder
    return os.path.realpath(temp)


def job_name() -> str:
    """The same for all ranks of a job, and otherwise new."""
    marks = marks_of_job()
    seed = repr([*marks, os.path.expanduser("~")]).encode() if marks else os.urandom(16)
    return hashlib.sha256(seed).hexdigest()[:10]


def marks_of_job() -> list[str]:
    """What this process has in common with the other ranks of its job. Empty if it is not known to have any."""
    if all(os.environ.get(name, "1") == "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
        return []
    values = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if any(values):
        return values
    # Ranks that were started by hand, to meet in a file, have no address.
    return [os.environ.get("WORLD_SIZE", ""), os.getcwd()] if "RANK" in os.environ else []


class Scratch:
    """One process's hold on a scratch folder."""

    def __init__(self, parent: str, name: str) -> None:
        for stale in Path(parent).glob(f"{_PREFIX}*"):
            _remove_if_unused(stale)
        self.path = Path(parent, _PREFIX + name)
        try:
            while (lock := self._joined()) is None:
                continue
        except OSError as error:
            raise GradtraceError(
                f"Cannot make a scratch folder in {parent}: {error.strerror}. Set TMPDIR to a folder with room."
            ) from error
        self._lock = lock

    @classmethod
    def with_short_path(cls) -> Scratch:
        return cls(SHORT_TEMP, os.urandom(5).hex())

    def release(self) -> None:
        os.close(self._lock)
        _remove_if_unused(self.path)

    def _joined(self) -> int | None:
        """None if another run has just taken the folder for a stale one."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            if not _is_ours(self.path):
                raise GradtraceError(f"{self.path} belongs to another user. Set TMPDIR to a folder of your own.")
            return _locked(self.path, alone=False)
        return None


def _is_ours(folder: Path) -> bool:
    return sys.platform == "win32" or (folder.lstat().st_uid == os.getuid() and not folder.is_symlink())


def _locked(folder: Path, alone: bool) -> int:
    """On Windows the open file is the lock: its folder cannot be renamed."""
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if sys.platform != "win32":
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(lock), os.stat(folder / "lock")):
            raise FileNotFoundError
    except OSError:
        os.close(lock)
        raise
    return lock


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if not _is_ours(folder):
            return
        lock = _locked(folder, alone=True)
        try:
            if sys.platform == "win32":
                os.close(lock)
            folder = folder.rename(folder.with_name(_PREFIX + os.urandom(5).hex()))  # a new job may want its name
        finally:
            if sys.platform != "win32":
                os.close(lock)
        for below, folders, _ in os.walk(folder):
            for path in (Path(below, name) for name in folders):
                if not path.is_symlink():
                    path.chmod(0o700)  # the script may have made it read-only
        shutil.rmtree(folder, ignore_errors=True)
