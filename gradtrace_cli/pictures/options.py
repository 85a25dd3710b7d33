"""What to draw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradtrace_cli.model.errors import GradtraceError

FORMATS = ("svg", "png", "pdf", "dot", "html")


@dataclass(frozen=True)
class PictureOptions:
    """What the user asked to have drawn, and the limits on its layout."""

    source: str | None = None  # --from: draw only the corridor between this tensor and the roots
    depth: int | None = None
    focus: Sequence[str] = ()
    hide: Sequence[str] = ()
    full: bool = False
    layout_seconds: float = 60.0
    layout_megabytes: int = 2048

    def __post_init__(self) -> None:
        if self.depth is not None and self.depth < 1:
            raise GradtraceError(f"The depth counts parts of a module's path, so it is at least 1, not {self.depth}.")
        if not 0 < self.layout_seconds <= 86400 or self.layout_megabytes <= 0:
            raise GradtraceError("The layout needs more than 0 seconds, at most a day, and more than 0 megabytes.")


def format_of(path: Path) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise GradtraceError(f"Cannot tell the format of {path}. End its name in .svg, .png, .pdf, .dot or .html.")
    return suffix
