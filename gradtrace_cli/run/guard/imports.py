"""Acts on a library once the script has imported it, so that none is imported for gradtrace's sake."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

from gradtrace_cli.run.guard.stand_ins import Around, replace

Action = Callable[[ModuleType], None]


class _Finder:
    """Lets the other finders find a module, and adds the actions to its loading."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None and not isinstance(spec.loader, type):
            spec.loader = copy.copy(spec.loader)  # it may serve other modules too
            spec.loader.exec_module = partial(self._load, name, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _load(self, name: str, execute: Action, module: ModuleType) -> None:
        execute(module)
        for action in self.actions[name]:
            action(sys.modules.get(name, module))  # a lazy package puts another object in its own place


_FINDER = _Finder()


def when_imported(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _FINDER.actions.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def replace_when_imported(arounds_by_module: Mapping[str, Mapping[str, Around]]) -> None:
    for name, arounds in arounds_by_module.items():
        when_imported(name, partial(replace, arounds=arounds))
