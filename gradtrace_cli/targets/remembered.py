"""The target last used in each folder. It is kept in the user's cache, never in the folder itself."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import platformdirs

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.files import written_whole
from gradtrace_cli.targets.options import Invocation


def _file() -> Path:
    folder = hashlib.sha256(os.fsencode(os.getcwd())).hexdigest()[:24]
    return platformdirs.user_cache_path("gradtrace") / "targets" / f"{folder}.json"


def remember(invocation: Invocation) -> None:
    with suppress(OSError, GradtraceError):  # a read-only home is no reason to fail
        _file().parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # script arguments can hold secrets
        with written_whole(_file()) as partial:
            partial.write_text(json.dumps(asdict(invocation)))


def default_target(given: Invocation) -> tuple[Invocation, str]:
    """The target when none is named, with a sentence that says which and why. `given` has the other parts."""
    named = os.environ.get("GRADTRACE_TARGET", "").strip()
    if named:
        found = replace(given, target=named.removeprefix("-m ").strip(), is_module=named.startswith("-m "))
        return found, f"Using {found}, from GRADTRACE_TARGET."
    with suppress(OSError, ValueError, TypeError):
        last = Invocation(**json.loads(_file().read_text()))
        found = replace(
            last,
            arguments=given.arguments or last.arguments,
            inputs=given.inputs or last.inputs,
            weights=given.weights or last.weights,
        )
        return found, f"Using {command_line(found)}, the target last used in this folder."
    if Path("model.py").is_file():
        return replace(given, target="model.py"), "Using ./model.py."
    raise GradtraceError("There is no target. Name a script or a model file, as in `gradtrace leaves train.py`.")


def command_line(invocation: Invocation, options: Sequence[str] = ()) -> str:
    words = ["-m", invocation.target] if invocation.is_module else [invocation.target]
    words += [word for spec in invocation.inputs for word in ("--input", spec)]
    if invocation.weights:
        words += ["--weights", invocation.weights]
    arguments = ["--", *invocation.arguments] if invocation.arguments else []
    return shlex.join([*words, *options, *arguments])
