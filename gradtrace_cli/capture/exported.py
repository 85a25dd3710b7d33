"""Runs a torch.export program node by node, so that each gets its original line and module."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from gradtrace_cli.capture.modules import ModuleCalls
from gradtrace_cli.capture.observer import Observer
from gradtrace_cli.capture.records import ModuleCall
from gradtrace_cli.model.trace import Location

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)\n?((?!\s*File ").*)')


class _Run:
    """One call of an exported program."""

    def __init__(self, program: fx.GraphModule, observer: Observer, calls: ModuleCalls) -> None:
        self._program, self._observer, self._calls = program, observer, calls
        self._outside = observer.here()
        self._open: list[tuple[str, ModuleCall]] = []
        self._latest: object = None

    def finish(self) -> None:
        self._follow_modules({})

    def run_node(self, node: fx.Node, described: fx.Node, run: Callable[[fx.Node], Any]) -> Any:
        """Run a node, at the line and in the module of `described`."""
        observer, before = self._observer, self._observer.pinned
        stack = _FRAME.findall(described.meta.get("stack_trace") or "")
        frames = tuple(Location(file, int(line), name, text.strip()) for file, line, name, text in reversed(stack))
        observer.pinned = observer.positions.from_model_file(self._outside, frames)
        try:
            self._follow_modules({key: entry for key, entry in described.meta["nn_module_stack"].items() if entry[0]})
            result = run(node)
        finally:
            observer.pinned = before
        # An operation with several results is followed by one getitem for each.
        if node is described and result is not None and (node.target is not operator.getitem or node.args[1] == 0):
            self._latest = result
        return result

    def _follow_modules(self, stack: dict[str, tuple[str, object]]) -> None:
        while self._open and self._open[-1][0] not in stack:
            self._calls.leave(self._open.pop()[1], self._latest)
        for key, (path, kind) in list(stack.items())[len(self._open) :]:
            name = getattr(kind, "__name__", str(kind)).rsplit(".", 1)[-1]
            where = self._observer.pinned or self._outside
            self._open.append((key, self._calls.enter(self._program, where, (path, name))))


class _Interpreter(fx.Interpreter):
    """The body of a `with torch.no_grad():` or `with torch.autocast():` is a graph of its own, and is opened too."""

    def __init__(self, module: fx.GraphModule, run: _Run) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._run = run

    def run_node(self, n: fx.Node) -> Any:
        described = n if _is_described(n) else None
        if _runs_block(n):
            holder = next(arg for arg in n.all_input_nodes if isinstance(self.env[arg], fx.GraphModule))
            block: Any = self.env[holder]
            self.env[holder] = _Interpreter(block, self._run).run
            described = next(filter(_is_described, block.graph.nodes), None)
        elif n.target is operator.getitem and _runs_block(n.all_input_nodes[0]):
            described = None  # it carries the module of the node inside that made it, which has been entered already
        return super().run_node(n) if described is None else self._run.run_node(n, described, super().run_node)


def _runs_block(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def _is_described(node: fx.Node) -> bool:
    return node.op == "call_function" and bool(node.meta.get("nn_module_stack"))


class ExportOpener:
    def __init__(self, observer: Observer, calls: ModuleCalls) -> None:
        self._observer, self._calls = observer, calls

    def __call__(self, module: nn.Module) -> Callable[..., Any] | None:
        if not isinstance(module, fx.GraphModule) or not any("val" in node.meta for node in module.graph.nodes):
            return None
        plain_forward = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(plain_forward).bind(*args, **kwargs)
            run = _Run(module, self._observer, self._calls)
            result = _Interpreter(module, run).run(*bound.arguments.values())
            run.finish()
            return result

        return forward
