"""Completes commands, their flags, and the names of tensors and modules."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import typer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.naming import every_name

_WORD = re.compile(r"""(?:'[^']*'?|"[^"]*"?|[^\s'"])+""")  # its last quote may still be open
_NEEDS_QUOTES = re.compile(r"""[\s'"\\]""")
_MOST_OFFERED = 200


class Completions(Completer):
    """What Tab offers in the shell."""

    def __init__(self, commands: Mapping[str, Any], own_commands: Iterable[str], trace: Trace) -> None:
        self._commands, self._first_words, self._trace = commands, [*commands, *own_commands], trace

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        words = list(_WORD.finditer(document.text_before_cursor))
        typed = words.pop()[0] if words and words[-1].end() == document.cursor_position else ""
        before = [word[0] for word in words]
        flags = _flags_of(self._commands[before[0]]) if before and before[0] in self._commands else {}
        value = flags.get(before[-1], "") if before else ""  # as --help shows the value that is being typed
        if value == "FILE" or before[-1:] == [">"] or (before[:1] == ["diff"] and not typed.startswith("-")):
            yield from PathCompleter().get_completions(Document(typed), complete_event)
            return
        for word in self._words_like(typed, before, value, flags)[:_MOST_OFFERED]:
            yield Completion(shlex.quote(word) if _NEEDS_QUOTES.search(word) else word, -len(typed), word)

    def _words_like(self, typed: str, before: list[str], value: str, flags: Iterable[str]) -> list[str]:
        if value in ("NAME", "GLOB"):
            return self._names_like(typed.strip("'"))
        known = flags
        if before in ([], ["help"]):
            known = self._first_words
        elif value:
            known = re.findall(r"[\w-]+", value) if "|" in value else []
        return [word for word in known if word.startswith(typed)]

    @cached_property
    def _names(self) -> list[str]:
        names = [*(name for _, name in every_name(self._trace)), *filter(None, self._trace.names.modules)]
        repeated = {name.removesuffix("#2") for name in names if name.endswith("#2")}
        useful = [name for name in names if not name.endswith("#1") or name.removesuffix("#1") in repeated]
        return sorted(dict.fromkeys(useful), key=lambda name: len(re.findall("[.#]", name)))

    def _names_like(self, typed: str) -> list[str]:
        """One part of a path at a time, as with folders. If no name starts so, those that have it inside."""
        for before in ("", ".*?"):
            next_part = re.compile(rf"{before}{re.escape(typed)}.?[^.#]*")
            if parts := [match[0] for name in self._names if (match := next_part.match(name))]:
                break
        return list(dict.fromkeys(parts))


def _flags_of(command: Any) -> dict[str, str]:
    """Each flag with its value as --help shows it: NAME, [path|edge], or nothing for a switch."""
    context, flags = typer.Context(command), {}
    for parameter in command.params:
        shown = (parameter.get_help_record(context) or [""])[0]
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if flag.startswith("-"):
                flags[flag] = "" if parameter.is_flag else shown.rpartition(" ")[2]
    return flags
