"""Keeps torch's private API optional: if a private name is gone, only the feature that needs it is lost.

Declare each private name once, in the file of this package that uses it, with the feature that it serves. Then ask
the feature before using the name:

    RECOMPUTATION = Feature(
        "following a checkpoint's second forward pass",
        "torch.utils.checkpoint._recomputation_hook",
        kinds=("nonfinite",),  # the findings that would be missed without it
    )

    if RECOMPUTATION.is_available:  # go on without it; the output gets a remark, and `check` lists the kinds
        patches.wrap(torch.utils.checkpoint, "_recomputation_hook", ...)

    RECOMPUTATION.require()  # or, where no right answer can be given without it: an error with exit code 2

A path may hold `()` for an instance that is made without arguments, as in "torch.nn.Module()._parameters". A name on an
object that is not so easily made, such as FSDP's state, is listed under `members` and used inside `with
FEATURE.attempted():` or `with FEATURE.required():`. A name that only some versions have, and that the code reads
with a default, is declared by `in_some_versions`.

Nothing is imported from a private module at the top of a file. `tests/torch_compat/test_features.py` fails on a
private name that is not declared, and takes each declared one away in turn.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from gradtrace_cli.model.errors import GradtraceError

FEATURES: list[Feature] = []  # all that have been declared
IN_SOME_VERSIONS: set[str] = set()
_GONE = object()


class UnavailableError(GradtraceError):
    """The error for a request that cannot be met with this version of torch."""


class Feature:
    """Something that gradtrace does, with the private names of torch's that it takes."""

    def __init__(self, name: str, *paths: str, members: tuple[str, ...] = (), kinds: tuple[str, ...] = ()) -> None:
        """The name completes "... is unavailable". `kinds` are the kinds of finding that depend on the feature."""
        self.name, self.paths, self.members, self.kinds = name, paths, members, kinds
        self.missing: str | None = None  # the name that was needed and not found
        FEATURES.append(self)

    @cached_property
    def is_available(self) -> bool:
        """Looked up on first use. After that it is a plain attribute, which a hot path can afford."""
        self.missing = next((path for path in self.paths if look_up(path) is _GONE), None)
        return self.missing is None

    @property
    def loss(self) -> str:
        """Says that the feature is unavailable, and why."""
        return f"{self.name} is unavailable with torch {torch.__version__}, which has no {self.missing}"

    def require(self) -> None:
        if not self.is_available:
            raise UnavailableError(f"{as_sentence(self.loss)} Use another version of torch, or a newer gradtrace.")

    def bind(self, path: str) -> Any:
        """The function or class at one of the paths, for a hot path that cannot afford a wrapper around it.

        If it is gone, this gives a function that raises UnavailableError, so it is safe at the top of a file.
        """
        assert path in self.paths
        found = look_up(path)
        return (lambda *args, **kwargs: self.require()) if found is _GONE else found

    @contextmanager
    def attempted(self) -> Iterator[None]:
        """The block is left at a member that is gone, and the feature is then lost."""
        try:
            yield
        except AttributeError as error:
            missing = next((member for member in self.members if f"'{member}'" in str(error)), None)
            if missing is None:
                raise
            self.missing, self.is_available = missing, False

    @contextmanager
    def required(self) -> Iterator[None]:
        """As `attempted`, but raises UnavailableError if a path or a member is gone."""
        self.require()
        with self.attempted():
            yield
        self.require()


def in_some_versions(*names: str) -> None:
    """Declares names whose absence is normal, since the code has another way for the versions without them."""
    IN_SOME_VERSIONS.update(names)


def lost_features() -> list[Feature]:
    """Those that this process has needed and not found."""
    return [feature for feature in FEATURES if feature.missing is not None]


def remarks_on_lost_features() -> list[str]:
    return [as_sentence(feature.loss) for feature in lost_features()]


def as_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def look_up(path: str) -> Any:
    """What a dotted path leads to, or _GONE. A `:` follows a module whose package has a function of the same name."""
    module, _, names = path.rpartition(":")
    try:
        found: Any = importlib.import_module(module or "torch")
        for part in names.removeprefix("torch.").split("."):
            name = part.removesuffix("()")
            if inspect.ismodule(found) and not hasattr(found, name):
                found = importlib.import_module(f"{found.__name__}.{name}")
            else:
                found = getattr(found, name)
            if name != part:
                found = found()
    except (AttributeError, ImportError):
        return _GONE
    return found
