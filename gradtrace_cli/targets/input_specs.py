"""Reads `--input [NAME=]SHAPE[:DTYPE[:HIGH]]` and `--input [NAME=]FILE`. No torch is needed for this."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from gradtrace_cli.model.errors import GradtraceError

FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
INTEGERS = {"uint8": 2**8, "int8": 2**7, "int16": 2**15, "int32": 2**31, "int64": 2**63 - 1, "bool": 2}
_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
_MOST_DIMENSIONS = 32


@dataclass(frozen=True)
class InputSpec:
    """One `--input`: a file to read, or the shape and type of a random tensor."""

    text: str
    name: str | None = None
    file: str | None = None
    shape: tuple[int, ...] = ()
    dtype: str | None = None
    high: float | None = None


def parse_input(text: str) -> InputSpec:
    named = None if os.path.isfile(text) else re.fullmatch(r"\s*([^\W\d]\w*)\s*=(.*)", text, re.DOTALL)
    name, rest = (named[1], named[2].strip()) if named else (None, text.strip())
    if rest.lower().endswith(_SUFFIXES):
        if not os.path.isfile(rest):
            raise GradtraceError(f"--input {text}: there is no file {rest}.")
        return InputSpec(text, name, file=rest)
    sizes, *others = (part.strip() for part in rest.split(":"))
    if len(others) > 2:
        raise _not_a_shape(text)
    shape = _parse_shape(text, sizes)
    dtype = _parse_dtype(text, others[0]) if others else None
    high = _parse_high(text, others[1], dtype or "") if len(others) == 2 else None
    return InputSpec(text, name, shape=shape, dtype=dtype, high=high)


def _not_a_shape(text: str) -> GradtraceError:
    return GradtraceError(
        f"--input '{text}' is neither a shape nor a {', '.join(_SUFFIXES)} file. Write it as x=2x3x32x32 or "
        "ids=1x128:int64:50257."
    )


def _parse_shape(text: str, sizes: str) -> tuple[int, ...]:
    """`2x3`, `(2, 3)` and `[2, 3]` are the same, and `()` is a scalar."""
    inside = (sizes[1:-1] if sizes[:1] + sizes[-1:] in ("()", "[]") else sizes).strip()
    parts = re.split(r"\s*[x×X,]\s*", inside.removesuffix(",").strip()) if inside else []
    if not sizes or not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
        raise _not_a_shape(text)
    shape = tuple(map(int, parts))
    if 0 in shape or len(shape) > _MOST_DIMENSIONS:
        raise GradtraceError(f"--input '{text}': sizes must be 1 or more, in at most {_MOST_DIMENSIONS} dimensions.")
    return shape


def _parse_dtype(text: str, spelled: str) -> str:
    dtype = spelled.removeprefix("torch.")
    dtype = _ALIASES.get(dtype, dtype)
    if dtype not in (*FLOATS, *INTEGERS):
        raise GradtraceError(f"--input '{text}': '{dtype}' is not one of {', '.join([*FLOATS, *INTEGERS])}.")
    return dtype


def _parse_high(text: str, high: str, dtype: str) -> float:
    try:
        value = int(high) if dtype in INTEGERS else float(high)
    except ValueError:
        value = 0
    if not 0 < value <= INTEGERS.get(dtype, 1e300):
        kind = f"a whole number from 1 to {INTEGERS[dtype]}" if dtype in INTEGERS else "a positive number"
        raise GradtraceError(f"--input '{text}': the upper bound must be {kind}, and is '{high}'.")
    return value
