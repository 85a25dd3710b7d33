"""Shortens the source of an expression by its structure, so that a long one can still name its result."""

from __future__ import annotations

import ast
import copy

_LONGEST = 60
_DEEPEST = 5


def abbreviated(expression: ast.expr) -> str | None:
    """The source, with its innermost parts left out until it is short enough: `0.1 * F.kl_div(...)`."""
    text, depth = ast.unparse(expression), _DEEPEST
    while len(text) > _LONGEST and depth >= 0:
        text, depth = ast.unparse(_outer_part(expression, depth)), depth - 1
    return text if len(text) <= _LONGEST and text != "..." else None


def _outer_part(node: ast.expr, depth: int) -> ast.expr:
    if isinstance(node, (ast.Name, ast.Constant)):
        return node
    if isinstance(node, ast.Attribute):
        owner = _outer_part(node.value, depth) if depth >= 0 or _is_dotted_name(node) else ast.Constant(...)
        is_left_out = isinstance(owner, ast.Constant) and owner.value is ...
        return ast.Attribute(ast.Name("(...)") if is_left_out else owner, node.attr)
    if isinstance(node, ast.Call) and depth <= 0:
        has_arguments = bool(node.args or node.keywords)
        return ast.Call(_outer_part(node.func, depth - 1), [ast.Constant(...)] if has_arguments else [], [])
    if depth <= 0:
        return ast.Constant(...)
    shorter = copy.copy(node)
    for field, value in ast.iter_fields(node):
        if isinstance(value, ast.expr) and field != "slice":
            setattr(shorter, field, _outer_part(value, depth - 1))
        elif field in ("args", "elts") and isinstance(value, list):
            setattr(shorter, field, [_outer_part(item, depth - 1) for item in value])
    return shorter


def _is_dotted_name(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name)
