"""Stops a script at a backward call, so that it neither trains on nor saves anything."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.wrappers import MODULE_CALL, native_writers

_SECONDS_TO_UNWIND = 3.0


class Stop(BaseException):
    """Passes `except Exception`, and lets the script's `finally` and `with` blocks clean up."""


class Stopper:
    def __init__(self, leave: Callable[[], None] | None) -> None:
        """`leave` ends the process there and then. Without it, all that can be done is to raise again."""
        self._leave = leave
        self._armed = False
        self._patches = Patches()

    def stop(self) -> NoReturn:
        if self._leave is not None and threading.current_thread() is not threading.main_thread():
            self._leave()
        self.arm()
        raise Stop

    def before_saving(self, patches: Patches, notice: Callable[[], None]) -> None:
        """Call `notice` whenever the script is about to save a model, or to write over a file that exists."""
        is_active = True

        def save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            notice()
            return original(*args, **kwargs)

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if is_active and not self._armed and _overwrites(event, args):
                notice()

        def deactivate() -> None:
            nonlocal is_active
            is_active = False

        for owner, name in [(torch, "save"), *native_writers()]:
            patches.wrap(owner, name, save)
        if self._leave is not None:  # an audit hook can never be removed, so it is only for a process of our own
            sys.addaudithook(audit)
            patches.callback(deactivate)

    def arm(self) -> None:
        """A bare `except:` swallows Stop, and a `finally:` may save an untrained model over a good one."""
        if self._armed:
            return
        self._armed = True
        for owner, name in [(torch, "save"), *native_writers()]:
            self._patches.set(owner, name, self._insist)
        self._patches.set(torch.nn.Module, MODULE_CALL, self._insist)
        self._patches.enter_context(register_optimizer_step_pre_hook(self._insist))
        if self._leave is not None:
            sys.addaudithook(self._watch_for_writes)
            timer = threading.Timer(_SECONDS_TO_UNWIND, self._leave)
            timer.daemon = True
            timer.start()
            self._patches.callback(timer.cancel)

    def disarm(self) -> None:
        self._armed = False
        self._patches.close()

    def _insist(self, *args: object, **kwargs: object) -> NoReturn:
        if self._leave is not None:
            self._leave()
        raise Stop

    def check(self) -> None:
        if self._armed:
            self._insist()

    def _watch_for_writes(self, event: str, args: tuple[Any, ...]) -> None:
        if self._armed and _opens_to_write(event, args):
            self._insist()


def _opens_to_write(event: str, args: tuple[Any, ...]) -> bool:
    if event != "open" or not args[2] & (os.O_WRONLY | os.O_RDWR):
        return False
    return "__pycache__" not in str(args[0]) and args[0] != os.devnull


def _overwrites(event: str, args: tuple[Any, ...]) -> bool:
    if not _opens_to_write(event, args) or not args[2] & os.O_TRUNC or isinstance(args[0], int):
        return False
    return os.path.isfile(args[0]) and os.path.getsize(args[0]) > 0
