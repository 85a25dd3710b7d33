"""Names the terms that no variable holds any more when backward is called.

    return recon + 0.1 * F.kl_div(...)    # `recon` is gone with its function, and the other never had a name

An addition keeps neither operand for backward, so they must be caught as they are added. That takes a wrapper around
`+` and `-` of tensors, which is there only while a loss has such terms.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtrace_cli.monitoring.naming import Naming
from gradtrace_cli.monitoring.sums import Named, VariableFinder, note_on, parts_of, sum_behind
from gradtrace_cli.source.abbreviations import abbreviated
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import grad_fn_of, in_backward, is_transforming
from gradtrace_cli.torch_compat.wrappers import has_compiled_anything, is_compiler_loaded


class _Statement(NamedTuple):
    operands: tuple[str | None, str | None]  # as they are written
    assigns: frozenset[str]


class Additions:
    """The wrapper around `+` and `-`, which notes on the nodes of two scalars what the script calls them."""

    def __init__(self, naming: Naming, safely: Callable[..., object]) -> None:
        self._naming, self._safely = naming, safely
        self._variables = VariableFinder()
        self._statements: dict[object, _Statement | None] = {}  # by place; None inside torch
        self._patches: Patches | None = None

    @property
    def is_on(self) -> bool:
        return self._patches is not None

    def start(self) -> None:
        """Compiled code is left as it is."""
        if self._patches is None and not has_compiled():
            self._patches = Patches()
            for name in ("__add__", "__sub__", "__iadd__", "__isub__"):
                self._patches.set(Tensor, name, self._wrapped(getattr(Tensor, name)))

    def stop(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()

    def _wrapped(self, original: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
        def add(left: Tensor, right: Any) -> Tensor:
            if not torch.compiler.is_compiling() and _is_scalar(left) and _is_scalar(right) and torch.is_grad_enabled():
                self._safely(self._see, left, right, sys._getframe(1))
            return original(left, right)

        return add

    def _see(self, left: Tensor, right: Tensor, frame: FrameType) -> None:
        nodes = [node for node in (grad_fn_of(left), grad_fn_of(right)) if node is not None]
        if not nodes or is_transforming() or in_backward():
            return
        place = id(frame.f_code), frame.f_lasti
        if place not in self._statements:
            self._statements[place] = self._statement_at(frame)
        if (statement := self._statements[place]) is None:
            return
        with self._naming.scope([frame]) as scope:
            variables = self._variables.among(None if self._variables.knows(place) else sum_behind(nodes), scope, place)
        for node, named in variables.items():
            if named.name not in statement.assigns:
                note_on(node, named)
        for operand, text in zip((left, right), statement.operands, strict=True):
            node = grad_fn_of(operand)
            if node is None or text is None:
                continue
            if text not in statement.assigns:
                note_on(node, Named(text, operand, False))
            elif len(parts_of(node)) < 2:  # the first value of a running total
                note_on(node, Named(f"{text}#1", operand, False))

    def _statement_at(self, frame: FrameType) -> _Statement | None:
        position = self._naming.position_of(frame)
        if position is None:
            return None
        syntax = position.syntax
        if isinstance(syntax, ast.AugAssign):
            total = ast.unparse(syntax.target)
            return _Statement((total, abbreviated(syntax.value)), frozenset([total]))
        if not isinstance(syntax, ast.BinOp):  # as in sum(...)
            return _Statement((None, None), frozenset())
        statement: Any = syntax
        while isinstance(statement, ast.BinOp):
            statement = getattr(statement, "parent", None)
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        return _Statement((abbreviated(syntax.left), abbreviated(syntax.right)), frozenset(map(ast.unparse, targets)))


def _is_scalar(value: object) -> bool:
    return type(value) is Tensor and value.dim() == 0


def has_compiled() -> bool:
    return is_compiler_loaded() and has_compiled_anything()
