"""Finds the line of a custom backward that gives one of its results."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from gradtrace_cli.model.trace import Location
from gradtrace_cli.source.positions import shown_path


def return_line(backward: Callable[..., Any], position: int | None = None) -> Location | None:
    """With a `position`, the line that last assigns that result, if it is a variable. Else the `return`."""
    function = inspect.unwrap(backward)
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, TypeError, SyntaxError):
        return None
    returns = [node for node in ast.walk(tree) if isinstance(node, ast.Return)]
    if not returns:
        return None
    if position is None:
        line = max(returns, key=lambda node: ("None" in ast.unparse(node), node.lineno)).lineno
    else:
        line = _assignment_of(tree, max(returns, key=lambda node: node.lineno), position)
    return Location(shown_path(function.__code__.co_filename), first + line - 1, "backward", lines[line - 1].strip())


def _assignment_of(tree: ast.AST, returned: ast.Return, position: int) -> int:
    results = returned.value.elts if isinstance(returned.value, ast.Tuple) else [returned.value]
    result = results[position] if position < len(results) else None
    if not isinstance(result, ast.Name):
        return returned.lineno
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return max((node.lineno for node in stores if node.id == result.id), default=returned.lineno)
