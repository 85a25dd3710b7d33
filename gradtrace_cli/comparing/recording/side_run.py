"""Carries out one order, inside the child. It never returns: the child leaves once it has saved its recording."""

from __future__ import annotations

import os
import sys
import time
import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn

from gradtrace_cli.comparing.orders import Order
from gradtrace_cli.comparing.recording.bare_models import run_bare_model
from gradtrace_cli.comparing.recording.launching import launch
from gradtrace_cli.comparing.recording.observer import Observer
from gradtrace_cli.comparing.recording.regions import Regions
from gradtrace_cli.comparing.recording.roles import Follower
from gradtrace_cli.comparing.recording.state import RunState
from gradtrace_cli.comparing.recording.stepping import Stepping
from gradtrace_cli.comparing.records import Crash, save_recording
from gradtrace_cli.loop.hooks import subscribe
from gradtrace_cli.model.errors import Ending, GradtraceError, TargetError
from gradtrace_cli.run.child import Host
from gradtrace_cli.run.children import watch_children
from gradtrace_cli.run.program import End, Program
from gradtrace_cli.source.positions import OURS, Positions
from gradtrace_cli.targets import script
from gradtrace_cli.targets.kinds import TargetKind
from gradtrace_cli.targets.model_objects import only_model
from gradtrace_cli.targets.tracebacks import crash_of, describe_exit, place_of
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import AUTOGRAD, TRACING, remove_mode

_SECONDS_BETWEEN_LINES = 5.0  # of progress
_PASSING_ON = ("run", "__torch_function__", "attend")  # the functions that make a call for the script


class SideRun:
    """One run of a side, or one rank of it."""

    def __init__(self, order: Order, host: Host) -> None:
        self._order, self._host, self._positions = order, host, Positions()
        self._program = Program(order.side.target, host, self._positions)
        self._last_said = time.monotonic()
        AUTOGRAD.require()
        TRACING.require()
        self._state = RunState(order, self._positions)
        self._stepping = Stepping(self._state, self._at_step_end, self._leave)

    def run(self) -> NoReturn:
        order, child = self._order, self._host.child
        with Patches() as patches:
            try:
                if order.purpose:
                    _silence(patches)
                if order.side.ranks and child.rank is None:
                    self._host.leave(launch(order.side.ranks, self._host))
                watch_children(patches, child, self._program.folder)
                self._run_target(patches)
            except Exception as error:
                self._leave(error)

    def seed_of(self, rank: int) -> int:
        return self._order.side.options.seed_of(rank)

    def at_hard_exit(self, end: End) -> NoReturn:
        self._at_end(end)

    def after_ranks(self, ending: Ending) -> None:
        if ending != Ending(0):  # they have made the recordings
            self._host.leave(ending)

    def _run_target(self, patches: Patches) -> NoReturn:
        side, state, rank = self._order.side, self._state, self._host.child.rank
        if side.ranks and rank is not None:
            state.recording.rank, state.recording.ranks = rank.number, side.ranks
            script.seed_generators(self.seed_of(rank.number))
        self._watch(patches)
        self._program.prepare(side.options.invocation.arguments, self, patches)
        if side.target.kind not in (TargetKind.SCRIPT, TargetKind.MODULE):
            self._at_end(self._program.attempt(lambda: run_bare_model(side.target, {}, state)))
        whole_script = side.ranks is not None
        end = self._program.attempt(self._run_script) if whole_script else self._program.run()
        if end.error is None and not state.weights.tensors and rank is None:
            model = only_model(str(side.options.invocation.target), end.variables)
            if model is not None:
                state.recording.remarks.append(f"{model.where} runs no model, so its model {model.name} was run.")
                end = self._program.attempt(lambda: run_bare_model(model, end.variables, state))
        self._at_end(end)

    def _run_script(self) -> dict[str, Any]:
        return script.run_main(self._order.side.target, self._positions)

    def _watch(self, patches: Patches) -> None:
        state, stepping = self._state, self._stepping
        observer = Observer(state, stepping)

        def in_backward() -> AbstractContextManager[object]:
            """torch takes a mode off while that handles a call, as it does `backward`."""
            return observer if state.plainer.wide is not None or state.draws.was_given else nullcontext()

        stepping.in_backward = in_backward
        subscribe(patches, stepping)
        state.plainer.install(patches, state.own_work)
        Regions(state, stepping, observer).install(patches)
        if hasattr(os, "register_at_fork"):  # a loader's worker only prepares data
            os.register_at_fork(after_in_child=lambda: setattr(state, "is_paused", True))
        observer.__enter__()  # type: ignore[no-untyped-call]
        patches.callback(remove_mode, observer)

    def _at_step_end(self, is_last: bool) -> None:
        order, done = self._order, len(self._state.recording.steps)
        if is_last or done >= order.steps:
            self._leave(None)
        if time.monotonic() - self._last_said > _SECONDS_BETWEEN_LINES and not self._state.recording.rank:
            self._last_said = time.monotonic()
            self._host.say(f"  {order.side.name} has made step {done} of {order.steps}.")

    def _at_end(self, end: End) -> NoReturn:
        error = end.error
        if error is None:
            self._state.is_paused = False
            self._stepping.end_run()
            self._leave(None)
        if isinstance(error, (GradtraceError, KeyboardInterrupt)) or _is_ours(error, self._positions):
            self._leave(error)
        if isinstance(error, SystemExit):
            self._leave(TargetError(f"It {describe_exit(error)}.", *place_of(error, self._positions)))
        self._leave(self._host.child.refusal_behind(error) or crash_of(error, self._positions))

    def _leave(self, error: BaseException | None) -> NoReturn:
        """An error of the script's goes to the parent, which names the side."""
        with self._program.aside():
            if error is not None and not isinstance(error, GradtraceError):
                self._host.leave(error)
            state, child = self._state, self._host.child
            state.is_paused, recording = True, state.recording
            if error is None and isinstance(state.role, Follower):
                error = state.role.unknown_map()
            if error is not None:
                recording.crash = Crash(error.kind, str(error), error.file, error.line, error.traceback)
                recording.rank = recording.rank if child.rank is None else child.rank.number
            elif child.rank is not None and not recording.steps and not self._order.side.ranks:
                self._host.leave(Ending(0))  # it was spawned for other work than training
            recording.was_given_draws = state.draws.was_given
            state.printer.fetch()
            save_recording(recording, self._order.folder)
            if error is not None and child.rank is not None:
                child.call("stop", GradtraceError(str(error)))  # the other ranks may wait for this one for ever
            state.ranks.gather(patient=True)  # or this rank's end would cut off a collective of the others
            self._host.leave(Ending(0, was_stopped=True))


def _is_ours(error: BaseException, positions: Positions) -> bool:
    """Whether it was raised by gradtrace's own code, and not by a call of the script's that this passed on."""
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    is_passing_on = frame.f_code.co_name in _PASSING_ON or isinstance(error, (SystemExit, SyntaxError))
    is_diffs = str(frame.f_globals.get("__name__")).startswith(__package__ or "")
    return is_diffs and positions.code_of(frame).kind == OURS and not is_passing_on


def _silence(patches: Patches) -> None:
    """The user has seen what the script prints in its first run."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            kept = os.dup(descriptor)
            patches.callback(os.close, kept)
            patches.callback(os.dup2, kept, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
