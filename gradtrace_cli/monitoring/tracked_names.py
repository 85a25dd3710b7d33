"""Reads the names of `--track`. It does without torch, so that a bad one is refused at once."""

from __future__ import annotations

from collections.abc import Iterable

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.names.spelling import Variable, parse_name


def tracked_variables(names: Iterable[str]) -> list[Variable]:
    variables = []
    for name in names:
        spelling = parse_name(name)
        if spelling.variable is None or spelling.stem != spelling.text:
            raise GradtraceError(
                f"--track takes a variable, such as reward, stats.kl or 'info[\"return\"]', but got '{name}'."
            )
        variables.append(spelling.variable)
    return variables
