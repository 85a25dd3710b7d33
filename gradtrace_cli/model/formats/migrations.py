"""Brings what an older release stored up to date, once, as it is loaded."""

from __future__ import annotations

import shlex

from gradtrace_cli.model.history import History
from gradtrace_cli.model.trace import Trace

# The kinds of finding that there were before a trace said which it had been checked for.
_FIRST_KINDS = "frozen cut zero unused nonfinite not_leaf not_optimized inplace freed_graph growing_graph"


def migrate_trace(trace: Trace) -> None:
    trace.about.setdefault("checked", _FIRST_KINDS)


def migrate_history(history: History, version: int) -> None:
    if version == 2:
        history.summary.seeds = _seeds_in(history.summary.command)


def _seeds_in(command: str) -> list[int]:
    """Format 2 had a seed only in its command. Without one there, it does not say whether the run was seeded."""
    words = shlex.split(command)
    options = words[: words.index("--")] if "--" in words else words
    if "--seed" not in options[:-1]:
        return []
    seed = options[options.index("--seed") + 1]
    return [int(seed)] if seed.isdecimal() else []
