"""The programs that a script starts. A Python is diverted too; any other has only the system's guard."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from gradtrace_cli.run.guard import real
from gradtrace_cli.run.guard.arguments import Argument
from gradtrace_cli.run.guard.journal import Refusal
from gradtrace_cli.run.guard.refusals import ADVICE, DENIED, is_users, refusal_here, refuse
from gradtrace_cli.run.guard.settings import VARIABLE, Settings
from gradtrace_cli.run.guard.stand_ins import Around, replace, replace_everywhere
from gradtrace_cli.run.guard.view import View

ALTERED_VARIABLES = ("TMPDIR", "PYTHONPATH", VARIABLE)

_STDERR, _FOLDER, _ENVIRONMENT = Argument(6, "stderr"), Argument(10, "cwd"), Argument(11, "env")
_STARTERS = ("execv", "execve", "posix_spawn", "posix_spawnp", "startfile", "forkpty", "spawnv", "spawnvp")
# These start a program for whoever calls them. Any other library that does so has its own reasons, such as a compiler.
_GO_BETWEENS = ("asyncio", "IPython", "os", "pexpect", "ptyprocess", "pty", "subprocess")
_SECONDS_FOR_LAST_WORDS = 0.2


class Programs:
    """Stands in for the functions that start a program."""

    def __init__(self, settings: Settings, view: View) -> None:
        self._settings, self._view = settings, view
        self._relays: list[threading.Thread] = []
        self._refusals: WeakKeyDictionary[Any, Refusal] = WeakKeyDictionary()  # for each program, should it be refused

    def install(self) -> None:
        for name, value in self._altered(os.environ).items():
            os.putenv(name, value)  # for native code; the script's own `os.environ` stays as it was
        replace(subprocess, {"Popen.__init__": self._start, "Popen.communicate": self._communicate})
        starters: dict[str, Around] = dict.fromkeys(_STARTERS, self._start_bare)
        replace_everywhere({os: starters | {"system": self._system}})

    def hear_last_words(self) -> None:
        """A program that has just ended may have said why."""
        for relay in self._relays[-1:]:
            relay.join(_SECONDS_FOR_LAST_WORDS)

    def _altered(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        paths = [self._settings.boot, *filter(None, [environment.get("PYTHONPATH")])]
        own = {name: environment.get(name) for name in ALTERED_VARIABLES}
        settings = self._settings._replace(
            variables={name: value and os.fsdecode(value) for name, value in own.items()}
        )
        python_path = os.pathsep.join(map(os.fsdecode, paths))
        return {"TMPDIR": settings.temp, "PYTHONPATH": python_path, VARIABLE: settings.as_text()}

    def _start(self, original: Callable[..., None], /, *given: Any, **kwargs: Any) -> None:
        args, is_scripts_own = list(given), self._check_is_allowed()
        environment = _ENVIRONMENT.value_in(args, kwargs)
        environment = os.environ if environment is None else environment
        _ENVIRONMENT.set_in(args, kwargs, {**environment, **self._altered(environment)})
        if (folder := _FOLDER.value_in(args, kwargs)) is not None:
            _FOLDER.set_in(args, kwargs, self._view.for_reading(os.fsdecode(folder)))
        stderr = _STDERR.value_in(args, kwargs)
        if not (is_scripts_own and self._settings.is_guarded):
            return original(*args, **kwargs)
        refusal = self._refusals[args[0]] = refusal_here(f"The program started here was not allowed to write. {ADVICE}")
        if stderr not in (None, subprocess.DEVNULL):
            return original(*args, **kwargs)
        # Only its own complaint tells that a program was refused, so that passes through here.
        reader, writer = os.pipe()
        relay = threading.Thread(target=self._relay, args=(reader, stderr is None, refusal), daemon=True)
        self._relays = [relay]
        relay.start()
        _STDERR.set_in(args, kwargs, writer)
        try:
            return original(*args, **kwargs)
        finally:
            os.close(writer)

    def _communicate(self, original: Callable[..., Any], process: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a script that captures what the program says."""
        printed = original(process, *args, **kwargs)
        said = printed[0] if printed[1] is None else printed[1]
        if process in self._refusals and process.returncode and said and DENIED in os.fsdecode(said):
            self._view.journal.add_refusal(self._refusals[process])
        return printed

    def _relay(self, reader: int, is_shown: bool, refusal: Refusal) -> None:
        was_denied, recent = False, b""
        with real.open_file(reader, "rb", buffering=0) as pipe:
            for text in iter(partial(pipe.read, 1 << 16), b""):
                recent = recent[-100:] + text  # a message may come in pieces
                if not was_denied and DENIED.encode() in recent:
                    was_denied = True
                    self._view.journal.add_refusal(refusal)
                while is_shown and text:
                    with suppress(BlockingIOError):
                        text = text[os.write(2, text) :]

    def _system(self, original: Callable[..., int], command: Any) -> int:
        code = subprocess.call(command, shell=True, close_fds=False)
        self.hear_last_words()
        if os.name == "nt":
            return code
        return code << 8 if code >= 0 else -code  # a wait status

    def _start_bare(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._check_is_allowed()
        return original(*args, **kwargs)

    def _check_is_allowed(self) -> bool:
        """Gives whether it is the script's own code that starts the program."""
        caller = _caller(sys._getframe())
        is_scripts_own = caller is not None and is_users(caller)
        if is_scripts_own and not self._settings.is_guarded and not self._settings.allows_programs:
            raise refuse(
                self._view.journal,
                "The script starts a program, and this system cannot keep a program from changing your files. "
                "`--allow-programs` lets it start, and still diverts the script's own writes.",
            )
        return is_scripts_own


def _caller(frame: FrameType | None) -> FrameType | None:
    while frame is not None and _is_go_between(frame):
        frame = frame.f_back
    return frame


def _is_go_between(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _GO_BETWEENS:
        return not is_users(frame)
    return frame.f_globals.get("__package__") == __package__
