"""Numbers and the user's own text, made fit to print."""

from __future__ import annotations

import math
from decimal import Decimal
from typing import Literal

from gradtrace_cli.model.trace import Grad, Shape

_MOST_INLINE_VALUES = 3
_PLURALS = {"leaf": "leaves", "box": "boxes", "branch": "branches"}

Trouble = Literal["nonfinite", "zero"]


def trouble_of(grad: Grad | None) -> Trouble | None:
    """What is wrong with a gradient, if anything. One that never arrived counts as zero."""
    if grad is None or grad.norm == 0:
        return "zero"
    return None if grad.finite else "nonfinite"


def printable(text: str) -> str:
    """Control characters in a name or a source line must not reach a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def number(value: float, digits: int = 4) -> str:
    rounded = float(f"{value:.{digits}g}")  # and then 120 prints as that, and not as 1.2e2
    return f"{rounded + 0.0:.4g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "-"
    if share == 0 or 0.001 <= abs(share) < 100:
        return f"{100 * share + 0.0:.1f}%"  # adding 0.0 turns -0.0 into 0.0
    return f"{number(100 * share, 2)}%"


def cosine_text(cosine: float | None) -> str:
    return "-" if cosine is None else f"{round(cosine, 2) + 0.0:.2f}"


def exact_count(count: int) -> str:
    return format(Decimal(count), "f")  # str() refuses more than 4,300 digits


def short_count(count: int, digits: int = 9) -> str:
    return f"{count:,}" if count < 10**digits else f"{Decimal(count):.2e}".replace("e+", "e")


def silenced_text(count: int) -> str:
    """For the end of a sentence that counts findings."""
    return f", {count:,} silenced" if count else ""


def plural(count: int, noun: str, digits: int = 18) -> str:
    word = noun if count == 1 else _PLURALS.get(noun, f"{noun}s")
    return f"{short_count(count, digits)} {word}"


def shape_text(shape: Shape | None) -> str:
    return "?" if shape is None else "×".join(map(str, shape)) or "scalar"


def grad_text(grad: Grad | None) -> str:
    """A scalar's value with its sign, a few values in full, and otherwise the norm as ‖3.2‖."""
    if grad is None:
        return "none"
    if not grad.finite:
        kind, count = ("nan", grad.nans) if grad.nans else ("inf", grad.infs)
        return f"{kind} in {count:,} of {grad.size:,}" if grad.size > 1 else number((grad.values or [grad.norm])[0])
    if grad.norm == 0:
        return "0"
    values = grad.values
    if values is not None and len(values) == 1:
        return number(values[0])
    if values is not None and len(values) <= _MOST_INLINE_VALUES:
        inline = f"[{', '.join(map(number, values))}]"
        if len(inline) <= 18:
            return inline
    return f"‖{number(grad.norm)}‖"
