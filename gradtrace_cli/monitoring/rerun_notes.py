"""Keeps what the commands that alerts suggest will need, in the user's cache."""

from __future__ import annotations

import math
import os
import re

from gradtrace_cli.model.history import Alert, History
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.targets.watched_runs import StartingFiles, WatchedRun, keep_watched, stamp_of


class RerunNotes:
    """It is an outlet, so that they are there if the run is killed."""

    name = "what a rerun needs"

    def __init__(self, options: RunOptions, files: StartingFiles) -> None:
        self._options, self._files = options, files
        self._script = stamp_of(options.invocation.target)
        self._folder = os.getcwd()
        self._losses: dict[int, float | None] = {}

    def write(self, history: History, news: History) -> None:
        alerts, before = history.summary.alerts, len(self._losses)
        calls = {call for alert in alerts for call in _calls_in(alert)}.difference(self._losses)
        for step in history.steps if calls else ():
            if step.call in calls and step.call_loss is not None:
                self._losses[step.call] = step.call_loss if math.isfinite(step.call_loss) else None
        if len(self._losses) > before:
            run = WatchedRun(history.summary.seeds, self._script, self._files, self._losses)
            keep_watched(self._folder, self._options.invocation, run)

    close = write


def _calls_in(alert: Alert) -> list[int]:
    """The one that its command names may be that of its peak."""
    return [*map(int, re.findall(r" --steps? (\d+)", alert.fix)[:1]), *filter(None, [alert.call])]
