"""Chooses the one name under which each tensor is shown. `resolve.py` is its inverse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gradtrace_cli.model.trace import Local, Trace
from gradtrace_cli.names.spelling import function_matches


def assign_names(trace: Trace) -> None:
    tensors = trace.tensors
    for tensor, name in every_name(trace):
        if tensors[tensor].name is None:
            tensors[tensor].name = name
    if len(trace.roots) == 1:
        _name_the_root(trace)


def _name_the_root(trace: Trace) -> None:
    """A library may have made the root, which then has neither a variable nor a source that the user would know."""
    names, root = trace.names, trace.roots[0]
    found = trace.tensors[root]
    if found.name is not None or found.node is None:
        return
    source = trace.nodes[found.node].site.expression or ""
    if source and trace.results_of(source) == [root] and "..." not in source:  # an outline is no better
        return
    taken = {*names.variables, *names.modules, *names.module_variables, *names.parameters}
    taken.update(local.name for local in names.locals)
    found.name = next((name for name in ("loss", "total_loss", "root") if name not in taken), None)
    if found.name is not None:
        names.variables[found.name] = root


def every_name(trace: Trace) -> Iterator[tuple[int, str]]:
    """Best first. A name with no number reads better than one with, and an assignment better than an argument."""
    names = trace.names
    locals_ = list(zip(names.locals, local_stems(trace), strict=True))
    assigned = [(stem, local.values) for local, stem in locals_ if not local.argument]
    passed = [(stem, local.values) for local, stem in locals_ if local.argument]
    modules = _module_outputs(trace)

    yield from ((tensor, name) for name, tensor in names.parameters.items())
    yield from ((tensor, name) for name, tensor in names.variables.items() if name.isidentifier() and name != "_")
    yield from _single(assigned)
    yield from _single(modules)
    yield from _numbered(assigned)
    yield from ((tensor, name) for name, tensor in names.variables.items())
    yield from _numbered(modules)
    yield from _single(passed)
    yield from _numbered(passed)


def _single(groups: list[tuple[str, list[int]]]) -> Iterator[tuple[int, str]]:
    return ((values[0], stem) for stem, values in groups if len(values) == 1)


def _numbered(groups: list[tuple[str, list[int]]]) -> Iterator[tuple[int, str]]:
    for stem, values in groups:
        yield from ((tensor, f"{stem}#{count}") for count, tensor in enumerate(values, 1))


def _module_outputs(trace: Trace) -> list[tuple[str, list[int]]]:
    """Outer modules come first, since calls are listed as they start."""
    outputs: dict[str, list[int]] = defaultdict(list)
    for call in trace.calls:
        path = call.module
        if not path or call.output is None:
            continue
        # The path cannot be a name if a variable that is spelled the same means something else.
        if path not in trace.names.variables and trace.names.module_variables.get(path, path) == path:
            outputs[path].append(call.output)
    return list(outputs.items())


def local_stems(trace: Trace) -> list[str]:
    """For each local, the shortest of `h`, `forward:h` and `Block.forward:h` that means it alone."""
    names = trace.names
    namesakes: dict[str, list[Local]] = defaultdict(list)
    for local in names.locals:
        namesakes[local.name].append(local)

    def stem(local: Local) -> str:
        others = [other for other in namesakes[local.name] if other is not local and other.values != local.values]
        # The resolver tries modules, parameters and variables first. A variable hides `h`, but not `h#2`.
        hidden = local.name in names.modules or local.name in names.module_variables or local.name in names.parameters
        hidden |= len(local.values) == 1 and names.variables.get(local.name, local.values[0]) != local.values[0]
        if not hidden and not any(other.visible or not local.visible for other in others):
            return local.name
        short = local.function.rsplit(".", 1)[-1]
        shared = any(function_matches(other.function, short) for other in others)
        return f"{local.function if shared else short}:{local.name}"

    return [stem(local) for local in names.locals]
