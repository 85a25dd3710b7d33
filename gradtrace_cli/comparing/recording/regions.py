"""Follows the calls of modules, and lets compiled code run as it would alone, seen only at its edges."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.comparing.recording.observer import Observer
from gradtrace_cli.comparing.recording.state import RunState
from gradtrace_cli.comparing.recording.stepping import Stepping
from gradtrace_cli.comparing.recording.values import Place, Sources
from gradtrace_cli.comparing.records import Kind
from gradtrace_cli.torch_compat.frames import is_control_flow
from gradtrace_cli.torch_compat.generators import Generators
from gradtrace_cli.torch_compat.jit import is_torchscript
from gradtrace_cli.torch_compat.observing import at_custom_function, is_without_graph
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import ModeLifted, grad_fn_of, in_backward, is_transforming
from gradtrace_cli.torch_compat.wrappers import MODULE_CALL, own_buffers, unwrap_module

# Under any torch function mode these give up their fused inference kernels, whose numbers differ.
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_COMPILED = "compiled code"


class Regions:
    """Stands in for the call of a module, and for what torch.compile returns."""

    def __init__(self, state: RunState, stepping: Stepping, observer: Observer) -> None:
        self._state, self._stepping, self._observer = state, stepping, observer
        self._plain_call = getattr(nn.Module, MODULE_CALL)
        self._is_inside = False
        self._models: set[int] = set()
        self._tapped: set[int] = set()
        self._taps: list[tuple[int, Any]] = []  # what the modules inside compiled code have returned
        self._tapped_modules: list[nn.Module] = []

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, MODULE_CALL, self._call_module)
        patches.wrap(torch, "compile", self._compile)
        at_custom_function(patches, self._see_custom_function)

    def _is_listening(self) -> bool:
        state = self._state
        return not (self._is_inside or state.is_paused or in_backward() or is_transforming()) and state.is_at_home

    def _see_custom_function(self, node: Any) -> None:
        if self._is_listening():
            self._state.values.begin_custom_function(node, self._state.place())

    def _call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._is_listening():
            return original(module, *args, **kwargs)
        state = self._state
        is_model = not state.depth and next(module.parameters(), None) is not None
        if is_model:
            self._stepping.before_forward()
            state.draws.is_evaluating = is_without_graph()
            if not state.draws.is_evaluating:
                self._stepping.before_training_pass()
            self._see_models(functools.partial(state.weights.see_model, module), module)
        depth = state.depth
        state.modules.append(unwrap_module(module))
        state.depth += bool(is_model or depth)
        try:
            if is_torchscript(module) or (isinstance(module, _FAST_PATHS) and _is_inference(module)):
                run = functools.partial(original, module)
                result = self._run_whole(type(module).__name__, "unseen", run, args, kwargs)
            else:
                result = original(module, *args, **kwargs)
            if is_model:
                self._note_outputs(result)
        finally:
            state.modules.pop()
            state.depth = depth
            state.draws.is_evaluating &= not is_model
        return result

    def _see_models(self, find: Callable[[], None], called: object) -> None:
        state = self._state
        with state.own_work():
            find()
            if id(called) not in self._models:
                self._models.add(id(called))
                for module in state.weights.models.modules.values():
                    for _, buffer in own_buffers(module):
                        state.plainer.widen_in_place(buffer)
                self._stepping.see_new_model()

    def _note_outputs(self, result: object) -> None:
        state = self._state
        with state.own_work():
            outputs = [tensor for tensor in tensors_in(result) if state.values.is_learned(tensor)]
            indices = [] if state.values.is_full else [state.values.index_of(one, state.place()) for one in outputs]
        for index in indices:
            state.values.rows[index].is_output = True
        self._stepping.outputs += indices[:1]

    def _compile(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if torch.compiler.is_compiling() or (args[0] if args else kwargs.get("model")) is None:
            return compiled  # a decorator, which calls torch.compile again
        if args and compiled is args[0]:
            return compiled
        inner = compiled.forward if isinstance(compiled, nn.Module) else compiled
        needs_compiler = _is_called_by_control_flow()

        @functools.wraps(inner)
        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return inner(*args, **kwargs)
            return self._run_compiled(inner, needs_compiler, args, kwargs)

        if not isinstance(compiled, nn.Module):
            return run
        vars(compiled)["forward"] = run
        return compiled

    def _run_compiled(self, inner: Callable[..., Any], needs_compiler: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        state = self._state
        if self._is_inside:
            return inner(*args, **kwargs)
        if self._is_listening() and not state.depth:
            self._stepping.before_forward()
            self._see_models(state.weights.see_models_in_scope, inner)
        if state.plainer.is_eager and not needs_compiler:
            state.plainer.note("eager")
            with torch.compiler.set_stance("force_eager"):
                return inner(*args, **kwargs)
        with torch.compiler.set_stance("default") if state.plainer.is_eager else nullcontext():
            return self._run_whole(_COMPILED, "compiled", inner, args, kwargs)

    def _run_whole(self, op: str, kind: Kind, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Nothing of gradtrace's is in the way while it runs, so the compiler makes the code that it would alone."""
        state, is_recorded = self._state, self._is_listening() and not self._state.values.is_full
        values, place = state.values, state.place()
        with ModeLifted(self._observer):
            sources = values.sources_of(tensors_in((args, kwargs)), place) if is_recorded else Sources()
            args, kwargs = state.plainer.widened((tuple(args), kwargs))
            if state.order.taps_compiled_modules:
                self._tap_modules()
            before, earlier_roots = Generators.now(), len(self._stepping.roots)
            with Patches() as patches:
                patches.set(nn.Module, MODULE_CALL, self._plain_call)
                patches.set(self, "_is_inside", True)
                result = run(*args, **kwargs)
            if is_recorded and values is state.values:
                has_drawn = not before.equals(Generators.now())
                losses = [values.rows[index] for index in self._stepping.roots[earlier_roots:]]
                for loss in losses:  # a whole step has been compiled, with its backward call
                    loss.op, loss.kind, loss.draws = op, kind, "dropout" if has_drawn else None
                    loss.inputs = [*loss.inputs, *sources.inputs]
                if not losses:
                    self._record(op, kind, list(tensors_in(result)), place, sources, has_drawn)
            self._taps.clear()
        return result

    def _record(self, op: str, kind: Kind, outputs: Sequence[Tensor], place: Place, given: Sources, drew: bool) -> None:
        state, values = self._state, self._state.values
        behind = [values.behind(grad_fn_of(output)) for output in outputs]
        own = [state.weights.find(tensor) for tensor in place.module.parameters()] if place.module is not None else []
        for number, result in self._taps:
            for tensor in list(tensors_in(result))[:1]:
                module = self._tapped_modules[number]
                index = values.add(tensor.detach(), type(module).__name__, kind, Place(place.position, module), given)
                values.rows[index].hides_gradient = values.rows[index].is_learned = True
                given = Sources([index])
        for slot, (output, found) in enumerate(zip(outputs, behind, strict=True)):
            weights = found.weights or [index for index in own if index is not None]
            sources = Sources(list(dict.fromkeys(given.inputs + found.inputs)), given.weights + weights)
            row = values.rows[values.add(output, op, kind, place, sources)]
            row.slot, row.draws = slot, "dropout" if drew else None
            state.note_unseen_precision(output)

    def _tap_modules(self) -> None:
        """The compiler makes each hook's tensor one more result of the compiled code."""
        for module in self._state.weights.models.modules.values():
            if id(module) not in self._tapped and not is_torchscript(module):
                self._tapped.add(id(module))
                module.register_forward_hook(_tap_into(self._taps, len(self._tapped_modules)))
                self._tapped_modules.append(module)
        self._taps.clear()


def _tap_into(taps: list[tuple[int, Any]], number: int) -> Callable[..., None]:
    def tap(module: nn.Module, inputs: object, result: object) -> None:
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if torch.compiler.is_compiling() and isinstance(first, Tensor):
            taps.append((number, first.detach().clone()))  # a later operation may work in place

    return tap


def _is_inference(module: nn.Module) -> bool:
    is_learning = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())
    return not module.training and not is_learning


def _is_called_by_control_flow() -> bool:
    """torch.cond and FlexAttention call torch.compile themselves, and do not work without it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("gradtrace_cli"):
        frame = frame.f_back
    return frame is not None and is_control_flow(frame)
