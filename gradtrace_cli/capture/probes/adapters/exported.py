"""Runs a torch.export program node by node, so that each gets its original line and module."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from gradtrace_cli.capture.probes.tracing.modules import enter_module, leave_module
from gradtrace_cli.capture.records import ModuleCall
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.torch_compat.exports import is_described, is_exported, modules_around, runs_block, stack_of


class _ExportRun:
    """One call of an exported program."""

    def __init__(self, program: fx.GraphModule, session: Session) -> None:
        self._program, self._session = program, session
        self._outside = session.here()
        self._open: list[tuple[str, ModuleCall]] = []
        self._latest: object = None

    def finish(self) -> None:
        self._follow_modules({})

    def run_node(self, node: fx.Node, described: fx.Node, run: Callable[[fx.Node], Any]) -> Any:
        """Run a node, at the line and in the module of `described`."""
        session, before = self._session, self._session.pinned
        session.pinned = session.forward.positions.from_model_file(self._outside, stack_of(described))
        try:
            self._follow_modules(modules_around(described))
            result = run(node)
        finally:
            session.pinned = before
        # An operation with several results is followed by one getitem for each.
        if node is described and result is not None and (node.target is not operator.getitem or node.args[1] == 0):
            self._latest = result
        return result

    def _follow_modules(self, stack: dict[str, tuple[str, str]]) -> None:
        while self._open and self._open[-1][0] not in stack:
            leave_module(self._session, self._open.pop()[1], self._latest)
        for key, (path, kind) in list(stack.items())[len(self._open) :]:
            where = self._session.pinned or self._outside
            self._open.append((key, enter_module(self._session, self._program, where, (path, kind))))


class _Interpreter(fx.Interpreter):
    """The body of a `with torch.no_grad():` or `with torch.autocast():` is a graph of its own, and is opened too."""

    def __init__(self, module: fx.GraphModule, run: _ExportRun) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._run = run

    def run_node(self, n: fx.Node) -> Any:
        described = n if is_described(n) else None
        if runs_block(n):
            holder = next(arg for arg in n.all_input_nodes if isinstance(self.env[arg], fx.GraphModule))
            block: Any = self.env[holder]
            self.env[holder] = _Interpreter(block, self._run).run
            described = next(filter(is_described, block.graph.nodes), None)
        elif n.target is operator.getitem and runs_block(n.all_input_nodes[0]):
            described = None  # it carries the module of the node inside that made it, which has been entered already
        return super().run_node(n) if described is None else self._run.run_node(n, described, super().run_node)


class ExportInsides(Probe):
    """A probe that runs an exported program through an interpreter, in place of its forward."""

    def open_module(self, module: nn.Module) -> Callable[..., Any] | None:
        if not isinstance(module, fx.GraphModule) or not is_exported(module):
            return None
        plain_forward = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(plain_forward).bind(*args, **kwargs)
            run = _ExportRun(module, self.session)
            result = _Interpreter(module, run).run(*bound.arguments.values())
            run.finish()
            return result

        return forward
