"""What `--of` picks: a name, every value of one, a glob, or the parameters of a module."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gradtrace_cli.model.errors import GradtraceError, UnknownNameError
from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.globs import glob_pattern, is_glob
from gradtrace_cli.names.naming import every_name
from gradtrace_cli.queries.inquiry import Inquiry


def single_names(names: Iterable[str] | None) -> list[str]:
    """Those that can be acted on while the program runs, as a glob cannot."""
    return [name for name in names or () if not is_glob(name)]


def pick_many(inquiry: Inquiry, name: str) -> dict[str, int] | None:
    """By name, the tensors that `h#*` or a glob stands for. None if it is the name of one tensor."""
    trace = inquiry.trace
    if is_glob(name) and not inquiry.resolver.knows(name):  # `2 * x` is a name
        named = list(every_name(trace))
        matching = _matching(trace, name, [alias for _, alias in named])
        if not matching:
            raise _no_match(name)
        first_names = {tensor: alias for tensor, alias in reversed(named) if alias in matching}
        return {alias: tensor for tensor, alias in named if first_names.get(tensor) == alias}
    if name.endswith("#*"):
        return {f"{name[:-1]}{n}": value for n, value in enumerate(inquiry.resolver.tensors(name), 1)}
    return None


def pick_parameters(inquiry: Inquiry, names: Sequence[str]) -> list[int]:
    """A module stands for its parameters. A name or glob that picks no parameter stands for the tensors it names."""
    picked: list[int] = []
    for name in names:
        found = _parameters(inquiry, name)
        if not found:
            many = pick_many(inquiry, name)
            found = [inquiry.source(name)] if many is None else list(many.values())
        picked += found
    return list(dict.fromkeys(picked))


def _parameters(inquiry: Inquiry, name: str) -> list[int]:
    trace = inquiry.trace
    parameters = trace.names.parameters
    if is_glob(name):
        paths = _matching(trace, name, [*parameters, *trace.names.modules])
    else:
        module = inquiry.resolver.module(name)
        paths = set() if module is None else {module}
    return [tensor for path, tensor in parameters.items() if not paths.isdisjoint(["", *path_prefixes(path)])]


def _matching(trace: Trace, glob: str, names: Sequence[str]) -> set[str]:
    """As it is typed, else below a model's variable, else as the ending of a path, as long rows shorten them."""
    glob = glob.strip()
    patterns = [glob_pattern(glob), glob_pattern(glob.removesuffix(".grad"))]
    for variable, path in trace.names.module_variables.items():
        if glob.startswith(f"{variable}."):
            patterns.append(glob_pattern(f"{path}{glob.removeprefix(variable)}".lstrip(".")))
    patterns.append(rf".*\.{patterns[0]}")
    for pattern in patterns:
        matches = re.compile(rf"{pattern}(?:#[0-9]+)?").fullmatch
        if found := set(filter(matches, names)):
            return found
    return set()


def _no_match(glob: str) -> GradtraceError:
    return UnknownNameError(f"'{glob}' matches no name. `gradtrace grads` lists every name.")
