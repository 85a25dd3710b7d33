"""Hooks nodes, calls them, and reads what they saved."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradtrace_cli.torch_compat.errors import expected_version
from gradtrace_cli.torch_compat.features import Feature
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import AutogradNode, CustomNode, Gradients

# Each kind of node has its own `_saved_*` and `_raw_saved_*` attributes. Those of one kind stand for all.
SAVED_VALUES = Feature("reading what a node saved for backward", "torch._C._functions.MulBackward0._saved_self")
SAVED_TENSORS = Feature(
    "listing the tensors that a node holds",
    "torch._C._functions.MulBackward0._raw_saved_self",
    "torch._C._autograd.SavedTensor",
    kinds=("inplace", "nonfinite", "wrong_backward"),
)
CUSTOM_CLASSES = Feature("finding the backward of a custom Function from its node", members=("_forward_cls",))
REREADING = Feature("calling a checkpointed node more than once in a pass", "torch.utils.checkpoint._Holder")
RECOMPUTATION = Feature(
    "undoing the writes of a checkpoint's second forward pass",
    "torch.utils.checkpoint._recomputation_hook",
)
REENTRANT = Feature("showing the graph inside a reentrant checkpoint", "torch.utils.checkpoint.CheckpointFunction")
HOOK_COUNT = Feature("telling that a program has no hooks", "torch.utils.hooks.RemovableHandle.next_id")

_ever_growing = itertools.count()


class _HookDict(dict[object, Any]):
    __slots__ = ("__weakref__",)


class NodeHooks:
    """A set of hooks on many nodes, at a fifth of the memory and time of a RemovableHandle for each."""

    def __init__(self, last_pass: bool = False) -> None:
        """On a `last_pass` nobody will hook these nodes again, so all with the same hook can share one dict."""
        self._shared: dict[object, _HookDict] | None = {} if last_pass else None
        self._dicts: list[dict[object, Any]] = []

    @contextmanager
    def adding(self) -> Iterator[None]:
        """Inside, `register_hook` and `register_prehook` of a node add to this set, and return whether the
        node already had hooks of that kind."""

        def register(hooks: dict[object, Any] | None, hook: Any) -> tuple[dict[object, Any], bool]:
            if hooks is None and self._shared is not None and hook in self._shared:
                return self._shared[hook], False
            if hooks is None:
                hooks = _HookDict() if self._shared is None else self._shared.setdefault(hook, _HookDict())
            had_hooks = bool(hooks)
            hooks[self] = hook
            self._dicts.append(hooks)
            return hooks, had_hooks

        with Patches() as patches:
            patches.set(torch.autograd.Function, "_register_hook", staticmethod(register))
            yield

    def remove(self) -> None:
        for hooks in self._dicts:
            hooks.pop(self, None)
        self._dicts.clear()


def call_backward_of(node: AutogradNode, gradients: Gradients, backward: Callable[..., Any] | None = None) -> Gradients:
    """One result per entry of `next_functions`, neither reduced nor cast. No hook fires."""
    if not isinstance(node, CustomNode):
        results = node(*gradients)
        return results if isinstance(results, tuple) else (results,)
    custom: Any = node
    results = backward(node, *gradients) if backward else custom.apply(*gradients)
    results = results if isinstance(results, tuple) else (results,)
    # A custom backward answers for every argument of forward, but only tensors have edges.
    wanted = iter([result for result, needed in zip(results, custom.needs_input_grad, strict=False) if needed])
    return [None if child is None else next(wanted, None) for child, _ in custom.next_functions]


def custom_backward(node: AutogradNode) -> Callable[..., Any] | None:
    with CUSTOM_CLASSES.attempted():
        return node._forward_cls.backward  # type: ignore[no-any-return]
    return None


def saved_value(node: AutogradNode, name: str) -> Any:
    """What a built-in node kept for backward, or None. Raises if that was freed or overwritten."""
    if not SAVED_VALUES.is_available:
        SAVED_VALUES.require()
    return getattr(node, f"_saved_{name}", None)


@cache
def saved_tensor_names(kind: type) -> list[str]:
    if not SAVED_TENSORS.is_available:
        return []
    return [name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: AutogradNode) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a node holds, as they are now: unchecked, and without rerunning a checkpoint."""
    kind: type = type(node)
    for name in saved_tensor_names(kind):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
            held = [getattr(item, "data", None) for item in (raw if isinstance(raw, tuple) else (raw,))]
        except RuntimeError:  # freed
            continue
        yield from ((name, tensor) for tensor in held if isinstance(tensor, Tensor))


