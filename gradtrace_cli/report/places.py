"""The "where" column."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from gradtrace_cli.queries.common.describe import TensorInfo
from gradtrace_cli.report import base


def places(steps: Sequence[TensorInfo]) -> list[Text]:
    """Where one line of the user's, such as `model(ids)`, is behind several rows, the library's line says more."""
    rows_at = Counter(step.location for step in steps)

    def place(step: TensorInfo) -> Text:
        both = base.place(step.location, step.library)
        has_library = both.plain != base.place(step.location).plain
        return base.place(step.library) if has_library and rows_at[step.location] > 1 else both

    return [place(step) for step in steps]
