"""Carries out file operations, one for each line of its input, and prints what came of each.

Given a diversion's settings as its argument, it diverts them. With no second argument it has no guard, so that a slip
does harm and shows. With one, it has the guard of Linux 5.13, which refuses to move a file to another folder.
"""

import glob
import json
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path


def described(status):
    """Times and inodes are not the same in two folders."""
    is_file = stat.S_ISREG(status.st_mode)
    return stat.filemode(status.st_mode)[: None if is_file else 1], status.st_size if is_file else None


def opened(name, mode, text):
    with open(name, mode) as file:
        if mode != "r":
            file.write(text)
        if mode == "r" or "+" in mode:
            file.seek(0)
            return file.name, file.read()
    return None


def scanned(name):
    with os.scandir(name) as entries:
        return sorted((entry.path, entry.is_symlink(), entry.is_dir(), entry.is_file()) for entry in entries)


def write_inside(name, text):
    start = os.getcwd()
    os.chdir(name)
    try:
        Path("inner").write_text(text)
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir())
    finally:
        os.chdir(start)


def replace_atomically(name, text):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(name) or ".", delete=False) as file:
        file.write(text)
    try:
        os.replace(file.name, name)
    except OSError as error:
        os.remove(file.name)
        return error.errno
    return None


def by_descriptor(folder, name):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.mkdir(os.path.basename(name), dir_fd=descriptor)
        return sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def everything():
    found = {}
    for folder, folders, files in os.walk("."):
        for path in (os.path.join(folder, name) for name in [*folders, *files]):
            content = os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and Path(path).read_text()
            found[path] = described(os.lstat(path)), content
    return found


OPERATIONS = {
    **{mode: lambda a, _, text, mode=mode: opened(a, mode, text) for mode in ("r", "w", "a", "x", "r+", "w+", "a+")},
    "stat": lambda a, *_: described(os.stat(a)),
    "lstat": lambda a, *_: described(os.lstat(a)),
    "tests": lambda a, *_: (os.path.exists(a), os.access(a, os.R_OK), Path(a).is_dir(), os.path.islink(a)),
    "resolve": lambda a, *_: os.path.relpath(os.path.realpath(a)),
    "readlink": lambda a, *_: os.readlink(a),
    "listdir": lambda a, *_: sorted(os.listdir(a)),
    "listdir of bytes": lambda a, *_: sorted(map(bytes.decode, os.listdir(a.encode()))),
    "scandir": lambda a, *_: scanned(a),
    "glob": lambda a, *_: (sorted(glob.glob(f"{a}/*")), sorted(map(str, Path(a).glob("*/*")))),
    "mkdir": lambda a, *_: os.mkdir(a),
    "makedirs": lambda a, *_: os.makedirs(a, exist_ok=True),
    "rmdir": lambda a, *_: os.rmdir(a),
    "remove": lambda a, *_: os.remove(a),
    "rmtree": lambda a, *_: shutil.rmtree(a),
    "touch": lambda a, *_: Path(a).touch(),
    "truncate": lambda a, _, text: os.truncate(a, len(text)),
    "chmod": lambda a, *_: os.path.isfile(a) and os.chmod(a, 0o640),
    "rename": lambda a, b, _: os.rename(a, b),
    "move": lambda a, b, _: os.path.isfile(a) and shutil.move(a, b),
    "copy": lambda a, b, _: shutil.copy2(a, b),
    "copytree": lambda a, b, _: not os.path.realpath(b).startswith(os.path.realpath(a)) and shutil.copytree(a, b, True),
    "symlink": lambda a, b, _: os.symlink(a, b),
    "absolute symlink": lambda a, b, _: os.symlink(os.path.abspath(a), b),
    "chdir": lambda a, _, text: write_inside(a, text),
    "atomic write": lambda a, _, text: replace_atomically(a, text),
    "dir_fd": lambda a, b, _: by_descriptor(a, b),
    "everything": lambda *_: everything(),
}


# Kernels do not agree on which error comes first when a file is given the name of a folder.
MOVES = ("rename", "atomic write")


def main():
    if sys.argv[1:]:
        from gradtrace_cli.run.guard import landlock
        from gradtrace_cli.run.guard.diversion import divert, divert_and_guard
        from gradtrace_cli.run.guard.settings import Settings

        landlock.version = lambda: 1
        (divert_and_guard if sys.argv[2:] else divert)(Settings.from_text(sys.argv[1]))
    for line in sys.stdin:
        folder, operation, *arguments = json.loads(line)
        os.chdir(folder)
        try:
            result = OPERATIONS[operation](*arguments)
        except OSError as error:
            result = type(error).__name__, error.errno, None if operation == "atomic write" else str(error.filename)
        if isinstance(result, (tuple, int)) and operation in MOVES and any(name.endswith("/") for name in arguments):
            result = "failed"
        print(json.dumps(result).replace(folder, "FOLDER"), flush=True)


if __name__ == "__main__":
    main()
