"""Hides gradtrace's own operations from the script's dispatch modes, which may count, log or cache them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from gradtrace_cli.capture.operation_mode import OperationMode
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.source.positions import OURS, TORCH
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.patches import Patches, is_passing_on
from gradtrace_cli.torch_compat.tensors import dispatch_mode_class

_RUN_FOR_THE_SCRIPT = (OperationMode.run_operation.__code__, Session.run_backward.__code__)


class DispatchModes(Probe):
    """A probe that lets gradtrace's operations pass the script's dispatch modes unseen."""

    def install(self, patches: Patches) -> None:
        wrapped: set[type] = set()
        later = patches.enter_context(Patches())

        def enter(original: Callable[[Any], Any], mode: Any) -> Any:
            # Fake tensors and the like cannot do without their mode.
            if type(mode) not in wrapped and not mode.is_infra_mode():
                wrapped.add(type(mode))
                later.set(type(mode), "__torch_dispatch__", self._filtered(type(mode).__torch_dispatch__))
            return original(mode)

        if (mode_class := dispatch_mode_class()) is not None:
            patches.wrap(mode_class, "__enter__", enter)

    def _filtered(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def __torch_dispatch__(mode: Any, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
            if self._is_ours(sys._getframe(1)):
                return func(*args, **(kwargs or {}))
            return original(mode, func, types, args, kwargs or {})

        return __torch_dispatch__

    def _is_ours(self, frame: FrameType | None) -> bool:
        """Our hooks run in the middle of the script's backward call, so only the stack tells whose operation it is."""
        callee = None
        while frame is not None:
            kind = self.forward.positions.code_of(frame).kind
            if kind != TORCH and not _only_relays(frame, callee):
                return kind == OURS and frame.f_code not in _RUN_FOR_THE_SCRIPT
            callee, frame = frame, frame.f_back
        return False


def _only_relays(frame: FrameType, callee: FrameType | None) -> bool:
    code = frame.f_code
    if code.co_name in ("__torch_function__", "__torch_dispatch__") or code is BackwardCall.run.__code__:
        return True
    return is_passing_on(frame, callee)
