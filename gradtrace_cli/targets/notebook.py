"""Runs a notebook's cells in order, as Jupyter would, but in this process and with no display."""

from __future__ import annotations
import __future__

import ast
import asyncio
import atexit
import inspect
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from types import ModuleType
from typing import Any, NoReturn

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from gradtrace_cli.source.cells import CellSources
from gradtrace_cli.source.positions import run_user_code
from gradtrace_cli.targets.cells import read_cells


class _Headless(InteractiveShell):
    """What the cells get from `get_ipython()`. It runs their magics."""

    system = InteractiveShell.system_raw  # `!` starts its program as a script would, and not on a terminal of its own

    def enable_gui(self, gui: Any = None) -> None:
        """There is no window to keep alive."""

    def enable_matplotlib(self, gui: Any = None) -> tuple[None, str]:
        return None, "agg"

    def init_virtualenv(self) -> None:
        """IPython would put another environment's packages before those that are already imported."""

    def showtraceback(self, *args: Any, **kwargs: Any) -> NoReturn:
        """%run would print whatever was raised, and go on: the script's error, or gradtrace's signal to stop."""
        raise

    def ask_exit(self) -> NoReturn:
        raise SystemExit


def run_notebook(module: ModuleType, path: str) -> None:
    cells, sources = read_cells(path), CellSources()
    if module.__name__ == "__main__":
        del module.__file__, module.__loader__  # code tells by their absence that it is in a notebook
    os.chdir(os.path.dirname(os.path.abspath(path)))  # where Jupyter starts a kernel
    os.environ.setdefault("MPLBACKEND", "agg")  # or plt.show() would wait for its window to be closed
    with _kernel(module) as shell, closing(asyncio.new_event_loop()) as loop:
        # Whether a name can yet be bound depends on the cells that have not run.
        for cell in cells:
            with suppress(SyntaxError):  # it is raised if the cell is reached
                sources.add(cell.file, cell.as_python(shell.input_transformer_manager.transform_cell))
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        for cell in cells:
            with suppress(Exception) if cell.may_raise else nullcontext(), _captured(module, cell.captured_as):
                # A magic without its %, such as `pip list`, can be told from a variable only now.
                source = cell.as_python(shell.transform_cell)
                sources.add(cell.file, source)
                code = run_user_code(compile, source, cell.file, "exec", flags, dont_inherit=True)
                flags |= code.co_flags & __future__.annotations.compiler_flag  # it holds for the later cells too
                result = run_user_code(eval, code, vars(module))
                if code.co_flags & inspect.CO_COROUTINE:
                    run_user_code(loop.run_until_complete, result)


@contextmanager
def _captured(module: ModuleType, variable: str | None) -> Iterator[None]:
    if variable is None:
        yield
        return
    with capture_output() as output:
        yield
    setattr(module, variable, output)


@contextmanager
def _kernel(module: ModuleType) -> Iterator[InteractiveShell]:
    """It leaves the user's own IPython history and settings alone."""
    with tempfile.TemporaryDirectory() as folder:
        config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"display_page": True}})
        shell = _Headless.instance(config=config, user_module=module, ipython_dir=folder)
    atexit.unregister(shell.atexit_operations)  # it empties the namespace, which is still to be read
    try:
        with shell.builtin_trap:
            yield shell
    finally:
        _Headless.clear_instance()
