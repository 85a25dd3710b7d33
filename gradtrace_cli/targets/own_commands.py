"""A stored file holds no arguments or absolute paths. The whole command stays in the user's cache, under a key."""

from __future__ import annotations

import hmac
import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.files import written_whole
from gradtrace_cli.model.sharing import ARGUMENTS, shareable_command

WITHOUT_ARGUMENTS = f"The file does not hold the script's arguments. In a suggested command, put them for {ARGUMENTS}."


def keep_command(command: str) -> str:
    """Gives the key, or nothing if a file may hold the command as it is."""
    with suppress(OSError, GradtraceError):  # a read-only home is no reason to fail
        if shareable_command(command) != command:
            _folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            if not (_folder() / "salt").exists():  # without one, the key would let a weak password be guessed
                _write("salt", os.urandom(32))
            key = hmac.digest((_folder() / "salt").read_bytes(), os.fsencode(command), "sha256").hex()[:16]
            _write(key, os.fsencode(command))
            return key
    return ""


def own_command(key: str) -> str | None:
    """None on another machine."""
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]+", key):  # the file may be anyone's
            return os.fsdecode((_folder() / key).read_bytes())
    return None


def _folder() -> Path:
    return platformdirs.user_cache_path("gradtrace") / "commands"


def _write(name: str, content: bytes) -> None:
    with written_whole(_folder() / name) as partial:
        partial.write_bytes(content)
