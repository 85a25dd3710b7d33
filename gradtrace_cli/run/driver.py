"""Runs a target of any kind under a session, and hands each backward call to a subclass."""

from __future__ import annotations

import importlib
import os
import random
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from gradtrace_cli.capture.live_graph import allow_deep_graphs
from gradtrace_cli.capture.observer import ValueChecks
from gradtrace_cli.capture.session import Session
from gradtrace_cli.model.errors import GradtraceError, TargetError
from gradtrace_cli.replay.paused import PausedProgram
from gradtrace_cli.run.children import Children
from gradtrace_cli.run.ranks import Ranks
from gradtrace_cli.run.stopping import Stop, Stopper
from gradtrace_cli.source.positions import CodePosition, run_user_code
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.targets import model_files, script
from gradtrace_cli.targets.devices import Placement, choose_device
from gradtrace_cli.targets.kinds import Kind, Target
from gradtrace_cli.targets.model_objects import build_model, only_model
from gradtrace_cli.targets.model_run import run_model
from gradtrace_cli.targets.options import Host, Outcome, RunOptions
from gradtrace_cli.targets.tracebacks import users_frames
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.patches import Patches

_OPENERS = {
    Kind.TORCHSCRIPT: model_files.open_torchscript,
    Kind.EXPORT: model_files.open_export,
    Kind.PICKLED: model_files.open_pickled,
}


class _TrainsOnImport(BaseException):
    """A file that was imported for its model has reached a backward call of its own."""


