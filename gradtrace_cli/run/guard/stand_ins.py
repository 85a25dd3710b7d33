"""Replaces a function or a class for good, wherever a module has already bound it to a name."""

from __future__ import annotations

import functools
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

# Called as `around(original, *args, **kwargs)`.
Around = Callable[..., Any]

# Their classes keep file functions as attributes, or as the defaults of methods.
_KEEP_IN_CLASSES = ("glob", "pathlib", "pathlib._local", "tempfile")
_KEEPS_OPENERS = "numpy.lib._datasource"  # loaded this early only by a `sitecustomize` that imports torch
_LEFT_ALONE = "gradtrace_cli.run.guard.real"
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class StandIn(functools.partial):  # type: ignore[type-arg]
    """A replaced function or class that passes for the original: in a set, in `isinstance` and in a pickle."""

    __wrapped__: Any
    is_method: bool
    base: type  # if set, what a subclass is derived from in place of the original

    @classmethod
    def of(cls, original: Any, around: Around, is_method: bool) -> StandIn:
        stand_in = cls(around, original)
        functools.update_wrapper(stand_in, original, updated=())
        stand_in.is_method = is_method
        return stand_in

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return MethodType(self, instance) if self.is_method and instance is not None else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__qualname__

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self.__wrapped__)

    def __mro_entries__(self, bases: Sequence[object]) -> tuple[type]:
        return (vars(self).get("base", self.__wrapped__),)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__


def replace(module: ModuleType, arounds: Mapping[str, Around]) -> None:
    """Names may be dotted, and those that this version of the module lacks are passed over.

    Other modules of its package that have imported such a name get the stand-in too.
    """
    package = module.__name__.partition(".")[0]
    _rebind(_put_in_place(module, arounds), lambda name: name.partition(".")[0] == package)


def replace_everywhere(arounds_by_module: Mapping[ModuleType, Mapping[str, Around]]) -> None:
    """As `replace`, for names that any module may have imported."""
    stand_ins: dict[int, StandIn] = {}
    for module, arounds in arounds_by_module.items():
        stand_ins |= _put_in_place(module, arounds)
    _rebind(stand_ins, lambda name: name != _LEFT_ALONE)


def _put_in_place(module: ModuleType, arounds: Mapping[str, Around]) -> dict[int, StandIn]:
    """Gives the stand-ins for the module's own names, by the id of what each replaces."""
    stand_ins = {}
    for dotted, around in arounds.items():
        *path, name = dotted.split(".")
        owner: Any = module
        for part in path:
            owner = getattr(owner, part, None)
        original = getattr(owner, name, None)
        if original is None or getattr(original, "func", None) is around:
            continue
        stand_in = StandIn.of(original, around, _is_method(inspect.getattr_static(owner, name, None)))
        setattr(owner, name, stand_in)
        if not path:
            stand_ins[id(original)] = stand_in
    return stand_ins


def _is_method(stored: object) -> bool:
    """Whether it gets `self`, if it is kept in a class."""
    if isinstance(stored, StandIn):
        return stored.is_method
    return hasattr(type(stored), "__get__") and not isinstance(stored, (staticmethod, classmethod))


def _rebind(stand_ins: Mapping[int, StandIn], is_wanted: Callable[[str], bool]) -> None:
    replaced = set(stand_ins)
    for name, module in list(sys.modules.items()) if replaced else ():
        if not issubclass(type(module), ModuleType) or not is_wanted(name):
            continue
        variables = object.__getattribute__(module, "__dict__")  # a lazy module would load itself for `vars`
        if not replaced.isdisjoint(map(id, variables.values())):
            _rebind_variables(name, variables, stand_ins)
        if name == _KEEPS_OPENERS:  # for numpy.savetxt and numpy.loadtxt
            _rebind_variables(name, variables["_file_openers"]._file_openers, stand_ins)
        if name in _KEEP_IN_CLASSES:
            _rebind_in_classes([kind for kind in variables.values() if type(kind) is type], stand_ins)


def _rebind_variables(module: str, variables: dict[str, Any], stand_ins: Mapping[int, StandIn]) -> None:
    is_native = module in sys.builtin_module_names or str(variables.get("__file__")).endswith(_EXTENSIONS)
    for name, value in list(variables.items()):
        if id(value) in stand_ins and not (is_native and isinstance(value, type)):  # C code insists on the real class
            variables[name] = stand_ins[id(value)]


def _rebind_in_classes(classes: Iterable[type], stand_ins: Mapping[int, StandIn]) -> None:
    for kind in classes:
        for key, value in list(vars(kind).items()):
            function = value.__func__ if isinstance(value, staticmethod) else value
            if id(function) in stand_ins:
                setattr(kind, key, stand_ins[id(function)])
            elif isinstance(function, FunctionType) and function.__defaults__:
                function.__defaults__ = tuple(stand_ins.get(id(default), default) for default in function.__defaults__)
