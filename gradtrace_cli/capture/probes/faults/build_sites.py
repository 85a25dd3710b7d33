"""Notes where each module is built. A layer inside a Sequential can be edited nowhere else."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import nn

from gradtrace_cli.capture.events import CheckedCall
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model.evidence import ModuleSites
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.wrappers import is_torch_layer


class BuildSites(Probe):
    """A probe that knows the line at which each module was built."""

    provides = (ModuleSites,)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._built_at: dict[int, CodePosition] = {}  # by id

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, "__init__", self._build)

    def layer_built_at(self, module: nn.Module) -> CodePosition | None:
        return self._built_at.get(id(module)) if is_torch_layer(module) else None

    def before_backward(self, checked: CheckedCall) -> Iterable[ModuleSites]:
        modules, known = checked.built.snapshot.models.modules, self._built_at
        by_path = {path: known[id(module)].site for path, module in modules.items() if id(module) in known}
        calls = checked.built.calls.items()
        layers = {index: where.site for call, index in calls if (where := self.layer_built_at(call.module))}
        return [ModuleSites(by_path, layers)]

    def _build(self, original: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._built_at.pop(id(module), None)
        if self.session.listening:
            self._built_at[id(module)] = self.forward.positions.locate(_builder_of(module))


def _builder_of(module: nn.Module) -> FrameType | None:
    """The frame that called the module's outermost __init__. All instances share the lines inside that."""
    frame: FrameType | None = sys._getframe(1)
    builder = frame
    while frame is not None:
        if frame.f_code.co_name == "__init__" and _first_argument(frame) is module:
            builder = frame.f_back
        frame = frame.f_back
    return builder


def _first_argument(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