class Driver(ABC):
    def __init__(self, target: Target, options: RunOptions, host: Host, value_checks: ValueChecks = "none") -> None:
        self.target, self.options, self.host = target, options, host
        self.session = Session(self._on_backward, value_checks)
        self.is_model = False
        self.first_folder = os.getcwd()
        self.unknown_root: GradtraceError | None = None  # what to say if the script has no model either
        self._importing = False
        self._outcome: Outcome = KeyboardInterrupt()  # the one way to end without having set it
        self._children = Children()
        leave = host.leave
        self._stopper = Stopper(None if leave is None else lambda: leave(self._children.refusal or self._outcome))
        self.prepare_to_stop = self._stopper.arm
        self.ranks = Ranks()

    @abstractmethod
    def at_backward(self, paused: PausedProgram) -> Any:
        """Run the call and give its result, or `conclude`."""

    @abstractmethod
    def at_end(self, paused: PausedProgram) -> None:
        """The script has finished. Returning, and not concluding, asks for its model to be run instead."""

    @abstractmethod
    def at_error(self, paused: PausedProgram, error: BaseException) -> NoReturn:
        """The script has died."""

    def conclude(self, code: int) -> NoReturn:
        self._outcome = code
        self._stopper.stop()

    def run(self) -> int:
        device, seed = choose_device(self.options.device), self.options.seed
        allow_deep_graphs()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        is_file = self.target.kind is Kind.SCRIPT or (
            self.target.kind is Kind.OBJECT and os.path.isfile(self.target.where)
        )
        folder = script.folder_of(self.target.where) if is_file else os.getcwd()
        program = script.as_program(self.target.where, self.options.invocation.arguments, folder)
        # Grad mode is put back because a script may leave it off.
        with program, redirect_stdout(sys.stderr), torch.enable_grad(), self.session, Patches() as patches:
            try:
                with suppress(Stop, KeyboardInterrupt):
                    self._run_target(device, patches)
            except TargetError as error:
                self._outcome = error
            finally:
                self._stopper.disarm()
        outcome = self._children.refusal or self._outcome
        promoted = ", ".join(dict.fromkeys(self.session.observer.wanted.promoted.values()))
        if isinstance(outcome, TargetError) and promoted:
            raise TargetError(f"{outcome}\nnote: gradtrace had made {promoted} require grad, which may be the cause.")
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _run_target(self, device: torch.device, patches: Patches) -> None:
        target = self.target
        if target.kind in _OPENERS:
            with self.session.own_work():
                model = _OPENERS[target.kind](target.where, device)
        else:
            self._steer(device, patches)
            if target.kind is Kind.OBJECT:
                namespace = self._guarded(self._import)
            else:
                namespace = self._guarded(self._run_script)
                target = only_model(str(self.options.invocation.target), namespace) or self._nothing_to_inspect()
                self.session.remark(f"{target.where} never calls backward, so its model {target.name} was run.")
            model = model_files.Model(self._guarded(lambda: build_model(target, namespace)))
        self.is_model = True
        self.session.calls.before_outermost = None
        self.session.start_afresh()
        os.chdir(self.first_folder)
        with torch.enable_grad():  # a file that was written for inference may have switched it off
            loss, scope = run_model(model, self.options, device, self.session)
        with self.session.own_work():
            paused = PausedProgram(
                self.session, BackwardCall((loss,), (torch.ones_like(loss),)), self.session.positions.top, scope
            )
            self.at_backward(paused)
            self.at_end(paused)

    def _steer(self, device: torch.device, patches: Patches) -> None:
        options, session = self.options, self.session
        self._children.refuse_spawning(patches, self._stopper.stop)
        if options.device is not None:
            placement = Placement(device)
            placement.install(patches)
            session.observer.adapt = placement.adapt
            if self.target.kind is not Kind.OBJECT:
                session.remark(f"--device sent the script's models and tensors to {device}.")

        def prepare(module: torch.nn.Module) -> None:
            if options.device is not None and device.type != "cpu":
                module.to(device)
            if options.train is not None and any(part.training != options.train for part in module.modules()):
                module.train(options.train)
                session.remark(f"The script's models were put in {'train' if options.train else 'eval'} mode.")

        if options.device is not None or options.train is not None:
            session.calls.before_outermost = prepare

    def _run_script(self) -> Mapping[str, Any]:
        session, frames = self.session, []
        module, older_threads = script.new_module("__main__", self.target.where), threading.enumerate()
        try:
            if self.target.kind is Kind.MODULE:
                namespace = script.run_module(self.target.where, session.positions)
            else:
                namespace = script.run_file(module, session.positions)
        except SystemExit as exit_:
            if exit_.code:
                raise
            frames = users_frames(exit_, session.positions)
            namespace = frames[-1].f_globals if frames else vars(module)
        script.wait_for_threads(older_threads)
        self._stopper.check()
        session.observer.bindings.release()
        with session.own_work():
            self.at_end(self._moment_without_call(frames, Scope.of_frames(frames) if frames else Scope(namespace)))
        return namespace

    def _import(self) -> Mapping[str, Any]:
        where, positions = self.target.where, self.session.positions
        self._importing = True
        try:
            if os.path.isfile(where):
                return script.import_file(where, positions)
            script.find_module(where, positions)
            return vars(run_user_code(importlib.import_module, where))
        except _TrainsOnImport as stopped:
            self.session.remark(f"{where} trains when it is imported, so it was stopped at its first backward call.")
            return users_frames(stopped, positions)[-1].f_globals
        finally:
            self._importing = False

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except GradtraceError:
            raise
        except (Exception, SystemExit) as error:
            self._stopper.check()  # the script may have turned Stop into an error of its own
            self.session.observer.busy = False
            frames = users_frames(error, self.session.positions)
            with self.session.own_work():
                self.session.observer.bindings.release()
                self.at_error(self._moment_without_call(frames, Scope.of_frames(frames)), error)

    def _moment_without_call(self, frames: list[FrameType], scope: Scope) -> PausedProgram:
        return PausedProgram(self.session, BackwardCall((), ()), self.session.positions.top, scope, frames)

    def _nothing_to_inspect(self) -> NoReturn:
        raise self.unknown_root or GradtraceError(
            f"{self.options.invocation} makes no graph to inspect: it never calls backward, has no tensor called "
            "`loss` and defines no model. Name the last tensor with --to."
        )

    def _on_backward(self, call: BackwardCall, where: CodePosition, frames: list[FrameType]) -> Any:
        if self._children.in_data_worker():
            return call.run()
        self._stopper.check()
        self.ranks.notice()
        if self._importing:
            raise _TrainsOnImport
        try:
            invocation = self.options.invocation
            if invocation.inputs or invocation.weights:
                raise GradtraceError(
                    f"--input and --weights are for a bare model, and {invocation} runs backward on inputs of its "
                    f"own. Leave them out, or name the model, as in {invocation.target}:Net."
                )
            return self.at_backward(PausedProgram(self.session, call, where, Scope.of_frames(frames), frames))
        except UsersError as wrapped:
            error = wrapped.error
        except Exception as ours:  # the script's own `except Exception` must not get it
            self._outcome = ours
            self._stopper.stop()
        raise error


class UsersError(Exception):
    """The script's own backward call raised, and the script should see that as it always would."""

    def __init__(self, error: Exception) -> None:
        self.error = error
