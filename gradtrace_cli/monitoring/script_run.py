"""Runs a script to its end under a watcher, as `python` would run it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import NoReturn

import torch

from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.model.history import History
from gradtrace_cli.monitoring.watcher import Setup, Watcher
from gradtrace_cli.report.text import plural
from gradtrace_cli.run.spawning import Spawning
from gradtrace_cli.run.stopping import Stop, Stopper
from gradtrace_cli.source.positions import run_user_code
from gradtrace_cli.targets import script
from gradtrace_cli.targets.kinds import Kind, Target
from gradtrace_cli.targets.options import Host, Outcome, RunOptions
from gradtrace_cli.targets.tracebacks import users_traceback
from gradtrace_cli.torch_compat.patches import Patches

_SECONDS_FOR_OTHER_RANKS = 600.0  # torchrun ends them all when the first exits with alerts, and they may be saving
_STEPS_BETWEEN_LOOKS = 4  # for an alert to stop at


@dataclass
class Limits:
    steps: int | None = None
    until_alert: bool = False


class ScriptRun:
    def __init__(
        self, target: Target, options: RunOptions, limits: Limits, host: Host, report: Callable[[History], int]
    ) -> None:
        self._target, self._options, self._limits, self._host, self._report = target, options, limits, host, report
        self._process, self._first_folder = os.getpid(), os.getcwd()
        self._outcome: Outcome | None = None
        self._ranks_code: int | None = None  # of the ranks that the script has spawned, which report by themselves
        self._looked_at = 0
        leave = host.leave
        self._stopper = Stopper(None if leave is None else lambda: leave(self._outcome or 0))

    def run(self, setup: Setup) -> int:
        target, seed = self._target, self._options.seed
        # Ranks that share a seed would draw the same data, which they do not when the script runs alone.
        has_other_ranks = int(os.environ.get("WORLD_SIZE", "1")) > 1 or self._host.spawned is not None
        if seed or not has_other_ranks:
            script.seed_generators(seed)
        folder = script.folder_of(target.where) if target.kind is Kind.SCRIPT else os.getcwd()
        program = script.as_program(target.where, self._options.invocation.arguments, folder)
        with program, redirect_stdout(sys.stderr), torch.enable_grad(), Patches() as patches:
            self._watcher = Watcher(setup, self._stop_if_due if self._limits != Limits() else lambda: None)
            patches.callback(self._watcher.remove_hooks)
            patches.callback(self._stopper.disarm)
            patches.wrap(os, "_exit", self._exit_at_once)
            Spawning(self._host, None, self._ranks_ended).install(patches)
            error = self._run_script(setup)
            if os.getpid() != self._process:  # a child that the script has forked ends as it would alone
                raise SystemExit(0) if error is None else error
            if self._outcome is None:
                self._conclude(error)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome or 0

    def _run_script(self, setup: Setup) -> BaseException | None:
        """Gives what ended it, unless it ended well."""
        older_threads = threading.enumerate()
        try:
            try:
                if self._host.spawned is not None:
                    run_user_code(self._host.spawned.work)
                else:
                    script.run_main(self._target, setup.positions)
            except SystemExit as ended:
                if ended.code:
                    raise
            script.wait_for_threads(older_threads)
        except BaseException as error:
            return error
        return None

    def _stop_if_due(self) -> None:
        if os.getpid() != self._process:
            return
        self._stopper.check()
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
        """The report comes first, since a script that is being stopped is not allowed to write."""
        self._conclude(None, ending)
        self._stopper.stop()

    def _exit_at_once(self, original: Callable[[int], NoReturn], code: int) -> NoReturn:
        """os._exit would take the report with it."""
        if os.getpid() != self._process:
            original(code)
        if self._outcome is None:
            self._conclude(SystemExit(code) if code else None)
        if self._host.leave is not None:
            self._host.leave(self._outcome or 0)
        raise Stop

    def _ranks_ended(self, code: int) -> None:
        self._ranks_code = max(code, self._ranks_code or 0)
        if code >= TargetError.exit_code:
            raise SystemExit(code)

    def _conclude(self, error: BaseException | None, stopped: str = "") -> None:
        recorder = self._watcher.recorder
        if recorder.exchange is not None and recorder.exchange.is_stop_asked():
            error = None  # the first rank has left a collective unanswered
        failure = None if error is None else self._failure_of(error)
        ending = stopped or ("finished" if error is None else "interrupted" if failure is error else "crashed")
        history = self._watcher.stop(ending, _SECONDS_FOR_OTHER_RANKS if ending == "finished" else 5.0)
        try:
            with script.working_in(self._first_folder):
                if history.steps:
                    code = self._report(history)
                    self._outcome = failure or code or (GradtraceError.exit_code if recorder.has_failed else 0)
                elif self._ranks_code is not None:
                    self._outcome = self._ranks_code or failure or 0
                elif recorder.steps and not recorder.has_failed:  # the first rank has them
                    self._outcome = failure or 0
                else:
                    self._outcome = failure or self._saw_no_step()
        except Exception as ours:  # the script's own `except Exception` must not get it
            self._outcome = ours

    def _failure_of(self, error: BaseException) -> BaseException:
        if isinstance(error, (KeyboardInterrupt, GradtraceError)):
            return error
        if not isinstance(error, SystemExit):
            return TargetError(users_traceback(error))
        how = f"with status {error.code}" if isinstance(error.code, int) else f'saying "{error.code}"'
        return TargetError(f"{self._options.invocation} exited {how}.")

    def _saw_no_step(self) -> GradtraceError:
        calls, name = self._watcher.observer.calls, self._options.invocation
        if self._watcher.recorder.has_failed:
            return GradtraceError("No step was watched.")
        if calls:
            return GradtraceError(
                f"{name} made {plural(calls, 'backward call')}, but no optimizer stepped and no weight was changed in "
                "place. `gradtrace check` looks for the reason."
            )
        return GradtraceError(
            f"{name} made no backward call and no optimizer step in this process, so there was nothing to watch. If it "
            "trains in others, start them with torch.multiprocessing.spawn or `torchrun -m gradtrace_cli watch`."
        )
