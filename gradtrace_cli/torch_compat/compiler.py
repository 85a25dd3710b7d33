"""Asks torch's compiler what it would make of some code, without running that code."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradtrace_cli.model.folders import OUR_FOLDER
from gradtrace_cli.torch_compat.features import Feature
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.wrappers import MODULE_CALL

SKIPPING = Feature("raising the errors that compiled code would raise", "torch._dynamo.eval_frame.skip_code")
COMPILATIONS = Feature("telling the compiler's own calls from the program's", "torch._guards.CompileContext.try_get")
_GRAPH_BREAKS = ("Unsupported", "UserError")  # the classes of error that fullgraph=True turns one into


class _Stop(BaseException):
    """Ends the compiler's work. It is no Exception, which the compiler would wrap, or swallow and run eagerly."""

    def __init__(self, learns: bool = False) -> None:
        self.learns = learns


class _NothingRuns(TorchFunctionMode):
    """Stops code that the compiler has given up on, before its first operation."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not is_compiler_at_work() and getattr(func, "__name__", "") != "__get__":
            raise _Stop
        return func(*args, **(kwargs or {}))


def is_compiler_at_work() -> bool:
    """In older torch, `is_compiling` is true only in the code that is traced, and not in the compiler around it."""
    if torch.compiler.is_compiling():
        return True
    return COMPILATIONS.is_available and torch._guards.CompileContext.try_get() is not None


def lacks_double_backward(backend: object) -> bool:
    """True of the backends that compile backward too. None is the default one."""
    return backend in (None, "inductor", "cudagraphs") or (isinstance(backend, str) and backend.startswith("aot_"))


def trace_without_running(compile_again: functools.partial[Any], args: Any, kwargs: Any) -> bool:
    """Whether the first graph of a call would be compiled with a backward. Raises the compiler's own error for a graph
    break under fullgraph=True. `compile_again` is the script's call of torch.compile."""
    options = {**compile_again.keywords, "backend": _stop_at_first_graph, "mode": None, "options": None}
    is_whole = bool(options.get("fullgraph"))
    if not SKIPPING.is_available:
        return False
    # Where the compiler has passed over all of the script's frames, it would otherwise compile this one.
    torch._dynamo.eval_frame.skip_code(_NothingRuns.__torch_function__.__code__)
    try:
        with Patches() as patches, torch.compiler.set_stance("default"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in ("__call__", MODULE_CALL):  # the compiler would take gradtrace's wrappers for code to compile
                patches.set(nn.Module, name, inspect.unwrap(getattr(nn.Module, name)))
            traced = compile_again.func(*map(_without_our_wrapper, compile_again.args), **options)
            with nullcontext() if is_whole else _NothingRuns():
                traced(*args, **kwargs)
    except _Stop as stop:
        return stop.learns
    except Exception as error:  # any other error, if it is the script's, will come from the eager run too
        if is_whole and _is_scripts_graph_break(error):
            raise
    return False


def _without_our_wrapper(target: object) -> object:
    """`module.compile()` compiles the method that gradtrace wraps, and the compiler treats torch's own differently."""
    if inspect.ismethod(target) and target.__name__ == MODULE_CALL:
        return getattr(target.__self__, MODULE_CALL)
    return target


def _stop_at_first_graph(graph: object, inputs: Sequence[object], **options: object) -> NoReturn:
    raise _Stop(any(isinstance(value, Tensor) and value.requires_grad for value in inputs))


def _is_scripts_graph_break(error: Exception) -> bool:
    """One inside a function that gradtrace has wrapped would not be there without gradtrace."""
    frames = getattr(error, "real_stack", None) or ()
    is_ours = any(os.path.realpath(frame.filename).startswith(OUR_FOLDER) for frame in frames[-1:])
    return not is_ours and any(kind.__name__ in _GRAPH_BREAKS for kind in type(error).__mro__)
