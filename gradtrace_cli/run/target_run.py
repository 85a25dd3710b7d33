"""Runs a target of any kind under a controller, and stops it once the controller's plan is done."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from gradtrace_cli.model.errors import GradtraceError, TargetError, UnknownNameError
from gradtrace_cli.report.text import plural
from gradtrace_cli.run.children import Children
from gradtrace_cli.run.controller import Controller, UsersError
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.plan import Plan
from gradtrace_cli.run.ranks import Ranks
from gradtrace_cli.run.spawning import Spawning
from gradtrace_cli.run.stopping import Stop, Stopper
from gradtrace_cli.source.positions import run_user_code
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.targets import model_files, script
from gradtrace_cli.targets.devices import Steering, choose_device
from gradtrace_cli.targets.kinds import Kind, Target
from gradtrace_cli.targets.model_objects import build_model, only_model
from gradtrace_cli.targets.model_run import run_model
from gradtrace_cli.targets.options import Host, Outcome, RunOptions
from gradtrace_cli.targets.tracebacks import failure_of, users_frames
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.patches import Patches

_OPENERS = {
    Kind.TORCHSCRIPT: model_files.open_torchscript,
    Kind.EXPORT: model_files.open_export,
    Kind.PICKLED: model_files.open_pickled,
}


class _TrainsOnImport(BaseException):
    """A file that was imported for its model has reached a backward call of its own."""


class TargetRun:
    def __init__(self, target: Target, plan: Plan, host: Host, answer: Callable[[TargetRun], int]) -> None:
        """`answer` is called while the program is still paused, and gives the exit code."""
        self.target, self.host, self._answer, options = target, host, answer, plan.options
        self._device = choose_device(options.device)
        steering = partial(Steering, device=self._device if options.device else None, train=options.train)
        steers = target.kind not in _OPENERS and (options.device or options.train is not None)
        self.controller = Controller(plan, self._gate, self._finish, [steering] if steers else [])
        self.session = self.controller.session
        self.ranks = Ranks()
        self.is_model = False
        self.ended = False  # the script ran to its end
        self.failure: TargetError | None = None  # it died of something that no rule explains
        self._first_folder = os.getcwd()
        self._unknown_root: GradtraceError | None = None  # what to say if the script has no model either
        self._importing = False
        self._outcome: Outcome = KeyboardInterrupt()  # the one way to end without having set it
        self._children = Children()
        leave = host.leave
        self._stopper = Stopper(None if leave is None else lambda: leave(self._children.refusal or self._outcome))
        self.prepare_to_stop = self._stopper.arm

    @property
    def options(self) -> RunOptions:
        return self.controller.plan.options

    def run(self) -> int:
        if self.host.spawned is None:  # a rank was seeded before it imported the script
            script.seed_generators(self.options.seed)
        is_file = self.target.kind is Kind.SCRIPT or (
            self.target.kind is Kind.OBJECT and os.path.isfile(self.target.where)
        )
        folder = script.folder_of(self.target.where) if is_file else os.getcwd()
        program = script.as_program(self.target.where, self.options.invocation.arguments, folder)
        # Grad mode is put back because a script may leave it off.
        with program, redirect_stdout(sys.stderr), torch.enable_grad(), self.session, Patches() as patches:
            try:
                with suppress(Stop, KeyboardInterrupt):
                    self._run_target(patches)
            except TargetError as error:
                self._outcome = error
            finally:
                self._stopper.disarm()
        outcome = self._children.refusal or self._outcome
        promoted = ", ".join(dict.fromkeys(self.session.forward.promoted.values()))
        if isinstance(outcome, TargetError) and promoted:
            raise TargetError(f"{outcome}\nnote: gradtrace had made {promoted} require grad, which may be the cause.")
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _run_target(self, patches: Patches) -> None:
        target, remarks = self.target, self.session.forward.remarks
        if target.kind in _OPENERS:
            with self.session.own_work():
                model = _OPENERS[target.kind](target.where, self._device)
            return self._run_model(model)
        self._children.watch(patches)
        Spawning(self.host, self.options.seed, self._stop_with).install(patches)
        patches.wrap(os, "_exit", self._exit_at_once)
        self._stopper.before_saving(patches, self._before_saving)
        if target.kind is Kind.OBJECT:
            namespace = self._guarded(self._import)
        else:
            if self.options.device is not None:
                remarks.add(f"--device sent the script's models and tensors to {self._device}.")
            namespace = self._guarded(self._run_script)
            target = only_model(str(self.options.invocation.target), namespace) or self._nothing_to_inspect()
            remarks.add(f"{target.where} never calls backward, so its model {target.name} was run.")
        return self._run_model(model_files.Model(self._guarded(lambda: build_model(target, namespace))))

    def _run_model(self, model: model_files.Model) -> None:
        if self.options.step > 1:
            raise GradtraceError(f"--step is for a training script, and {self.options.invocation} is a bare model.")
        self.is_model, session = True, self.session
        if (steering := session.probe(Steering)) is not None:
            steering.prepares_models = False  # run_model does that
        session.start_afresh()
        os.chdir(self._first_folder)
        with torch.enable_grad():  # a file that was written for inference may have switched it off
            loss, scope, remark = run_model(model, self.options, self._device, session)
        with session.own_work():
            call, top = BackwardCall((loss,), (torch.ones_like(loss),)), session.forward.positions.top
            self.controller.at_backward(PausedProgram(session, call, top, scope, is_model=True, root_remark=remark))

    def _run_script(self) -> Mapping[str, Any]:
        session, frames = self.session, []
        namespace: Mapping[str, Any] = {}
        older_threads = threading.enumerate()
        try:
            namespace = self._run_main()
        except SystemExit as exit_:
            if exit_.code:
                raise
            frames = users_frames(exit_, session.forward.positions)
            namespace = frames[-1].f_globals if frames else {}
        if not self._children.is_parent:
            self._children.end_forked_child(None)
        script.wait_for_threads(older_threads)
        self._stopper.check()
        session.forward.bindings.release()
        with session.own_work():
            self._at_end(self._without_call(frames, Scope.of_frames(frames) if frames else Scope(namespace)))
        return namespace

    def _run_main(self) -> Mapping[str, Any]:
        if self.host.spawned is not None:
            run_user_code(self.host.spawned.work)
            return {}
        return script.run_main(self.target, self.session.forward.positions)

    def _exit_at_once(self, original: Callable[[int], NoReturn], code: int) -> NoReturn:
        """os._exit would take the answer with it. As it does, this runs none of the script's `finally` blocks."""
        if not self._children.is_parent:
            original(code)
        self._stopper.check()
        frames = self.session.forward.positions.user_frames(sys._getframe())
        paused = self._without_call(frames, Scope.of_frames(frames))
        with suppress(Stop), self.session.own_work():
            try:
                self._at_error(paused, SystemExit(code)) if code else self._at_end(paused)
            except Exception as error:
                self._stop_with(error)
        self._stopper.check()
        raise SystemExit  # there was no backward call, so its model is run

    def _at_end(self, paused: PausedProgram) -> None:
        """Returns only if the script's model is to be run instead."""
        controller, options = self.controller, self.options
        if self.host.spawned is not None and not controller.calls and controller.unbound is None:
            self._stop_with(0)
        if controller.skipped and not controller.calls:
            raise GradtraceError("GradScaler skipped every step of the script, since its scaled gradients overflow.")
        if controller.calls and controller.plan.stops_before_backward:
            ended = f"the script ended after {plural(controller.calls, 'backward call')}"
            wanted = "Call" if controller.plan.stays else "--step"
            raise GradtraceError(f"{wanted} {options.step} was never reached: {ended}.")
        if controller.calls:
            self.ended = True
            controller.last_look(paused)
            self._finish()
        if controller.unbound is not None and not options.to:
            raise controller.unbound
        if options.invocation.inputs or options.invocation.weights:
            return
        if (batched := self.session.batched_backward) is not None:
            raise GradtraceError(
                f"The script's only backward calls run under vmap ({batched.site.location}), where gradients cannot "
                "be measured. Try it with a plain loss.backward()."
            )
        try:
            controller.at_end(paused)
        except UnknownNameError as error:
            if controller.held is not None:  # the root was found, and the error is about another name
                raise
            if controller.unbound is not None:
                raise controller.unbound from None
            self._unknown_root = error if options.to else None

    def _import(self) -> Mapping[str, Any]:
        where, positions = self.target.where, self.session.forward.positions
        self._importing = True
        try:
            if os.path.isfile(where):
                return script.import_file(where, positions)
            script.find_module(where, positions)
            return vars(run_user_code(importlib.import_module, where))
        except _TrainsOnImport as stopped:
            self.session.forward.remarks.add(
                f"{where} trains when it is imported, so it was stopped at its first backward call."
            )
            return users_frames(stopped, positions)[-1].f_globals
        finally:
            self._importing = False

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except GradtraceError:
            raise
        except (Exception, SystemExit) as error:
            if not self._children.is_parent:
                self._children.end_forked_child(error)
            self._stopper.check()  # the script may have turned Stop into an error of its own
            frames = users_frames(error, self.session.forward.positions)
            with self.session.own_work():
                self.session.forward.bindings.release()
                self._at_error(self._without_call(frames, Scope.of_frames(frames)), error)

    def _at_error(self, paused: PausedProgram, error: BaseException) -> NoReturn:
        plan = self.controller.plan
        if plan.checker is None or plan.stops_before_backward:
            raise failure_of(error, self.options)
        self.controller.last_look(paused, error)
        if not plan.checker.crash_explained:
            self.failure = failure_of(error, self.options)
        self._finish()

    def _before_saving(self) -> None:
        """A script that runs on only because gradtrace is waiting for something must not save what it has trained."""
        controller, checker = self.controller, self.controller.plan.checker
        if self.session.thread.in_own_work or not self._children.is_parent:
            return
        if controller.unbound is not None and not controller.calls:
            self._stop_with(UnknownNameError(f"{controller.unbound} The script was stopped as it was about to save."))
        if checker is not None and controller.plan.is_in_overtime(checker):
            controller.remarks.add("The script was stopped as it was about to save. --steps N lets it go on.")
            with self.session.own_work():
                self._finish()

    def _without_call(self, frames: list[FrameType], scope: Scope) -> PausedProgram:
        return PausedProgram(self.session, BackwardCall((), ()), self.session.forward.positions.top, scope, frames)

    def _finish(self) -> NoReturn:
        try:
            with script.working_in(self._first_folder):
                self._outcome = self._answer(self)
        except Exception as error:  # the script's own `except Exception` must not get it
            self._outcome = error
        self._stopper.stop()

    def _stop_with(self, outcome: Outcome) -> NoReturn:
        self._outcome = outcome
        self._stopper.stop()

    def _nothing_to_inspect(self) -> NoReturn:
        raise self._unknown_root or GradtraceError(
            f"{self.options.invocation} makes no graph to inspect: it never calls backward, has no tensor called "
            "`loss` and defines no model. Name the last tensor with --to."
        )

    def _gate(self, call: BackwardCall, proceed: Callable[[], Any]) -> Any:
        if not self._children.is_parent:
            return self._children.at_backward(call)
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
            return proceed()
        except UsersError:
            raise
        except Exception as ours:  # the script's own `except Exception` must not get it
            self._stop_with(ours)
