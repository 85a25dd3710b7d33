"""Where a command's result can go."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Sequence
from typing import Any, TextIO

from gradtrace_cli.model.errors import Failure, GradtraceError
from gradtrace_cli.model.reporting import Stdout
from gradtrace_cli.report.base import SCHEMA


class RealStdout:
    """The standard output of the process that the user started."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.is_terminal, self.encoding = stream.isatty(), stream.encoding or "utf-8"

    def write(self, text: str, encoding: str | None = None) -> None:
        if isinstance(self._stream, io.TextIOWrapper):
            self._stream.reconfigure(encoding=encoding or self.encoding, errors="replace")
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # or Python tries again as it exits
            if not isinstance(error, BrokenPipeError):  # as under `| head`, where the exit code is still the answer
                raise GradtraceError(f"Cannot write the result: {error.strerror}.") from error


class Collected:
    """Keeps the result, as for the shell's `> FILE`."""

    is_terminal, encoding = False, "utf-8"

    def __init__(self) -> None:
        self.text = ""

    def write(self, text: str, encoding: str | None = None) -> None:
        self.text += text


class OneJsonObject:
    """Holds a result back until the command has ended, since a failure or a remark may yet be added to it."""

    def __init__(self, stdout: Stdout) -> None:
        self.is_terminal, self.encoding = stdout.is_terminal, stdout.encoding
        self._stdout, self._result = stdout, ""

    def write(self, text: str, encoding: str | None = None) -> None:
        self._result = text

    def release(self, failure: Failure | None, remarks: Sequence[str]) -> None:
        text, self._result = self._result, ""
        if failure is not None or (text and remarks):
            result: dict[str, Any] = json.loads(text) if text else {"schema": SCHEMA, "edits": [], "remarks": []}
            result["remarks"] += remarks
            text = json.dumps(result | ({"error": failure._asdict()} if failure else {})) + "\n"
        if text:
            self._stdout.write(text)
