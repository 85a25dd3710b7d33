"""Everything that watches a forward pass, switched on together and undone together."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType, TracebackType
from typing import Any, ClassVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from gradtrace_cli.capture import stacks
from gradtrace_cli.capture.exported import ExportOpener
from gradtrace_cli.capture.modules import ModuleCalls
from gradtrace_cli.capture.observer import Observer, ValueChecks
from gradtrace_cli.capture.optimizers import Optimizers
from gradtrace_cli.capture.records import Origin, next_order, tensors_in
from gradtrace_cli.capture.requested_names import Purpose
from gradtrace_cli.capture.torchscript import TorchScriptOpener
from gradtrace_cli.capture.wrapped_calls import watch_unseen_calls
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.source.positions import CodePosition, Positions
from gradtrace_cli.torch_compat.engine import BackwardCall, intercept_backward
from gradtrace_cli.torch_compat.jit import torchscript_optimized
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.stamps import NodeStamps
from gradtrace_cli.torch_compat.tensors import in_backward, is_batched, is_transforming, remove_mode

# Gets a backward call, its place and the user's frames, innermost first. It runs the call, or raises.
BackwardHandler = Callable[[BackwardCall, CodePosition, list[FrameType]], Any]


class Session:
    active: ClassVar[Session | None] = None

    def __init__(self, on_backward: BackwardHandler, value_checks: ValueChecks = "none") -> None:
        self.remarks: list[str] = []
        self.positions = Positions()
        self.observer = Observer(self.positions, value_checks, self.remark)
        self.calls = ModuleCalls(self.observer)
        self.calls.openers += [TorchScriptOpener(self.observer, self.calls), ExportOpener(self.observer, self.calls)]
        self.optimizers = Optimizers(self.observer)
        self.models: list[nn.Module] = []  # named by the user, whether or not they run
        self.on_nested_backward: Callable[[BackwardCall], Any] | None = None
        self._on_backward = on_backward
        self._patches = Patches()
        self._handling = threading.local()

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    @property
    def has_seen_hooks(self) -> bool:
        """Whether anyone, on any thread, has registered a hook of any kind since the session began."""
        return RemovableHandle.next_id != self._hooks_at_start

    def want(self, name: str, purpose: Purpose) -> None:
        observer = self.observer
        observer.wanted.add(name, purpose)
        observer.bindings.on_frame = observer.wanted.see_frame
        observer.bindings.on_value = observer.wanted.see_value

    def __enter__(self) -> Session:
        if Session.active is not None:
            raise GradtraceError("gradtrace is already tracing. Traces cannot be nested.")
        observer = self.observer
        with Patches() as patches:
            patches.set(Session, "active", self)
            patches.enter_context(torchscript_optimized(False))
            self._stamps = NodeStamps(patches, observer.origin_of_new_node)
            intercept_backward(patches, self._intercept)
            stacks.open_reentrant_checkpoints(patches, observer)
            stacks.run_compiled_code_eagerly(self._patches, observer)
            stacks.mark_scaled_losses(patches)
            watch_unseen_calls(patches, observer)
            if observer.values is not None:
                patches.wrap(nn.Module, "__init__", self._note_layer)
            self.calls.install(patches)
            self.optimizers.install(patches)
            self._hooks_at_start = RemovableHandle.next_id
            observer.__enter__()  # type: ignore[no-untyped-call]
            patches.callback(remove_mode, observer)
            self._patches.push(patches.pop_all())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.observer.busy = True
        self._patches.close()
        self.observer.bindings.release()
        self.observer.records.clear()
        del self._on_backward  # its owner holds the graph, and must not wait for the garbage collector

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """For gradtrace's own use of torch: it is not observed, and its backward calls are not the user's."""
        before, self._handling.now = getattr(self._handling, "now", False), True
        try:
            with self.observer.aside(), self._stamps.resting():
                yield
        finally:
            self._handling.now = before

    def _note_layer(self, original: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        """A layer inside a Sequential can be edited only where it is built."""
        original(module, *args, **kwargs)
        if self.observer.listening:
            self.observer.built_at.pop(id(module), None)
            if type(module).__module__.startswith("torch.nn."):
                self.observer.built_at[id(module)] = self.positions.locate(sys._getframe())

    def _intercept(self, call: BackwardCall) -> Any:
        if in_backward():
            return self.on_nested_backward(call) if self.on_nested_backward else call.run()
        private = is_transforming() or any(map(is_batched, call.seeds))
        if private or getattr(self._handling, "now", False):
            return call.run()
        observer = self.observer
        where = observer.here()
        if call.create_graph and not call.accumulate_grad:
            with observer.aside():
                return self.run(call, where)
        with self.own_work():
            result = self._on_backward(call, where, self.positions.user_frames(sys._getframe()))
            self._after_backward(call, result, where)
        return result

    def run(self, call: BackwardCall, where: CodePosition) -> Any:
        """Run the user's call. The nodes that create_graph makes belong to its line."""
        self.observer.backward_origin = (
            Origin(where, self.observer.thread.call, self.observer.step) if call.create_graph else None
        )
        try:
            with self._stamps.resting(False) if call.create_graph else nullcontext():
                return call.run()
        finally:
            self.observer.backward_origin = None

    def _after_backward(self, call: BackwardCall, result: Any, where: CodePosition) -> None:
        observer = self.observer
        observer.step += 1
        if call.accumulate_grad:
            observer.lineage.step_began = next_order()
            self.optimizers.cleared.clear()
        elif roots := [root for root in tensors_in(call.roots) if root.requires_grad]:
            how = "autograd.grad() without create_graph=True"
            of_weights = any(isinstance(tensor, nn.Parameter) for tensor in call.inputs)
            cuts = observer.lineage.cut("no_create_graph" if of_weights else "derivative", how, where, where, roots)
            for gradient in tensors_in(result):
                observer.lineage.mark(gradient, cuts, where)
        self.start_afresh()

    def start_afresh(self) -> None:
        """From here on, `h#1` is the next value of h."""
        self.observer.bindings.start_afresh()
        self.observer.wanted.start_afresh()
        self.calls.recent = []


def _leave_forked_child_alone() -> None:
    """A DataLoader worker inherits the patches, and has nothing to report."""
    if Session.active is not None:
        observer = Session.active.observer
        observer.busy = True
        observer.wanted.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child_alone)
