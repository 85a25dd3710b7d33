"""Follows a value that has become a Python number or a NumPy array, by reading the source.

Such objects cannot be tagged without changing their type, and `math.exp` would drop a tag anyway. So this works
out which variables the value can reach, whatever the order of the statements, and then which later tensor
operations mention one of them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

from torch import Tensor

from gradtrace_cli.source.positions import CodePosition

# A variable of one function or module, or with None, an attribute of any object.
Slot = tuple[ast.AST | None, str]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COLLECTING = {"append", "extend", "insert", "add", "update", "put", "appendleft", "setdefault"}
_FORM = {"shape", "size", "dtype", "device", "ndim"}


class _Reach:
    """All that one escape can reach."""

    def __init__(self, where: CodePosition) -> None:
        self.cuts = 0
        self.expressions: set[ast.AST] = set()
        self.slots: set[Slot] = set()
        self._returning: set[ast.AST] = set()
        self._callers: list[ast.AST] = []
        current: CodePosition | None = where
        while current is not None:
            if (syntax := current.syntax) is not None:
                self._callers.append(syntax)
            current = current.outer
        if where.syntax is not None:
            self.expressions.add(where.syntax)
            self._spread()

    def _spread(self) -> None:
        nodes = [node for tree in {_scopes(caller)[-1] for caller in self._callers} for node in ast.walk(tree)]
        functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        size = 0
        while size != (size := len(self.slots) + len(self.expressions) + len(self._returning)):
            for node in nodes:
                self._step(node, functions)
            # The call that was running covers what no name shows, such as `model(x)` for `forward`.
            for inner, outer in zip(self._callers, self._callers[1:], strict=False):
                if _scopes(inner)[0] in self._returning:
                    self.expressions.add(outer)

    def _step(self, node: ast.AST, functions: dict[str, ast.FunctionDef]) -> None:
        if isinstance(node, ast.Assign):
            self._assign(node.targets, node.value)
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            self._assign([node.target], node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._assign([node.target], node.iter)
        elif isinstance(node, (ast.Return, ast.Yield)) and node.value and self.mentioned_in(node.value):
            self._returning.add(_scopes(node)[0])
        elif isinstance(node, ast.Lambda) and self.mentioned_in(node.body):
            self._returning.add(node)
        elif isinstance(node, ast.Call):
            self._call(node, functions)

    def _call(self, call: ast.Call, functions: dict[str, ast.FunctionDef]) -> None:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if isinstance(call.func, ast.Attribute) and name in _COLLECTING:
            for argument in call.args:
                self._assign([call.func.value], argument)
        function = functions.get(name)
        if function is not None:
            if function in self._returning:
                self.expressions.add(call)
            parameters = [parameter.arg for parameter in function.args.args if parameter.arg not in ("self", "cls")]
            given = [*zip(parameters, call.args, strict=False), *((k.arg or "", k.value) for k in call.keywords)]
            self.slots.update((function, parameter) for parameter, value in given if self.mentioned_in(value))

    def _assign(self, targets: list[ast.expr], value: ast.expr) -> None:
        for target in targets:
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
                for one_target, one_value in zip(target.elts, value.elts, strict=True):
                    self._assign([one_target], one_value)
            elif self.mentioned_in(value):
                self.slots.update(_assigned_slots(target))

    def mentioned_in(self, expression: ast.AST, variables: Mapping[str, object] | None = None) -> bool:
        """Given the running frame's variables, tensors with history are left out: the graph speaks for those."""
        pending = [expression]
        while pending:
            node = pending.pop()
            if node in self.expressions:
                return True
            if isinstance(node, ast.Name):
                value = variables.get(node.id) if variables else None
                has_history = isinstance(value, Tensor) and value.grad_fn is not None
                if not has_history and any((scope, node.id) in self.slots for scope in _scopes(node)):
                    return True
            elif isinstance(node, ast.Attribute) and (None, node.attr) in self.slots:
                return True
            elif not (isinstance(node, ast.Attribute) and node.attr in _FORM):
                pending.extend(ast.iter_child_nodes(node))
        return False


def _scopes(node: ast.AST) -> list[ast.AST]:
    """The functions around a node, innermost first, and then its module. `executing` supplies the parent links."""
    scopes = []
    while (parent := getattr(node, "parent", None)) is not None:
        node = parent
        if isinstance(node, _FUNCTIONS):
            scopes.append(node)
    return [*scopes, node]


def _assigned_slots(target: ast.expr) -> Iterator[Slot]:
    if isinstance(target, ast.Name):
        yield _scopes(target)[0], target.id
    elif isinstance(target, ast.Attribute):
        yield from _assigned_slots(target.value) if target.attr == "data" else [(None, target.attr)]
    elif isinstance(target, (ast.Subscript, ast.Starred)):
        yield from _assigned_slots(target.value)
    elif isinstance(target, (ast.Tuple, ast.List)):
        for element in target.elts:
            yield from _assigned_slots(element)


class NumberTrails:
    """The account of where Python numbers that were taken out of tensors may flow in the source."""

    def __init__(self) -> None:
        self.reaches: dict[CodePosition, _Reach] = {}
        self._reaching: dict[CodePosition, list[_Reach]] = {}

    def add(self, where: CodePosition, cuts: int) -> None:
        if where not in self.reaches:
            self.reaches[where] = _Reach(where)
            self._reaching.clear()
        self.reaches[where].cuts |= cuts

    def may_reach(self, where: CodePosition) -> bool:
        return bool(self.reaches) and self._reaching.get(where) != []

    def is_worked_out(self, where: CodePosition) -> bool:
        return where in self._reaching

    def work_out(self, where: CodePosition, variables: Mapping[str, object]) -> None:
        syntax = where.syntax
        statement = getattr(syntax, "parent", None)
        if isinstance(statement, ast.Assign) and syntax in statement.targets:
            syntax = statement.value  # `buffer[i] = value`
        elif isinstance(syntax, ast.stmt) and hasattr(syntax, "body"):
            syntax = getattr(syntax, "iter", None)  # a DataLoader's work is charged to the whole loop
        self._reaching[where] = [
            reach for reach in self.reaches.values() if syntax is not None and reach.mentioned_in(syntax, variables)
        ]

    def cuts_reaching(self, where: CodePosition) -> int:
        cuts = 0
        for reach in self._reaching[where]:
            cuts |= reach.cuts
        return cuts


def adds_a_literal(where: CodePosition) -> bool:
    """In `f(x.item()) + 1e-8` the number that is added is not the one that escaped."""
    syntax = where.syntax
    return isinstance(syntax, ast.BinOp) and ast.Constant in (type(syntax.left), type(syntax.right))
