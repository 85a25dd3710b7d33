"""Tells from the user's source whether a name can ever be bound."""

from __future__ import annotations

import ast
import re

import executing

from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.source.positions import USER, Positions


def may_yet_be_bound(name: str, positions: Positions) -> bool:
    """Whether each word of a name is a name or a key somewhere in the user's code. Comments and prose do not count."""
    spelling = parse_name(name)
    if spelling.line is not None:
        return True
    files = {code.code.co_filename for code in positions.codes.values() if code.kind == USER}
    known = {"weight", "bias"}.union(*map(_words_in, files))
    return known.issuperset(re.findall(r"[^\W\d]\w*", spelling.stem))


def _words_in(file: str) -> set[str]:
    tree = executing.Source.for_filename(file).tree
    whole = getattr(tree, "parent", tree)  # of a cell, its notebook
    nodes = ast.walk(whole) if whole else ()
    return {value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, str)}
