"""What a project has accepted once and for all: `[tool.gradtrace]` in pyproject.toml, and comments in its source."""

from __future__ import annotations

import re
import tokenize
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from gradtrace_cli.findings.kinds import EVERY_KIND, Ignore, known_kind, nearest, parse_ignore
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Location

_KEYS = ("ignore",)
_COMMENT = re.compile(r"(?i)#\s*gradtrace\s*:\s*ignore\b(?:\s*\[(?P<kinds>[^\]]*)\]?|(?P<slip>\(|\s*=))?")


def project_ignores(start: Path, kinds: Collection[str]) -> list[Ignore]:
    """From the nearest pyproject.toml that has our table, at `start` or above it. One list serves all commands."""
    start = start.absolute()
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        if path.is_file() and (table := _table_in(path)) is not None:
            ignores = [parse_ignore(text, EVERY_KIND, f"{path}: ignore") for text in _ignore_list(table, path)]
            return [ignore for ignore in ignores if ignore[0] in kinds]
    return []


def _table_in(path: Path) -> Any:
    try:
        tools = msgspec.toml.decode(path.read_text("utf-8-sig")).get("tool")
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise GradtraceError(f"Cannot read {path}, which may have settings for gradtrace: {error}.") from error
    tables = {name.lower(): table for name, table in tools.items()} if isinstance(tools, dict) else {}
    return tables.get("gradtrace")


def _ignore_list(table: Any, path: Path) -> list[str]:
    try:
        settings = {key.lower(): value for key, value in msgspec.convert(table, dict[str, Any]).items()}
        listed = msgspec.convert(settings.get("ignore", []), list[str] | str)
    except msgspec.ValidationError as error:
        raise GradtraceError(f'{path}: [tool.gradtrace] takes a list, as in ignore = ["unused"]. {error}.') from error
    for key in settings.keys() - set(_KEYS):
        raise GradtraceError(f"{path}: [tool.gradtrace] has no key '{key}'. Did you mean {nearest(key, _KEYS)}?")
    texts: list[str] = [listed] if isinstance(listed, str) else listed
    return texts


def kinds_silenced_at(location: Location | None) -> Collection[str]:
    """Those that a comment on a line names. With no list, it silences every kind."""
    kinds: list[str] = []
    for comment in _COMMENT.finditer(location.text if location else ""):
        if comment["slip"]:  # it would pass for a comment with no list, and silence more than was meant
            raise GradtraceError(f"{location}: the kinds go in square brackets, as in `# gradtrace: ignore[cut]`.")
        words = EVERY_KIND if comment["kinds"] is None else re.findall(r"[^\s,;'\"]+", comment["kinds"])
        kinds += [known_kind(word, EVERY_KIND, str(location)) for word in words]
    return kinds


def check_comments_in(script: Path) -> None:
    """So that a misspelt kind is an error before the script has run, and not after."""
    # If the script cannot be read, Python will say why when it runs.
    with suppress(OSError, SyntaxError, UnicodeError, tokenize.TokenError), script.open("rb") as file:
        for token in tokenize.tokenize(file.readline):
            if token.type == tokenize.COMMENT:
                kinds_silenced_at(Location(str(script), token.start[0], text=token.string))
