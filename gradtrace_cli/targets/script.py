"""Runs the user's script or module as `python` would, and their notebook as Jupyter would."""

from __future__ import annotations

import builtins
import importlib
import importlib.machinery
import importlib.util
import os
import random
import runpy
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.source.positions import Positions, run_user_code
from gradtrace_cli.targets.kinds import Target, TargetKind, is_notebook


def run_main(target: Target, positions: Positions) -> dict[str, Any]:
    """Runs a file, a notebook or a module as the main program. Gives its variables."""
    if target.kind is TargetKind.MODULE:
        return run_module(target.where, positions)
    return run_file(new_module("__main__", target.where), positions)


@contextmanager
def working_in(folder: str) -> Iterator[None]:
    """A script may change folder, and the paths on the command line still start from where it was typed."""
    before = folder
    with suppress(OSError):  # the script may have removed the folder that it is in
        before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            os.chdir(before)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def folder_of(path: str) -> str:
    return os.path.dirname(os.path.realpath(path))


def new_module(name: str, path: str) -> ModuleType:
    module = ModuleType(name)
    module.__file__ = os.path.abspath(path)
    module.__loader__ = importlib.machinery.SourceFileLoader(name, module.__file__)
    vars(module).update(__builtins__=builtins, __cached__=None)
    return module


def run_file(module: ModuleType, positions: Positions) -> dict[str, Any]:
    path = str(module.__file__)
    positions.adopt(path)
    sys.modules[module.__name__] = module
    if is_notebook(path):
        from gradtrace_cli.targets.notebook import run_notebook  # IPython is an optional dependency

        run_notebook(module, path)
        return vars(module)
    # From bytes, so that a BOM or a coding line is honoured.
    code = run_user_code(compile, Path(path).read_bytes(), path, "exec", dont_inherit=True)
    run_user_code(exec, code, vars(module))
    return vars(module)


def wait_for_threads(older: Collection[threading.Thread]) -> None:
    """Python does not end while a thread that the script started is at work."""
    for thread in threading.enumerate():
        # The threads of pools and libraries wait to be told that Python is ending, so they would never finish.
        scripts_own = type(thread).__module__ in ("threading", "__main__") and "PoolExecutor" not in thread.name
        if scripts_own and thread not in older and not thread.daemon:
            thread.join()


def run_module(name: str, positions: Positions) -> dict[str, Any]:
    spec = find_module(name, positions)
    if spec.submodule_search_locations is not None:
        find_module(f"{name}.__main__", positions)
    return run_user_code(runpy.run_module, name, run_name="__main__", alter_sys=True)


def find_module(name: str, positions: Positions) -> importlib.machinery.ModuleSpec:
    """Its package counts as the user's code, even if it is installed."""
    missing = GradtraceError(f"There is no module '{name}'. Run from the folder that holds it, or install it.")
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts):
        raise missing
    for end in range(1, len(parts) + 1):
        try:
            spec = run_user_code(importlib.util.find_spec, ".".join(parts[:end]))
        except ModuleNotFoundError as error:
            if not name.startswith(error.name or "?"):  # the package's own import failed
                raise
            spec = None
        if spec is None:
            raise missing
        if end == 1:
            for path in spec.submodule_search_locations or filter(None, [spec.origin]):
                positions.adopt(path)
    assert spec is not None
    return spec


def import_file(path: str, positions: Positions) -> dict[str, Any]:
    """Under its own name, so that its `if __name__ == "__main__":` block does not run."""
    packages: list[str] = []
    folder = Path(os.path.realpath(path)).parent
    while (folder / "__init__.py").is_file():
        packages.insert(0, folder.name)
        folder = folder.parent
    stem = Path(path).stem
    if packages:  # for relative imports
        sys.path.insert(1, str(folder))
    name = ".".join([*packages, stem])
    module = new_module(name if name not in sys.modules else f"{name}_target", path)
    module.__package__ = ".".join(packages)
    return run_file(module, positions)
