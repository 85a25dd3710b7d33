"""Makes the source of a notebook's cells as easy to find as that of a file."""

from __future__ import annotations

import ast
import io
import linecache

import executing


class CellSources:
    """The syntax trees of a notebook's cells. They share their variables, so they get one parent, as a script."""

    def __init__(self) -> None:
        self._notebook = ast.Module([], [])

    def add(self, file: str, source: str) -> None:
        # With no time of change, linecache never looks for the file.
        linecache.cache[file] = (len(source), None, io.StringIO(source).readlines(), file)
        tree = executing.Source.for_filename(file).tree
        if tree is not None and getattr(tree, "parent", None) is not self._notebook:
            tree.parent = self._notebook  # type: ignore[attr-defined]
            self._notebook.body.append(tree)  # type: ignore[arg-type]
