"""Tells each new node where it came from."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from gradtrace_cli.torch_compat.features import Feature
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import AutogradNode

ANOMALY_STAMPS = Feature("finding the line that makes each node", "torch.fx.traceback.format_stack")

# Anomaly mode files what its stack formatter returns under this key, so the creation hook uses it too.
ORIGIN_KEY = "traceback_"


class NodeStamps:
    """The hook that stores `origin()` in the metadata of every new node, under ORIGIN_KEY.

    Before torch 2.14 the only signal is anomaly mode, whose stack formatter is replaced. The user's own
    setting of that mode is then kept apart, since Lightning, for one, switches it off.
    """

    def __init__(self, patches: Patches, origin: Callable[[], list[str]]) -> None:
        self._origin = origin
        self._set_anomaly: Callable[[bool, bool], None] | None = None
        self._user_setting = (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        self._resting = False
        hook = getattr(torch.autograd.graph, "node_creation_hook", None)
        if hook is None:
            ANOMALY_STAMPS.require()
            self._borrow_anomaly_mode(patches)
        else:
            self._hook_every_thread(patches, hook)

    @contextmanager
    def resting(self, resting: bool = True) -> Iterator[None]:
        """For a backward pass that makes no nodes: anomaly mode would add a warning to its errors."""
        before, self._resting = self._resting, resting
        self._apply()
        try:
            yield
        finally:
            self._resting = before
            self._apply()

    def _hook_every_thread(self, patches: Patches, hook: Callable[[Any], AbstractContextManager[None]]) -> None:
        def stamp(node: AutogradNode) -> None:
            if not self._resting:
                origin = self._origin()
                origin.extend(node.metadata.get(ORIGIN_KEY, ()) if not origin else ())
                node.metadata[ORIGIN_KEY] = origin

        def start(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
            run = thread.run

            def run_stamped() -> None:
                del thread.run
                with hook(stamp):
                    run()

            thread.run = run_stamped  # type: ignore[method-assign]
            original(thread)

        patches.enter_context(hook(stamp))
        patches.wrap(threading.Thread, "start", start)
        patches.callback(setattr, self, "_resting", True)

    def _borrow_anomaly_mode(self, patches: Patches) -> None:
        def format_stack() -> list[str]:
            origin = self._origin()
            if self._user_setting[0] and not origin:
                origin.extend(traceback.format_stack(sys._getframe(1)))
            return origin

        def set_by_user(enabled: bool, check_nan: bool = True) -> None:
            self._user_setting = (enabled, check_nan)
            self._apply()

        set_anomaly = self._set_anomaly = torch.set_anomaly_enabled
        patches.callback(lambda: set_anomaly(*self._user_setting))
        patches.callback(setattr, self, "_set_anomaly", None)
        patches.set(torch.fx.traceback, "format_stack", format_stack)
        patches.set(torch, "set_anomaly_enabled", set_by_user)
        patches.set(torch, "is_anomaly_enabled", lambda: self._user_setting[0])
        patches.set(torch, "is_anomaly_check_nan_enabled", lambda: self._user_setting[1])
        self._apply()

    def _apply(self) -> None:
        if self._set_anomaly is not None:
            self._set_anomaly(*(self._user_setting if self._user_setting[0] or self._resting else (True, False)))
