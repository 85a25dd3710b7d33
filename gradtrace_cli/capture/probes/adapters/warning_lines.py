"""Gives a warning the line that it would have had without gradtrace's frames on the stack."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from types import FrameType

from gradtrace_cli.capture.session import Probe
from gradtrace_cli.source.positions import OURS
from gradtrace_cli.torch_compat.frames import REDISPATCH
from gradtrace_cli.torch_compat.patches import Patches


class WarningLines(Probe):
    """A probe that moves warnings from gradtrace's lines to those of its callers."""

    def install(self, patches: Patches) -> None:
        # Python shows a warning once for each line, and these all come from the same few of ours.
        warnings.filterwarnings("always", module=r"gradtrace_cli\.")
        patches.callback(_remove_filter, warnings.filters[0])
        patches.wrap(warnings, "_showwarnmsg", self._show)

    def _show(self, original: Callable[[warnings.WarningMessage], None], warning: warnings.WarningMessage) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != (warning.filename, warning.lineno):
            frame = frame.f_back
        caller = self._caller_of(frame)
        if caller is None or caller is frame:
            return original(warning)
        module, registry = caller.f_globals.get("__name__"), caller.f_globals.setdefault("__warningregistry__", {})
        file, line = caller.f_code.co_filename, caller.f_lineno
        return warnings.warn_explicit(warning.message, warning.category, file, line, module, registry)

    def _caller_of(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and self.forward.positions.code_of(frame).kind == OURS:
            frame = frame.f_back
            if frame is not None and frame.f_back is not None and frame.f_code.co_name == REDISPATCH:
                frame = frame.f_back.f_back
        return frame


def _remove_filter(added: object) -> None:
    if added in warnings.filters:
        warnings.filters.remove(added)  # type: ignore[attr-defined]
