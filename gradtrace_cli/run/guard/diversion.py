"""Puts the parts of the guard in place in one process, for good."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, ClassVar

from gradtrace_cli.model.errors import RefusedWriteError
from gradtrace_cli.run.guard import caches, landlock, trackers
from gradtrace_cli.run.guard.backstop import refuse_undiverted_writes
from gradtrace_cli.run.guard.changes import Changes
from gradtrace_cli.run.guard.databases import Databases
from gradtrace_cli.run.guard.journal import Journal
from gradtrace_cli.run.guard.native import NativeCalls
from gradtrace_cli.run.guard.os_calls import OsCalls
from gradtrace_cli.run.guard.programs import Programs
from gradtrace_cli.run.guard.refusals import refusal_behind
from gradtrace_cli.run.guard.settings import LARGE_TEMP, SHORT_TEMP, VARIABLE, Settings
from gradtrace_cli.run.guard.stand_ins import replace
from gradtrace_cli.run.guard.view import View

# Python runs this at start-up if its folder is on PYTHONPATH. It may be another Python, in which gradtrace is not
# installed, so the package is loaded from its place.
SITECUSTOMIZE = """\
import sys
if sys.version_info >= (3, 10):
    import importlib.util
    if "gradtrace_cli" not in sys.modules:
        spec = importlib.util.spec_from_file_location("gradtrace_cli", {package!r})
        sys.modules["gradtrace_cli"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["gradtrace_cli"])
    importlib.import_module("gradtrace_cli.run.guard.diversion").divert_new_python()
"""


class Diversion:
    """The diverting of this process."""

    active: ClassVar[Diversion | None] = None

    def __init__(self, settings: Settings) -> None:
        """Replaces Python's file functions at once, before a library can put one away. They let all through so far."""
        self.settings = settings
        self._view = View(settings, Journal(settings.scratch))
        self._changes, self._programs = Changes(settings, self._view), Programs(settings, self._view)
        OsCalls(self._view, self._changes).install()

    def start(self) -> None:
        settings, view, changes = self.settings, self._view, self._changes
        if view.is_diverting:  # a process may be told by its environment, and by the process that spawned it
            return
        sys.dont_write_bytecode = True
        tempfile.gettempdir()  # it finds the real one by writing to it, and then remembers it
        view.start_diverting()
        if not settings.is_guarded:
            refuse_undiverted_writes(view)
        NativeCalls(view, changes).install()
        Databases(view, changes).install()
        self._programs.install()
        replace(tempfile, {"_sanitize_params": self._in_our_temp, "mktemp": self._name_in_our_temp})
        replace(sys.modules["_imp"], {"create_dynamic": self._load_extension})
        caches.note_the_scripts_own(view)
        trackers.switch_off(view.journal, settings.temp)

    def watch_for_hopeless_rendezvous(self) -> None:
        # Imported here, as it needs psutil, which another Python that the script starts may lack.
        from gradtrace_cli.run.guard.rendezvous import refuse_hopeless_rendezvous

        refuse_hopeless_rendezvous(self._view)

    def refusal_behind(self, error: BaseException) -> RefusedWriteError | None:
        self._programs.hear_last_words()
        return refusal_behind(error, self._view, self.settings.is_guarded)

    def _in_our_temp(self, original: Callable[..., Any], prefix: Any, suffix: Any, folder: Any) -> Any:
        """A temporary file is often handed to a program or to native code, so it must really exist."""
        prefix, suffix, chosen, kind = original(prefix, suffix, folder)
        # multiprocessing names the folder for its sockets itself, and takes /tmp if the user's has a long path.
        is_in_temp = chosen in (self.settings.users_temp, SHORT_TEMP, LARGE_TEMP)
        if is_in_temp and (folder is None or not self._view.folder(chosen).is_through):
            chosen = self.settings.temp
        return prefix, suffix, chosen, kind

    def _name_in_our_temp(
        self, original: Callable[..., str], suffix: str = "", prefix: str = "tmp", dir: Any = None
    ) -> str:
        return original(suffix, prefix, self.settings.temp if dir is None else dir)

    def _load_extension(self, original: Callable[..., Any], spec: importlib.machinery.ModuleSpec, *args: Any) -> Any:
        path = self._view.for_reading(str(spec.origin))
        return original(spec if path == spec.origin else type(spec)(spec.name, spec.loader, origin=path), *args)


def prepare_to_divert(settings: Settings) -> Diversion:
    if Diversion.active is None:
        Diversion.active = Diversion(settings)
    return Diversion.active


def divert(settings: Settings) -> None:
    prepare_to_divert(settings).start()


def divert_and_guard(settings: Settings) -> None:
    """For the first process of a run. Those that it starts inherit the guard."""
    divert(settings)
    prepare_to_divert(settings).watch_for_hopeless_rendezvous()
    if settings.is_guarded:
        landlock.refuse_writes_outside([settings.scratch, *settings.through])


def divert_new_python() -> None:
    """Leaves the environment and the module path as the script meant them, and runs any other `sitecustomize`."""
    settings = Settings.from_text(os.environ[VARIABLE])
    for name, value in settings.variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    sys.path[:] = [folder for folder in sys.path if folder != settings.boot]
    tempfile.tempdir = settings.users_temp
    divert(settings)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])
