"""Names for tensors that a library made. Its variables are not watched, so they are read from its source lines."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from gradtrace_cli.model.trace import Trace

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_ALIASES = {"chunk": "split", "split_with_sizes": "split", "reshape": "view", "contiguous": "clone"}


def library_variables(trace: Trace) -> dict[str, list[int]]:
    """The values of each variable, oldest first. A name that the user has too is left to the user."""
    names = trace.names
    taken = {*names.variables, *names.modules, *names.module_variables, *names.parameters}
    taken.update(local.name for local in names.locals)
    variables: dict[str, list[int]] = defaultdict(list)
    for target, tensor in _assigned_values(trace):
        if target != "_" and target not in taken:
            variables[target].append(tensor)
    named = {tensor for values in variables.values() for tensor in values}
    for index, value in enumerate(trace.tensors):
        function = _returned_by(trace, index) if value.shape == () and index not in named else None
        if function is not None and function not in taken:
            variables[function].append(index)
    return dict(variables)


def _assigned_values(trace: Trace) -> Iterator[tuple[str, int]]:
    """Each variable that a library's line assigns, with the tensor that it got."""
    for index, node in enumerate(trace.nodes):
        line = node.site.library
        assignment = None if line is None or line.in_torch else _assignment(line.text)
        if assignment is None:
            continue
        targets, operation = assignment
        made = trace.outputs[index]
        if operation == _ALIASES.get(node.op, node.op) and len(made) == len(targets) and _ends_its_line(trace, index):
            yield from zip(targets, made, strict=True)


def numbered_library_names(trace: Trace) -> dict[int, str]:
    """By tensor, as they can be typed back in."""
    variables = library_variables(trace).items()
    return {tensor: f"{name}#{number}" for name, values in variables for number, tensor in enumerate(values, 1)}


def _returned_by(trace: Trace, tensor: int) -> str | None:
    """The library's function that a value was made in and then left. A loss with no variable goes by that."""
    line = trace.site_of(tensor).library
    if line is None or line.in_torch or not line.function.isidentifier():
        return None
    users = (trace.nodes[trace.edges[edge].consumer].site.library for edge in trace.uses[tensor])
    stays = any(user is not None and (user.file, user.function) == (line.file, line.function) for user in users)
    return None if stays else line.function


def _ends_its_line(trace: Trace, node: int) -> bool:
    """In `y = a + b + c`, only the second sum is y."""
    found = trace.nodes[node]
    users = (trace.nodes[trace.edges[edge].consumer] for tensor in trace.outputs[node] for edge in trace.uses[tensor])
    return not any(user.call == found.call and user.site.library == found.site.library for user in users)


@lru_cache(maxsize=4096)
def _assignment(text: str) -> tuple[list[str], str] | None:
    """The variables that a line assigns, and the operation that gives their values. None if either is in doubt."""
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # such as one line of a longer statement
        return None
    if isinstance(statement, ast.AugAssign):
        statement = ast.Assign([statement.target], ast.BinOp(statement.target, statement.op, statement.value))
    if not isinstance(statement, ast.Assign):
        return None
    target, operation = statement.targets[0], _operation(statement.value)
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    targets = [part.id for part in parts if isinstance(part, ast.Name)]
    if operation is None or len(targets) != len(parts) or _is_also_an_argument(statement.value, operation):
        return None
    return targets, operation


def _is_also_an_argument(value: ast.expr, operation: str) -> bool:
    """In `y = helper(a * b) * c`, the first product leaves the line too, and is not y."""
    calls = (part for part in ast.walk(value) if isinstance(part, ast.Call))
    arguments = (argument for call in calls for argument in (*call.args, *call.keywords))
    return any(_operation(part) == operation for argument in arguments for part in ast.walk(argument))


def _operation(expression: ast.AST) -> str | None:
    if isinstance(expression, ast.BinOp):
        return _OPERATORS.get(type(expression.op))
    if isinstance(expression, ast.Call) and isinstance(expression.func, ast.Attribute):
        return _ALIASES.get(expression.func.attr, expression.func.attr)
    return None
