"""The file functions as they were before the diverting replaced them. These reach the real disk."""

from builtins import open as open_file
from os import (
    access,
    chmod,
    fstat,
    getcwd,
    link,
    listdir,
    lstat,
    mkdir,
    readlink,
    replace,
    rmdir,
    stat,
    symlink,
    unlink,
    utime,
)
from os import open as open_descriptor

__all__ = [
    "access",
    "chmod",
    "fstat",
    "getcwd",
    "link",
    "listdir",
    "lstat",
    "mkdir",
    "open_descriptor",
    "open_file",
    "readlink",
    "replace",
    "rmdir",
    "stat",
    "symlink",
    "unlink",
    "utime",
]
