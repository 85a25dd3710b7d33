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
DENIED = os.strerror(errno.EACCES)  # native code and programs give their reason only as text
_MISSING = (os.strerror(errno.ENOENT), "os error 2")
# An error from these is the one that the real disk would have given.
_FAITHFUL = [f"{__package__}.{name}" for name in ("os_calls", "changes", "view")]
_PATH = re.compile(r"/|\w\.[a-z]\w*$")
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
    latest = journal.refusals[-1] if journal.refusals else None
    if latest is not None and any(_is_error_of(latest, cause) for cause in causes):
        return _as_error(latest, error)
    for cause in causes:
        if (refusal := _refusal_in(cause, view, is_guarded)) is not None:
            journal.add_refusal(refusal)
            stop = _as_error(refusal, error)
            stop.is_certain = not isinstance(cause, subprocess.CalledProcessError)
            return stop
    if latest is not None and any(map(_may_miss_a_file, causes)):  # which the refused program was to make
        stop = _as_error(latest, error)
        stop.is_certain = False
        return stop
    return None


def _frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def _is_error_of(refusal: Refusal, error: BaseException) -> bool:
    """It is the refusal itself, or the failure of the very program that was refused."""
    if isinstance(error, subprocess.CalledProcessError):
        return refusal_at(refusal.message, _frames_of(error)) == refusal
    return isinstance(error, RefusedError)


def _may_miss_a_file(error: BaseException) -> bool:
    is_of_that_type = isinstance(error, (FileNotFoundError, NotADirectoryError, SystemExit))
    return is_of_that_type or any(words in _text_of(error) for words in (*_MISSING, "does not exist"))


def _refusal_in(error: BaseException, view: View, is_guarded: bool) -> Refusal | None:
    frames, text = _frames_of(error), _text_of(error)
    raised_in = frames[0][0].f_globals.get("__name__") if frames else None
    if raised_in in _FAITHFUL:
        return None
    could_not_start = raised_in == "subprocess" and isinstance(error, OSError)  # and the guard never prevents that
    if is_guarded and not could_not_start and _was_denied(error, text):
        return refusal_at(f"A write by native code or a program was refused, to protect your files. {ADVICE}", frames)
    if (name := _missed_by_native_code(error, text, view)) is not None:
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
    """The guard gives the same error as a lack of permission, so the permissions of the files that it names decide."""
    if DENIED not in text:
        return False
    named = getattr(error, "filename", None)
    words = [os.fsdecode(named)] if isinstance(named, (str, bytes)) else _WORD.findall(text)
    paths = [
        word for word in words if (named or _PATH.search(word)) and os.path.isdir(os.path.dirname(word) or os.curdir)
    ]
    if not paths:  # then only the system's own number tells it from the words of, say, a web server
        return getattr(error, "errno", None) == errno.EACCES or "(os error 13)" in text
    return all(map(_is_permitted, paths))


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
            really_needed = word if place.mode else os.path.dirname(word) or os.curdir
            if not real.access(really_needed, os.F_OK):
                return str(word)
    return None
