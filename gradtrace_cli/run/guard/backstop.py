"""A lesser guard, for systems that have none: it refuses a write from Python that has got round the stand-ins.

That takes a file function which a library put away before they were in place. Native code is not seen.
"""

from __future__ import annotations

import os
import sys
from stat import S_ISREG
from typing import Any

from gradtrace_cli.run.guard.changes import WRITING
from gradtrace_cli.run.guard.refusals import ADVICE, refuse
from gradtrace_cli.run.guard.view import View

# Python's audit events, each with the positions of the paths that it changes.
_CHANGES = {
    **dict.fromkeys(("open", "os.chmod", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.utime"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}


def refuse_undiverted_writes(view: View) -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event not in _CHANGES or (event == "open" and not args[2] & (WRITING | os.O_CREAT)):
            return
        if sys._getframe().f_back.f_globals.get("__package__") == __package__:  # type: ignore[union-attr]
            return
        for name in (os.fsdecode(args[at]) for at in _CHANGES[event] if not isinstance(args[at], int)):
            place = view.locate(name)
            is_device = event == "open" and place.mode and not S_ISREG(place.mode)
            if not place.is_through and not is_device:
                raise refuse(view.journal, f"A write to {name} could not be diverted, and was refused. {ADVICE}")

    sys.addaudithook(audit)
