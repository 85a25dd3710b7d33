"""Temporary replacement of attributes, undone in reverse order."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """A stack of replaced attributes and other changes, which are undone when it is closed."""

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def set_item(self, mapping: dict[Any, Any], key: object, value: object) -> None:
        if key in mapping:
            self.callback(mapping.__setitem__, key, mapping[key])
        else:
            self.callback(mapping.pop, key)
        mapping[key] = value

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Send calls of a function or plain method to `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        self.set(owner, name, staticmethod(wrapper) if static else wrapper)


def is_passing_on(frame: FrameType, callee: FrameType | None) -> bool:
    """Whether a frame is part of a `wrap`, on the way to the function that was wrapped."""
    if frame.f_globals is globals():
        return True
    wrapper = frame.f_back
    if callee is None or wrapper is None or wrapper.f_globals is not globals():
        return False
    return getattr(wrapper.f_locals.get("original"), "__code__", None) is callee.f_code
