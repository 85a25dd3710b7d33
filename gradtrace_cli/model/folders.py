"""Where gradtrace, Python's own library and installed packages lie. Any other code is the user's."""

from __future__ import annotations

import os
import site
import sysconfig

PACKAGE_FOLDER_NAMES = ("site-packages", "dist-packages")


def folder_prefix(path: str) -> str:
    """What the real path of everything in this folder starts with."""
    return os.path.join(os.path.realpath(path), "")


OUR_FOLDER = folder_prefix(os.path.dirname(os.path.dirname(__file__)))
INSTALLED_FOLDERS = (
    *(folder_prefix(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib", "scripts")),
    folder_prefix(site.getusersitepackages()),
)


def is_in_a_package_folder(path: str) -> bool:
    return any(f"{os.sep}{name}{os.sep}" in path for name in PACKAGE_FOLDER_NAMES)


def is_within(path: str, folder: str) -> bool:
    """Both must be absolute, with their links resolved. A folder is within itself."""
    return path == folder or path.startswith(os.path.join(folder, ""))
