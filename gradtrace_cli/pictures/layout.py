"""Runs Graphviz in a child process, under limits of time and memory."""

from __future__ import annotations

import importlib.util
import marshal
import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.pictures import engine
from gradtrace_cli.pictures.options import PictureOptions

_ADVICE = "Draw less, with --depth, --focus or --from and without --full, or write a .html page and open modules there."

# Found now, before a script can put its own folder first on sys.path. The child sees no other folder of packages.
_SPEC = importlib.util.find_spec("pygraphviz")
PACKAGE_FOLDERS = [str(Path(_SPEC.origin).parent.parent)] if _SPEC and _SPEC.origin else []


class LayoutError(GradtraceError):
    """The error when Graphviz gives no drawing. The DOT text is still good."""


def lay_out(sources: Sequence[str], suffix: str, options: PictureOptions) -> list[bytes]:
    seconds, megabytes = options.layout_seconds, options.layout_megabytes
    job = marshal.dumps((list(sources), suffix, math.ceil(seconds) + 1, megabytes, PACKAGE_FOLDERS))
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", engine.__file__], input=job, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise LayoutError(f"The layout took more than {seconds:g} s (--layout-seconds). {_ADVICE}") from None
    except OSError as error:
        raise LayoutError(f"The layout process could not start: {error.strerror or error}.") from error
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
        raise LayoutError(
            f"The layout failed ({said[-1][:200]}). It may need more than {megabytes:,} MB (--layout-memory). {_ADVICE}"
        )
    drawings: list[bytes] = marshal.loads(done.stdout)
    return drawings
