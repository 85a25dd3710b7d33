"""Reads and replaces one argument of a library's function, however it was passed."""

from __future__ import annotations

from typing import Any, NamedTuple


class Argument(NamedTuple):
    """One argument of a function that has no signature to ask. Its position counts `self`; a keyword has none."""

    position: int | None
    keyword: str
    default: Any = None

    def value_in(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        return kwargs.get(self.keyword, self.default)

    def set_in(self, args: list[Any], kwargs: dict[str, Any], value: Any) -> None:
        if self.position is not None and self.position < len(args):
            args[self.position] = value
        else:
            kwargs[self.keyword] = value