def shows_saved_tensors() -> bool:
    """Whether `saved_tensors` gives any. Older torch shows them only by unpacking."""
    return SAVED_TENSORS.is_available and hasattr(torch._C._autograd.SavedTensor, "data")


def needed_tensors(node: AutogradNode) -> list[Tensor]:
    """As `saved_tensors`. Where those are not shown it unpacks them, which may rerun a checkpoint."""
    if shows_saved_tensors():
        return [tensor for _, tensor in saved_tensors(node)]
    kind: type = type(node)
    values = (saved_value(node, name) for name in saved_tensor_names(kind))
    return [value for value in values if isinstance(value, Tensor)]


def overwritten_tensors(node: AutogradNode) -> Iterator[tuple[str, Tensor, int]]:
    """Those that have changed since they were saved, each with the version that it had then."""
    if not SAVED_VALUES.is_available:
        return
    for name, tensor in saved_tensors(node):
        try:
            getattr(node, "saved_tensors" if isinstance(node, CustomNode) else f"_saved_{name}")
        except RuntimeError as error:
            if (version := expected_version(str(error))) is not None:
                yield name, tensor, version


class _KeptHandles:
    def __init__(self, handles: dict[object, object], released: list[tuple[dict[object, object], object]]) -> None:
        self._handles, self._released = handles, released

    def __setitem__(self, key: object, handle: object) -> None:
        if handle is None:
            self._released.append((self._handles, key))
        else:
            self._handles[key] = handle

    def __getitem__(self, key: object) -> object:
        return self._handles[key]

    def __contains__(self, key: object) -> bool:
        return key in self._handles

    def get(self, key: object, default: object = None) -> object:
        return self._handles.get(key, default)


@contextmanager
def checkpoints_rereadable() -> Iterator[Callable[[], None]]:
    """Let a checkpointed node be called more than once in a pass. Yields a function that frees what was read."""
    released: list[tuple[dict[object, object], object]] = []

    def free() -> None:
        while released:
            handles, key = released.pop()
            handles[key] = None

    handles = property(
        lambda holder: _KeptHandles(vars(holder)["handles"], released),
        lambda holder, value: vars(holder).__setitem__("handles", value),
    )
    with Patches() as patches:
        if REREADING.is_available:
            patches.set(torch.utils.checkpoint._Holder, "handles", handles)
        patches.callback(free)
        yield free


def around_recomputation(patches: Patches, make_context: Callable[[], AbstractContextManager[object]]) -> None:
    """Enter a context whenever a non-reentrant checkpoint runs its forward pass again."""

    def recomputing(original: Callable[..., Any], *args: Any) -> Iterator[None]:
        with original(*args), make_context():
            yield

    if RECOMPUTATION.is_available:
        patches.wrap(torch.utils.checkpoint, "_recomputation_hook", contextmanager(recomputing))


def hooks_registered() -> int:
    """A number that grows whenever anyone, on any thread, registers a hook of any kind."""
    return int(torch.utils.hooks.RemovableHandle.next_id) if HOOK_COUNT.is_available else next(_ever_growing)


def grad_fn_name(node: AutogradNode) -> str:
    name = type(node).__name__
    return node.name().rsplit("::", 1)[-1] if name == "CppFunction" else name
