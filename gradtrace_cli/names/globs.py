"""The grammar of patterns, which stand for many names: `*.mlp`, `h.?.attn`, `h.[01].*` and `h.{0-4,7}.mlp`."""

from __future__ import annotations

import itertools
import math
import re

from gradtrace_cli.model.errors import GradtraceError

_RUN = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
RANGES = rf"\{{{_RUN}(?:,{_RUN})*\}}"
_SET_OF_WORD_CHARACTERS = r"\[!?(?:\w(?:-\w)?)+\]"
# The brackets of `states[*]`, `states[{0-2}]` and `batch["x"]` are a subscript, and never a set of characters.
_SET = r"""\[[^\[\]{}*?"']+\]"""
_TOKEN = re.compile(rf"(?P<ranges>{RANGES})|(?P<set>{_SET})|.", re.DOTALL)
_MOST_NUMBERS = 100_000


def is_glob(text: str) -> bool:
    """Whether a text can only be a pattern. `h#*` and `x[0]` are names; a subscript never follows a dot."""
    return re.search(rf"[*?]|{RANGES}|\.{_SET_OF_WORD_CHARACTERS}", text.strip().removesuffix("#*")) is not None


def check_glob(text: str) -> None:
    """Refuses a malformed pattern, so that it need not cost a run."""
    for ranges in re.findall(RANGES, text):
        _numbers(ranges)
    for characters in re.findall(_SET_OF_WORD_CHARACTERS, text) if is_glob(text) else ():
        if any(first > last for first, last in re.findall(r"(\w)-(\w)", characters)):
            raise GradtraceError(f"{characters}: a range must run upward.")


def glob_regex(text: str) -> re.Pattern[str]:
    """For `fullmatch`. `*` crosses dots, `[0]` matches both the digit and the subscript, and `h` matches `h#2`."""
    check_glob(text)
    first, *after_stars = ("".join(map(_translate, _TOKEN.finditer(part))) for part in re.split(r"\*+", text))
    # A part between two stars keeps the first place where it fits, or `*a*a*a*a*b` would take exponential time.
    middle = "".join(f"(?=(?P<part{at}>.*?{part}))(?P=part{at})" for at, part in enumerate(after_stars[:-1]))
    last = f".*{after_stars[-1]}" if after_stars else ""
    return re.compile(f"{first}{middle}{last}(?:#[0-9]+)?")


def expand_ranges(text: str) -> list[str]:
    """`h.{0-1}.mlp.{0,2}` gives the four names that it stands for. A text with no range gives itself."""
    parts = re.split(f"({RANGES})", text)
    choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
    if math.prod(map(len, choices)) > _MOST_NUMBERS:
        raise GradtraceError(f"'{text}': its ranges may cover at most {_MOST_NUMBERS:,} names.")
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _translate(token: re.Match[str]) -> str:
    text = token[0]
    if token["ranges"]:
        return f"(?:{'|'.join(_numbers(text))})"
    if token["set"]:
        return f"(?:{_one_character_of(text[1:-1])}|{re.escape(text)})"
    return "." if text == "?" else re.escape(text)


def _one_character_of(members: str) -> str:
    spans = [(span[0], span[-1]) for span in re.findall(r".-.|.", members.removeprefix("!"))]
    listed = "|".join(f"[{re.escape(first)}-{re.escape(last)}]" for first, last in spans if first <= last)
    is_listed = listed or "(?!)"
    return f"(?!{is_listed})." if members.startswith("!") else f"(?={is_listed})."


def _numbers(ranges: str) -> list[str]:
    runs = [range(int(ends[0]), int(ends[-1]) + 1) for ends in (run.split("-") for run in ranges[1:-1].split(","))]
    if not all(runs) or sum(map(len, runs)) > _MOST_NUMBERS:
        raise GradtraceError(f"{ranges}: a range must run upward, and cover at most {_MOST_NUMBERS:,} numbers.")
    return [str(number) for run in runs for number in run]
