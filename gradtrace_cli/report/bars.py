"""Signed bars for a terminal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from rich.text import Text

_EIGHTHS = " ▏▎▍▌▋▊▉"


def is_bar(cell: Text) -> bool:
    """Or a sparkline. Either only repeats a number beside it."""
    return not cell.plain.strip(f"█▒▁▂▃▄▅▆▇_{_EIGHTHS}") and cell.plain != "_"


def bar_maker(shares: Iterable[float | None], width: int) -> Callable[[float | None], Text]:
    """Negative shares grow leftward from a common axis, in another texture."""
    known = [share for share in shares if share is not None and math.isfinite(share)]
    low, high = min([0.0, *known]), max([0.0, *known])
    unit = width / (high - low) if high > low else 0.0
    axis = round(-low * unit)
    if high and not axis:  # a negative share that is too small to draw takes no room
        unit = width / high

    def bar(share: float | None) -> Text:
        if share is None or not math.isfinite(share):
            return Text()
        if share < 0:
            cells = min(axis, round(-share * unit))
            return Text(" " * (axis - cells) + "▒" * cells, "magenta", no_wrap=True)
        cells, eighths = divmod(min(round(share * unit * 8), (width - axis) * 8), 8)
        return Text(" " * axis + "█" * cells + _EIGHTHS[eighths].strip(), "cyan", no_wrap=True)

    return bar
