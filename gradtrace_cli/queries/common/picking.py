"""What `--of` picks: a name, every value of one, a glob, or the parameters of a module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradtrace_cli.model.errors import UnknownNameError
from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.names.globs import is_glob
from gradtrace_cli.names.matching import Matcher
from gradtrace_cli.queries.inquiry import Inquiry


def single_names(names: Iterable[str] | None) -> list[str]:
    """Those that can be acted on while the program runs, as a glob cannot."""
    return [name for name in names or () if not is_glob(name)]


def pick_many(inquiry: Inquiry, name: str) -> dict[str, int] | None:
    """By name, the tensors that `h#*` or a glob stands for. None if it is the name of one tensor."""
    if inquiry.resolver.is_pattern(name):
        if found := inquiry.resolver.matching(name):
            return found
        raise UnknownNameError(f"'{name}' matches no name. `gradtrace grads` lists every name.")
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
        paths = Matcher(trace.names).select(name, [*parameters, *trace.names.modules])
    else:
        module = inquiry.resolver.module(name)
        paths = set() if module is None else {module}
    return [tensor for path, tensor in parameters.items() if not paths.isdisjoint(["", *path_prefixes(path)])]
