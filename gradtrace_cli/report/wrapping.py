"""Breaks lines between words only. rich would cut a long word, which could then not be copied or searched for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

# A command counts as one word, whether it is quoted in a sentence or set on a line of its own.
_WORD = re.compile(r"\S*`gradtrace [^`\n]*`\S*|(?<=^  )(?:gradtrace|torchrun) .*|\S+", re.MULTILINE)


def longest_word(text: Text) -> int:
    """With the indent, if it is the first of its line."""
    lines = text.plain.splitlines()
    first_words = (line[: word.end()] for line in lines if (word := _WORD.search(line)))
    return max(map(cell_len, [*first_words, *_WORD.findall(text.plain)]), default=0)


def wrapped(text: Text, width: int, hang: int = 0) -> list[Text]:
    """A word that is wider than that has a line to itself, and runs over. `hang` indents the lines that go on."""
    if text.cell_len <= width and "\n" not in text.plain:
        return [text]
    lines: list[Text] = []
    for paragraph in text.split(allow_blank=True):
        starts, plain = [0], paragraph.plain
        for word in list(_WORD.finditer(plain))[1:]:
            room = width - hang if starts[-1] else width
            if cell_len(plain[starts[-1] : word.end()]) > room:
                starts.append(word.start())
        pieces = list(paragraph.divide(starts[1:]))
        for piece in pieces:
            piece.rstrip()
        for piece in pieces[1:]:
            piece.pad_left(max(0, min(hang, width - piece.cell_len)))
        lines += pieces
    return lines


def as_they_are(lines: Iterable[Text], console: Console) -> Iterator[Segment]:
    """For `__rich_console__`, so that rich does not wrap the lines again."""
    for line in lines:
        yield from Text.assemble(line).render(console, end="\n")
