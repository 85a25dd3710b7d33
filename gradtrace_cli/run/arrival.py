"""Runs something in each Python that `multiprocessing` starts, before that imports the script."""

from __future__ import annotations

import multiprocessing.spawn
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gradtrace_cli.targets import module_path


class _OnArrival:
    """Unpickling this makes the call. The call is pickled apart, so that its imports come once the path is safe."""

    def __init__(self, folder: str, call: Callable[[], object]) -> None:
        self._arguments = folder, pickle.dumps(call)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _arrive, self._arguments


def _arrive(folder: str, call: bytes) -> None:
    with module_path.ours():
        module_path.drop_working_folder()
        pickle.loads(call)()
    module_path.give_to_script(folder)


def run_in_new_children(cleanup: ExitStack, folder: str, make_call: Callable[[], Callable[[], object]]) -> None:
    """`folder` is the script's. `make_call` is asked once for each process, in the order in which they start."""
    original = multiprocessing.spawn.get_preparation_data

    def with_call(name: str) -> dict[str, Any]:
        data = original(name)
        return {**data, f"gradtrace {len(data)}": _OnArrival(folder, make_call())}

    multiprocessing.spawn.get_preparation_data = with_call
    cleanup.callback(setattr, multiprocessing.spawn, "get_preparation_data", original)
