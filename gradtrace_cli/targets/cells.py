"""Reads a notebook's code cells, and makes Python of each without moving a line."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import nbformat

from gradtrace_cli.model.errors import GradtraceError

# These magics only measure or silence code. IPython would compile that code by itself, and it would lose its lines.
_AROUND_CELL = re.compile(r"\A(\s*)%%(?:(?:time|prun|capture)(?: +-.*)?|capture +(?P<into>\w+)) *$", re.MULTILINE)
_AROUND_LINE = re.compile(r"^([ \t]*(?:[\w.,() ]+= *)?)%(?:time|prun) +(?=[\w(\[])", re.MULTILINE)
# Colab allows comments, such as its `#@title`, above a cell's magic.
_COMMENTS_ABOVE_MAGIC = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)+(?=%%)")


@dataclass
class CodeCell:
    """One code cell of a notebook."""

    file: str  # what its lines are named by, such as /home/me/train.ipynb:cell_3
    text: str
    may_raise: bool

    @property
    def captured_as(self) -> str | None:
        """The variable that `%%capture NAME` puts the cell's output in."""
        match = _AROUND_CELL.match(self.text)
        return match["into"] if match else None

    def as_python(self, transform: Callable[[str], str]) -> str:
        """`transform` is IPython's. It drops leading blank lines and joins continued ones, so those are put back."""
        text = _AROUND_LINE.sub(r"\1", _AROUND_CELL.sub(r"\1", self.text))
        skipped = text[: len(text) - len(text.lstrip())].count("\n")
        written, lines = text.rstrip().split("\n")[skipped:], transform(text).rstrip().split("\n")
        matcher = difflib.SequenceMatcher(None, _stripped(written), _stripped(lines), autojunk=False)
        kept: list[str] = []
        for _, _, written_end, start, end in matcher.get_opcodes():
            kept += lines[start:end]
            kept += [""] * (written_end - len(kept))
        return "\n" * skipped + "\n".join(kept) + "\n"


def _stripped(lines: list[str]) -> list[str]:
    return [line.strip() for line in lines]


def _tidied(source: str) -> str:
    text = re.sub(r"\r\n?", "\n", source)
    return _COMMENTS_ABOVE_MAGIC.sub(lambda comments: "\n" * comments[0].count("\n"), text)


def read_cells(path: str) -> list[CodeCell]:
    """Numbered as Jupyter numbers them after "Restart and run all": code cells that are not empty, from 1."""
    try:
        notebook = nbformat.convert(nbformat.reader.reads(Path(path).read_bytes()), 4)  # type: ignore[no-untyped-call]
        language = notebook.metadata.get("kernelspec", {}).get("language", "python").lower()
        if unknown := {cell.cell_type for cell in notebook.cells} - {"code", "markdown", "raw"}:
            raise ValueError(f"a cell's type is {min(unknown)!r}, and not code, markdown or raw.")
        code = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
        tagged = [(_tidied(cell.source), cell.metadata.get("tags", ())) for cell in code]
    except (ValueError, AttributeError, KeyError, TypeError, nbformat.ValidationError) as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise GradtraceError(f"{path} is not a notebook that Jupyter could open: {reason}") from None
    if not language.startswith("python"):
        raise GradtraceError(f"{path} is a notebook in {language}, and gradtrace runs only Python.")
    if not code:
        raise GradtraceError(f"{path} has no code cells.")
    run = [(text, tags) for text, tags in tagged if "skip-execution" not in tags]
    return [
        CodeCell(f"{os.path.abspath(path)}:cell_{number}", text, "raises-exception" in tags)
        for number, (text, tags) in enumerate(run, 1)
    ]
