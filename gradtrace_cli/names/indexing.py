"""The literal index that may end a name: `x[0]`, `logits[:, -1]`, `h[..., 2:5]`. It is parsed, never evaluated."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Shape

Item = int | slice | EllipsisType

INDEXED_ROOTS = "roots"  # a key of `Trace.about`: the names in --to, if any of them has an index

_NUMBER = r"[-+]?[0-9]{1,18}"
_ITEM = rf"\.\.\.|{_NUMBER}|(?:{_NUMBER})?:(?:{_NUMBER})?(?::(?:{_NUMBER})?)?"


@dataclass(frozen=True)
class Selection:
    """A tensor, or some of its elements."""

    tensor: int
    axes: tuple[int | range, ...] | None = None  # what is picked of each axis; None for the whole tensor

    @property
    def key(self) -> tuple[int | slice, ...]:
        """For indexing a torch tensor."""
        picks = self.axes or ()
        return tuple(pick if isinstance(pick, int) else slice(pick.start, pick.stop, pick.step) for pick in picks)

    def shape(self, whole: Shape | None) -> Shape | None:
        return whole if self.axes is None else tuple(len(pick) for pick in self.axes if isinstance(pick, range))

    def overlaps(self, other: Selection) -> bool:
        if self.tensor != other.tensor or self.axes is None or other.axes is None:
            return self.tensor == other.tensor
        return all(set(_each(mine)) & set(_each(its)) for mine, its in zip(self.axes, other.axes, strict=True))

    def picks(self, whole: Shape) -> tuple[int | range, ...]:
        return tuple(map(range, whole)) if self.axes is None else self.axes

    def spelled(self, name: str, whole: Shape) -> str:
        """As it would be typed."""
        items = [_spelled(pick, size) for pick, size in zip(self.picks(whole), whole, strict=True)]
        while items and items[-1] == ":":
            items.pop()
        return f"{name}[{', '.join(items)}]" if items else name

    def positions(self, whole: Shape, axis: int) -> range:
        """Along an axis of what is selected, as the whole tensor counts them."""
        return [pick for pick in self.picks(whole) if isinstance(pick, range)][axis]


def _spelled(pick: int | range, size: int) -> str:
    if isinstance(pick, int):
        return str(pick)
    step = f":{pick.step}" if pick.step > 1 else ""
    return f"{pick.start or ''}:{pick.stop if pick.stop < size else ''}{step}"


def _each(pick: int | range) -> range:
    return range(pick, pick + 1) if isinstance(pick, int) else pick


def split_index(text: str) -> tuple[str, list[Item]] | None:
    """The name before the last pair of brackets, and what is between them, if that is a literal index."""
    match = re.fullmatch(r"(.*\S)\s*\[([^\[\]]+)\]", text.strip())
    if match is None:
        return None
    items = [re.sub(r"\s*:\s*", ":", item.strip()) for item in match[2].rstrip().removesuffix(",").split(",")]
    if not all(re.fullmatch(_ITEM, item) for item in items):
        return None
    return match[1], list(map(_item, items))


def _item(text: str) -> Item:
    if text == "...":
        return ...
    return slice(*(int(end) if end else None for end in text.split(":"))) if ":" in text else int(text)


def narrowed(outer: Selection, whole: Shape | None, items: Sequence[Item], stem: str, text: str) -> Selection:
    """The elements that an index picks from `outer`, which the user calls `stem`. `text` is all that was typed."""
    shape = outer.shape(whole)
    if whole is None or shape is None:
        raise GradtraceError(f"'{text}': {stem} has no one shape, so it cannot be indexed.")
    has_shape = f"{stem} has shape {shape}"
    given = [item for item in items if item is not ...]
    if len(items) - len(given) > 1:
        raise GradtraceError(f"'{text}': an index can have only one '...'.")
    if len(given) > len(shape):
        raise GradtraceError(f"'{text}' has too many indices: {has_shape}.")
    gap = items.index(...) if ... in items else len(given)
    each = iter([*given[:gap], *[slice(None)] * (len(shape) - len(given)), *given[gap:]])
    axes: list[int | range] = []
    for before in outer.picks(whole):
        axes.append(before if isinstance(before, int) else _pick(before, next(each), text, has_shape))
    return Selection(outer.tensor, tuple(axes))


def _pick(positions: range, item: int | slice, text: str, has_shape: str) -> int | range:
    if isinstance(item, int):
        if not -len(positions) <= item < len(positions):
            raise GradtraceError(f"'{text}' is out of range: {has_shape}.")
        return positions[item]
    if item.step is not None and item.step <= 0:
        raise GradtraceError(f"'{text}': a slice's step must be above 0, as in torch.")
    if not positions[item]:
        raise GradtraceError(f"'{text}' is out of range, and picks nothing: {has_shape}.")
    return positions[item]


def checked_axis(axis: int, shape: Shape | None, name: str, flag: str) -> int:
    """Counted from 0."""
    if shape is None or not -len(shape) <= axis < len(shape):
        has = "no one shape" if shape is None else f"shape {shape}"
        raise GradtraceError(f"{flag} {axis} is out of range: {name} has {has}.")
    return axis % len(shape)


def shorter_names(text: str) -> list[str]:
    """The names that are left as each index, or `.grad`, is taken off the end. Any of them may be the tensor."""
    names = []
    while (shorter := (split_index(text) or [text.removesuffix(".grad")])[0]) not in (text, ""):
        names.append(text := shorter)
    return names
