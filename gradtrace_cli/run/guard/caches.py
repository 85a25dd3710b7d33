"""The caches of downloads and compiled kernels. They are written for real, so that nothing is fetched twice."""

from __future__ import annotations

import getpass
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gradtrace_cli.model.folders import is_within
from gradtrace_cli.run.guard.imports import replace_when_imported, when_imported
from gradtrace_cli.run.guard.journal import Journal
from gradtrace_cli.run.guard.view import View

_NAMED_BY_VARIABLES = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "HF_ASSETS_CACHE",
    "TRANSFORMERS_CACHE",
)


def cache_folders(users_folders: Sequence[str]) -> list[str]:
    """As the environment has them. Each is made, since the system's guard can only let through what exists."""
    variables, home = os.environ, os.path.expanduser("~")
    caches = variables.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    hub_home = variables.get("HF_HOME") or os.path.join(caches, "huggingface")
    torch_home = variables.get("TORCH_HOME") or os.path.join(caches, "torch")
    needed = [
        # Not the whole of these two homes, which people also set to a folder that holds their runs.
        *(os.path.join(hub_home, name) for name in ("hub", "datasets", "modules", "xet")),
        *(os.path.join(torch_home, name) for name in ("hub", "kernels")),
        *filter(None, map(variables.get, _NAMED_BY_VARIABLES)),
        variables.get("TORCH_EXTENSIONS_DIR") or os.path.join(caches, "torch_extensions"),
        variables.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), f"torchinductor_{_user()}"),
        variables.get("TRITON_CACHE_DIR") or os.path.join(variables.get("TRITON_HOME", home), ".triton"),
        os.path.join(caches, "gradtrace"),
        os.path.join(caches, "matplotlib"),
    ]
    if_there = [variables.get("CUDA_CACHE_PATH") or os.path.join(home, ".nv"), os.path.join(caches, "fontconfig")]
    folders = [os.path.realpath(os.path.expanduser(name)) for name in [*needed, *filter(os.path.isdir, if_there)]]
    folders = [folder for folder in folders if not _holds_any(folder, users_folders)]
    for folder in folders:
        with suppress(OSError):  # a read-only home
            os.makedirs(folder, exist_ok=True)
    return list(filter(os.path.isdir, folders))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        return f"uid_{os.getuid()}"


def _holds_any(folder: str, others: Sequence[str]) -> bool:
    return any(is_within(other, folder) for other in others)


def note_the_scripts_own(view: View) -> None:
    """A script may choose a cache after the guard is up. That one is diverted, and its downloads kept at the end."""

    def note(folder: Any) -> None:
        if folder:
            view.journal.add_cache(os.path.realpath(os.path.expanduser(folder)))

    def with_cache_dir(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        note(kwargs.get("cache_dir"))
        return original(*args, **kwargs)

    def hub_folder(original: Callable[[], str]) -> str:
        note(original())
        return original()

    when_imported("huggingface_hub.constants", lambda module: note(module.HF_HUB_CACHE))
    when_imported("datasets.config", lambda module: note(module.HF_DATASETS_CACHE))
    replace_when_imported(
        {
            "huggingface_hub.file_download": {"hf_hub_download": with_cache_dir},
            "datasets": {"load_dataset": with_cache_dir},
            "torch.hub": {"get_dir": hub_folder},
        }
    )


def keep_downloads(journal: Journal, view: View, users_folders: Sequence[str]) -> None:
    """Moves what is new in the script's own caches to the real disk. Nothing that is there is replaced."""
    for cache in journal.caches:
        with suppress(OSError):  # it will only be downloaded again
            if not _holds_any(cache, users_folders) and os.path.isdir(copy := view.locate(cache).copy):
                os.makedirs(cache, exist_ok=True)
                _move_new(copy, cache)


def _move_new(source: str, destination: str) -> None:
    for entry in list(os.scandir(source)):
        kept = os.path.join(destination, entry.name)
        if not os.path.lexists(kept):
            partial_name = f"{kept}.{os.getpid()}.incomplete"  # the way may lead to another disk
            shutil.move(entry.path, partial_name)
            os.rename(partial_name, kept)
        elif entry.is_dir(follow_symlinks=False):
            _move_new(entry.path, kept)
