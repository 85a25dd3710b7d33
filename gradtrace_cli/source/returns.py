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
    writes = [node for node in ast.walk(tree) if isinstance(node, ast.expr) and _variable_written(node) == result.id]
    return max((node.lineno for node in writes), default=returned.lineno)


def _variable_written(node: ast.expr) -> str | None:
    """As `grad` is by `grad = ...`, `grad[rows] += ...` and `grad.mul_(...)`."""
    if isinstance(node, ast.Attribute) and node.attr.endswith("_"):
        node = node.value
    elif not isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
