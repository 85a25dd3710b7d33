"""What is on the disk, for tests that nothing has changed."""

import hashlib
import os
from pathlib import Path


def snapshot(folder="."):
    """Every name below a folder, with its bytes, permissions and time."""
    found = {}
    for below, folders, files in os.walk(folder):
        for path in (Path(below, name) for name in [*folders, *files]):
            status = path.lstat()
            content = (
                os.readlink(path)
                if path.is_symlink()
                else path.is_file() and hashlib.md5(path.read_bytes()).hexdigest()
            )
            found[str(path.relative_to(folder))] = content, status.st_mode, status.st_mtime_ns
    return found
