"""What a command wants of a run. It needs no torch, so it can be made and checked before that is imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.findings.why import Why
from gradtrace_cli.names.spelling import Purpose
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.targets.watched_runs import WatchedRun


@dataclass
class Plan:
    options: RunOptions
    sources: Sequence[str] = ()  # the names whose gradient is asked for
    checker: Checker | None = None
    why: Why | None = None
    stops_before_backward: bool = False  # at call number `options.step`, to answer a question
    has_seen_enough: Callable[[Checker], bool] = lambda checker: False  # asked after each call
    watched: WatchedRun | None = None  # the run of `watch` whose alert this one is meant to show
    in_users_program: bool = False  # the API: there is no --to, and nothing can be stopped
    stays: bool = False  # the shell: many questions follow the stop, and the program may then go on
    keep_graph: bool = False
    thorough: bool = True  # the costly probes are installed too
    detailed: bool = False  # so are those that `split` and `memory` need

    def requested_names(self) -> list[tuple[str, Purpose]]:
        names = [(name, Purpose.DIFFERENTIATE) for name in self.sources]
        if self.stops_before_backward:
            names += [(edit.tensor, Purpose.DIFFERENTIATE) for edit in self.options.edits]
        if not self.in_users_program:
            names += [(name, Purpose.HOLD) for name in self.options.to or ["loss"]]
        if self.why is not None:
            names.append((self.why.name, Purpose.FOLLOW))
        return names
