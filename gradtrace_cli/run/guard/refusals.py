"""Tells a script that died because gradtrace refused a write from one that died of a fault of its own."""

from __future__ import annotations

import errno
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType

from gradtrace_cli.model.errors import RefusedWriteError
from gradtrace_cli.model.folders import INSTALLED_FOLDERS, OUR_FOLDER, is_in_a_package_folder
from gradtrace_cli.run.guard import real
from gradtrace_cli.run.guard.journal import Journal, Refusal
from gradtrace_cli.run.guard.view import View

ADVICE = "`--write-to DIR` lets the script write in that folder."
# Native code gives its reason only as text. sqlite has words of its own.
DENIED = (os.strerror(errno.EACCES), "os error 13", "readonly database", "unable to open database file")
_MISSING = (os.strerror(errno.ENOENT), "os error 2")
# An error from these is the one that the real disk would have given.
_FAITHFUL = [f"{__package__}.{name}" for name in ("os_calls", "changes", "view")]
_WORD = re.compile(r"""[^\s'"`,:;()\[\]<>=]+""")


class RefusedError(PermissionError):
    """What the script gets from a call that gradtrace does not allow."""


def is_users(frame: FrameType) -> bool:
    """The package that was run with -m is the user's even if it is installed."""
    file = frame.f_code.co_filename
    if file.startswith("<") or os.path.realpath(file).startswith(OUR_FOLDER):
        return False
    package = str(frame.f_globals.get("__package__") or "").partition(".")[0]
    if package and package == str(getattr(sys.modules["__main__"], "__package__", "")).partition(".")[0]:
        return True
    return not is_in_a_package_folder(file) and not os.path.realpath(file).startswith(INSTALLED_FOLDERS)


def refusal_at(message: str, frames: Iterable[tuple[FrameType, int]]) -> Refusal:
    """The frames come innermost first, each with its line."""
    for frame, line in frames:
        if is_users(frame):
            return Refusal(message, os.path.abspath(frame.f_code.co_filename), line)
    return Refusal(message, None, None)


def refusal_here(message: str) -> Refusal:
    return refusal_at(message, traceback.walk_stack(sys._getframe()))


def refuse(journal: Journal, message: str) -> RefusedError:
    """Gives the error to raise. It is written down too, since the script may catch it, or be in a loader's worker."""
    journal.add_refusal(refusal_here(message))
    return RefusedError(message)


def refusal_behind(error: BaseException, view: View, is_guarded: bool) -> RefusedWriteError | None:
    """None if the script would have died of this error by itself."""
    journal, causes = view.journal, list(_chain(error))
    journal.catch_up()
    if journal.refusals and any(isinstance(cause, (RefusedError, subprocess.CalledProcessError)) for cause in causes):
        return _as_error(journal.refusals[-1], error)
    for cause in causes:
        if (refusal := _refusal_in(cause, view, is_guarded)) is not None:
            journal.add_refusal(refusal)
            return _as_error(refusal, error)
    if journal.refusals and any(isinstance(cause, (OSError, SystemExit)) for cause in causes):
        stop = _as_error(journal.refusals[-1], error)  # it may miss a file that a program was to make
        stop.is_certain = False
        return stop
    return None


def _refusal_in(error: BaseException, view: View, is_guarded: bool) -> Refusal | None:
    frames, text = list(traceback.walk_tb(error.__traceback__))[::-1], _text_of(error)
    if is_guarded and _was_denied(error, text):
        return refusal_at(f"A write by native code or a program was refused, to protect your files. {ADVICE}", frames)
    is_from_python = bool(frames) and frames[0][0].f_globals.get("__name__") in _FAITHFUL
    if not is_from_python and (name := _missed_by_native_code(error, text, view)):
        return refusal_at(f"Native code or a program needs {name}, and cannot see what is diverted. {ADVICE}", frames)
    return None


def _as_error(refusal: Refusal, error: BaseException) -> RefusedWriteError:
    ending = "" if isinstance(error, RefusedError) else f"\nThe script then ended with {type(error).__name__}: {error}"
    return RefusedWriteError(f"{refusal}{ending}", refusal.file, refusal.line)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _text_of(error: BaseException) -> str:
    printed = (error.output, error.stderr) if isinstance(error, subprocess.CalledProcessError) else ()
    return " ".join([str(error), *(os.fsdecode(text) for text in printed if text)])


def _was_denied(error: BaseException, text: str) -> bool:
    """The guard gives the same error as a lack of permission, so the permissions of the files it names decide."""
    if not any(words in text for words in DENIED):
        return False
    named = getattr(error, "filename", None)
    if isinstance(named, (str, bytes)):
        return _is_permitted(os.fsdecode(named))
    return all(_is_permitted(word) for word in _WORD.findall(text) if os.path.isfile(word) and word[-3:] != ".py")


def _is_permitted(name: str) -> bool:
    path = os.path.abspath(name)
    while not real.access(path, os.F_OK) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return real.access(path, os.R_OK | os.W_OK)


def _missed_by_native_code(error: BaseException, text: str, view: View) -> str | None:
    """A name in the error that the script sees, or whose folder it sees, and that the real disk lacks."""
    if not isinstance(error, subprocess.CalledProcessError) and not any(words in text for words in _MISSING):
        return None
    for word in _WORD.findall(text):
        with suppress(OSError, ValueError):
            place = view.locate(word)
            if (place.mode and not real.access(word, os.F_OK)) or not real.access(
                os.path.dirname(word) or ".", os.F_OK
            ):
                return str(word)
    return None
