"""What every process of a run must know in order to divert in the same way."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

VARIABLE = "GRADTRACE_DIVERSION"  # carries the settings to a Python that the script starts
SHORT_TEMP, LARGE_TEMP = "/tmp", "/var/tmp"


class Settings(NamedTuple):
    """Where a run diverts to, and what it lets through. The paths are absolute, with their links resolved."""

    scratch: str
    temp: str  # where temporary files go; it is in the scratch folder, or is a link to there
    users_temp: str  # what the script is told is the temp folder
    through: list[str]  # the folders that are written for real: caches, and those of --write-to
    is_guarded: bool  # the system refuses writes anywhere else
    allows_programs: bool
    variables: dict[str, str | None]  # the user's own values of the environment variables that programs get altered

    @property
    def copies(self) -> str:
        """What the script writes to /a/b is at /a/b below this folder."""
        return os.path.join(self.scratch, "files")

    @property
    def boot(self) -> str:
        """The folder with the `sitecustomize` that diverts a new Python."""
        return os.path.join(self.scratch, "boot")

    def as_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> Settings:
        return cls(*json.loads(text))
