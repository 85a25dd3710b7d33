"""Finds and builds the model that a Python file defines."""

from __future__ import annotations

import ast
import difflib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.source.positions import run_user_code
from gradtrace_cli.targets.kinds import Target, TargetKind


def build_model(target: Target, namespace: Mapping[str, Any]) -> nn.Module:
    first, *rest = target.name.split(".")
    try:
        found = namespace[first]
        for attribute in rest:
            found = getattr(found, attribute)
    except (KeyError, AttributeError):
        known = [name for name, value in namespace.items() if not name.startswith("_") and callable(value)]
        near = difflib.get_close_matches(target.name, known) or _models_in(namespace)
        hint = f" Did you mean {', '.join(near)}?" if near else ""
        raise GradtraceError(f"{target.where} has no '{target.name}'.{hint}") from None
    if isinstance(found, nn.Module):
        if target.called:
            raise GradtraceError(
                f"'{target.name}' is already a model, so it takes no arguments. Use --input for inputs."
            )
        return found
    if callable(found):
        try:
            inspect.signature(found).bind(*target.args, **target.kwargs)
        except TypeError as error:
            example = f"'{target.where}:{target.name}(name=value)'"
            raise GradtraceError(f"Cannot call {target.name}: {error}. Give its arguments as in {example}.") from None
        found = run_user_code(found, *target.args, **target.kwargs)
    if not isinstance(found, nn.Module):
        raise GradtraceError(f"'{target.name}' gives a {type(found).__name__}, and not a torch.nn.Module.")
    return found


def only_model(where: str, namespace: Mapping[str, Any]) -> Target | None:
    """The one model of a file that names none."""
    names = _models_in(namespace)
    if len(names) > 1:
        listed = "".join(f"\n  {where}:{name}" for name in names)
        raise GradtraceError(f"{where} never calls backward, and defines several models. Name one:{listed}")
    return Target(TargetKind.OBJECT, where, names[0]) if names else None


def _models_in(namespace: Mapping[str, Any]) -> list[str]:
    return _outermost_instances(namespace) or _outermost_classes(namespace)


def _outermost_instances(namespace: Mapping[str, Any]) -> list[str]:
    """The modules with parameters that are no part of another, each under the first of its names."""
    instances = {
        id(value): (name, value)
        for name, value in reversed(list(namespace.items()))
        if isinstance(value, nn.Module) and next(value.parameters(), None) is not None
    }
    inner = {id(member) for _, model in instances.values() for member in model.modules() if member is not model}
    return [name for key, (name, _) in reversed(instances.items()) if key not in inner]


def _outermost_classes(namespace: Mapping[str, Any]) -> list[str]:
    """The module classes that the file defines itself."""
    classes = [
        name
        for name, value in namespace.items()
        if inspect.isclass(value) and issubclass(value, nn.Module) and value.__module__ == namespace.get("__name__")
    ]
    used = _used_by_other_classes(namespace, classes)
    return [name for name in classes if name not in used] or classes


def _used_by_other_classes(namespace: Mapping[str, Any], classes: list[str]) -> set[str]:
    """A Block that Net is built from is not a second model."""
    try:
        tree = ast.parse(Path(namespace["__file__"]).read_bytes())
    except (KeyError, OSError, SyntaxError):
        return set()
    definitions = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in classes]
    return {
        node.id
        for owner in definitions
        for node in ast.walk(owner)
        if isinstance(node, ast.Name) and node.id != owner.name
    }
