"""Runs a script to its end under a watcher. It is the user's own run, so nothing is diverted or switched off."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from msgspec.structs import replace

from gradtrace_cli.model.errors import Ending, GradtraceError, Outcome, ScriptExitError
from gradtrace_cli.model.history import Alert, History
from gradtrace_cli.monitoring.rerun_notes import RerunNotes
from gradtrace_cli.monitoring.starting_files import StartWatcher
from gradtrace_cli.monitoring.watcher import Setup, Watcher
from gradtrace_cli.report.text import plural
from gradtrace_cli.run.child import Host
from gradtrace_cli.run.program import End, Program, launchers_rank
from gradtrace_cli.targets.kinds import Target
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.targets.tracebacks import crash_of, describe_exit, place_of
from gradtrace_cli.torch_compat.patches import Patches

_SECONDS_FOR_OTHER_RANKS = 600.0  # torchrun ends them all when the first exits with alerts, and they may be saving
_STEPS_BETWEEN_LOOKS = 4  # for an alert to stop at
_SEED_BITS = 32  # all that NumPy and torch's CPU generator use


@dataclass
class Limits:
    """When to stop the script before its end."""

    steps: int | None = None
    until_alert: bool = False


class ScriptRun:
    """`watch`, inside the child."""

    def __init__(
        self, target: Target, options: RunOptions, limits: Limits, host: Host, report: Callable[[History], int]
    ) -> None:
        self._target, self._options, self._limits, self._host, self._report = target, options, limits, host, report
        self._seeds: dict[int, int] = {}  # by rank, those that were drawn here
        self._ranks_ending: Ending | None = None  # of the ranks that the script has spawned, which report by themselves
        self._looked_at = 0

    def run(self, setup: Setup) -> Outcome:
        """When this returns, Python ends as it would alone: exit handlers run, and open files are closed."""
        spawned = self._host.child.rank
        self._positions, self._program = setup.positions, Program(self._target, self._host, setup.positions)
        setup.summary.seeds = [self.seed_of(launchers_rank()) if spawned is None else spawned.seed]
        with Patches() as patches:
            self._start = StartWatcher()
            patches.callback(self._start.finish)
            if not (launchers_rank() or (spawned and spawned.number)):
                setup.outlets = [*setup.outlets, RerunNotes(self._options, self._start.files)]
            self._watcher = Watcher(setup, self._between_steps)
            self._watcher.recorder.last_word = self._without_hopeless_rerun
            patches.callback(self._watcher.remove_hooks)
            self._program.prepare(self._options.invocation.arguments, self, patches)
            return self._conclude(self._program.run().error)

    def seed_of(self, rank: int) -> int:
        """Two runs with no seed differ, as they do under `python`, and so do their ranks."""
        if self._options.seeds:
            return self._options.seed_of(rank)
        if rank not in self._seeds:
            self._seeds[rank] = secrets.randbits(_SEED_BITS)
            whose = f"Rank {rank} is" if rank or int(os.environ.get("WORLD_SIZE", "1")) > 1 else "This run is"
            self._host.say(f"note: {whose} seeded with {self._seeds[rank]}. `--seed` repeats a run.")
        return self._seeds[rank]

    def at_hard_exit(self, end: End) -> NoReturn:
        self._host.leave(self._conclude(end.error))

    def after_ranks(self, ending: Ending) -> None:
        if ending.was_stopped:
            self._host.leave(ending)
        if ending.failure is not None:  # torch would raise here too
            self._ranks_ending = ending
            raise SystemExit(ending.code)
        self._ranks_ending = max(ending, self._ranks_ending or ending, key=lambda one: one.code)

    def _between_steps(self) -> None:
        if not self._host.child.is_this_process:
            return
        self._start.finish()
        recorder, limits = self._watcher.recorder, self._limits
        if limits.steps is not None:
            recorder.safely(recorder.count_steps_by_hand)
        if limits.steps is not None and recorder.steps >= limits.steps:
            self._stop(f"stopped by --steps {limits.steps}")
        if limits.until_alert and recorder.steps >= self._looked_at + _STEPS_BETWEEN_LOOKS:
            self._looked_at = recorder.steps
            if recorder.safely(recorder.stops_for_alert):
                self._stop("stopped by --until-alert")

    def _stop(self, ending: str) -> NoReturn:
        outcome = self._conclude(None, ending)
        self._host.leave(Ending(outcome, was_stopped=True) if isinstance(outcome, int) else outcome)

    def _conclude(self, error: BaseException | None, stopped: str = "") -> Outcome:
        recorder = self._watcher.recorder
        if recorder.exchange is not None and recorder.exchange.is_stop_asked():
            error = None  # the first rank has left a collective unanswered
        failure = None if error is None else self._failure_of(error)
        ending = stopped or ("finished" if error is None else "interrupted" if failure is error else "crashed")
        if ending == "crashed" and isinstance(failure, GradtraceError):
            recorder.history.summary.failure = _one_line(failure)
        history = self._watcher.stop(ending, _SECONDS_FOR_OTHER_RANKS if ending == "finished" else 5.0)
        try:
            with self._program.aside():
                code = self._report(history) if history.steps else 0
        except Exception as ours:  # the script's own `except Exception` must not get it
            return ours
        if self._ranks_ending is not None and self._ranks_ending.failure is not None:  # the rank has shown it
            return self._ranks_ending
        return failure or code or self._outcome_without_alerts(history)

    def _outcome_without_alerts(self, history: History) -> Outcome:
        recorder, calls, name = self._watcher.recorder, self._watcher.observer.calls, self._options.invocation
        if recorder.has_failed:
            return GradtraceError(
                "Part of the run could not be watched or saved." if history.steps else "No step was watched."
            )
        if self._ranks_ending is not None and not history.steps:
            return self._ranks_ending
        if recorder.steps:  # if the history has none, the first rank has them
            return 0
        if calls:
            return GradtraceError(
                f"{name} made {plural(calls, 'backward call')}, but no optimizer stepped and no weight was changed in "
                "place. `gradtrace check` looks for the reason."
            )
        if self._host.child.rank is not None:  # it was spawned for other work than training
            return 0
        return GradtraceError(
            f"{name} made no backward call and no optimizer step in this process, so there was nothing to watch. If it "
            "trains in others, start them with torch.multiprocessing.spawn or `torchrun -m gradtrace_cli watch`."
        )

    def _failure_of(self, error: BaseException) -> BaseException:
        if isinstance(error, (KeyboardInterrupt, GradtraceError)):
            return error
        if not isinstance(error, SystemExit):
            return crash_of(error, self._positions)
        code = error.code % 256 if isinstance(error.code, int) else 1  # as Python and the system make it
        message = f"{self._options.invocation} {describe_exit(error)}."
        return ScriptExitError(message, *place_of(error, self._positions), code=code or 1)

    def _without_hopeless_rerun(self, alerts: list[Alert]) -> list[Alert]:
        """A command that would show another step is worse than none."""
        reason = self._start.files.why_gone() if alerts else None
        if reason is None:
            return alerts
        instead = f"No command can show that step again, as the script would not start as it did: {reason}."
        return [replace(alert, fix=f"{alert.fix.partition('To see that step')[0]}{instead}") for alert in alerts]


def _one_line(failure: GradtraceError) -> str:
    words = str(failure).partition("\n")[0].rstrip(".")
    return f"{words} ({os.path.basename(failure.file)}:{failure.line})." if failure.file else f"{words}."
