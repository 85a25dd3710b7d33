"""Finds the `return` of a custom backward that left an edge empty, zero or not finite."""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from gradtrace_cli.capture.events import CheckedCall
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.model.evidence import BackwardReturn
from gradtrace_cli.model.trace import Location, norm_or_zero
from gradtrace_cli.source.positions import USER, shown_path
from gradtrace_cli.torch_compat.nodes import custom_backward


class BackwardReturns(Probe):
    provides = (BackwardReturn,)

    def after_backward(self, checked: CheckedCall) -> Iterator[BackwardReturn]:
        trace = checked.seen.trace
        for index, edge in enumerate(trace.edges):
            if trace.nodes[edge.consumer].custom and not 0 < norm_or_zero(edge.grad) < math.inf:
                location = self._return_of(custom_backward(checked.built.graph.nodes[edge.consumer]))
                if location is not None:
                    yield BackwardReturn(index, location)

    def _return_of(self, backward: Callable[..., Any]) -> Location | None:
        function = inspect.unwrap(backward)
        try:
            lines, first = inspect.getsourcelines(function)
            tree = ast.parse(textwrap.dedent("".join(lines)))
        except (OSError, TypeError, SyntaxError):
            return None
        returns = [node for node in ast.walk(tree) if isinstance(node, ast.Return)]
        file = function.__code__.co_filename
        if not returns or self.forward.positions.kind_of_file(file) != USER:
            return None
        line = max(returns, key=lambda node: ("None" in ast.unparse(node), node.lineno)).lineno
        return Location(shown_path(file), first + line - 1, "backward", lines[line - 1].strip())
