"""Patterns that stand for many names: `*.mlp`, `h.?.attn`, `h.[01].*` and `h.{0-4,7}.mlp`."""

from __future__ import annotations

import re

from gradtrace_cli.model.errors import GradtraceError

_RUN = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_RANGES = rf"\{{{_RUN}(?:,{_RUN})*\}}"
_CLASS = r"\[!?(?:\w(?:-\w)?)+\]"
_TOKEN = re.compile(rf"(?P<ranges>{_RANGES})|(?P<set>{_CLASS})|.", re.DOTALL)
_MOST_NUMBERS = 100_000


def is_glob(text: str) -> bool:
    """`h#*` is a name, and a subscript never follows a dot."""
    return re.search(rf"[*?]|{_RANGES}|\.{_CLASS}", text.strip().removesuffix("#*")) is not None


def glob_pattern(text: str) -> str:
    """A regular expression. `*` crosses dots, and `[0]` matches both the digit and the subscript."""
    return "".join(map(_translate, _TOKEN.finditer(re.sub(r"\*+", "*", text.strip()))))


def _translate(token: re.Match[str]) -> str:
    text = token[0]
    if token["ranges"]:
        return f"(?:{'|'.join(map(str, _numbers(text)))})"
    if token["set"]:
        if any(first > last for first, last in re.findall(r"(\w)-(\w)", text)):
            raise GradtraceError(f"{text}: a range must run upward.")
        return f"(?:{text.replace('!', '^')}|{re.escape(text)})"
    return {"*": ".*", "?": "."}.get(text, re.escape(text))


def _numbers(ranges: str) -> list[int]:
    runs = [range(int(ends[0]), int(ends[-1]) + 1) for ends in (run.split("-") for run in ranges[1:-1].split(","))]
    if not all(runs) or sum(map(len, runs)) > _MOST_NUMBERS:
        raise GradtraceError(f"{ranges}: a range must run upward, and cover at most {_MOST_NUMBERS:,} numbers.")
    return [number for run in runs for number in run]
