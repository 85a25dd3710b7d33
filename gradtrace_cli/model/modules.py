"""Which modules and module calls a node lies inside."""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.model.corridor import in_history
from gradtrace_cli.model.trace import Trace


def path_prefixes(path: str) -> list[str]:
    """ "a.b.c" gives "a", "a.b" and "a.b.c"."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def calls_outward(trace: Trace, call: int | None) -> Iterator[int]:
    """A call, then the call that made it, and so on."""
    while call is not None:
        yield call
        call = trace.calls[call].parent


def calls_within(trace: Trace, calls: set[int]) -> set[int]:
    """Some calls, and all that ran inside them."""
    within = set(calls)
    for index, call in enumerate(trace.calls):  # a call is listed after its parent
        if call.parent in within:
            within.add(index)
    return within


def enclosing_modules(trace: Trace) -> list[frozenset[str]]:
    """For each call, the modules that were running and those that hold them, such as a ModuleList."""
    enclosing: list[frozenset[str]] = []
    known: dict[tuple[str | None, frozenset[str]], frozenset[str]] = {}
    for call in trace.calls:
        outer = frozenset() if call.parent is None else enclosing[call.parent]
        key = (call.module, outer)
        if key not in known:
            held_by = [] if call.module is None else path_prefixes(call.module)
            known[key] = outer.union(path for path in held_by if path in trace.names.modules or path == call.module)
        enclosing.append(known[key])
    return enclosing


def nodes_inside(trace: Trace, module: str) -> set[int]:
    inside = [module in paths for paths in enclosing_modules(trace)]
    return {index for index, node in enumerate(trace.nodes) if node.call is not None and inside[node.call]}


class ModuleUse:
    """Which of a trace's modules ran. It is asked about each parameter that got no gradient, and those may be many."""

    def __init__(self, trace: Trace) -> None:
        self.last_calls = {call.module: call for call in trace.calls if call.module}
        self.ran = {path for module in self.last_calls for path in path_prefixes(module)}  # with those that hold them
        self.kinds_run_in = {((call.module or "").rpartition(".")[0], call.kind) for call in trace.calls}
        reached = (name for name, tensor in trace.names.parameters.items() if in_history(trace, tensor))
        self.with_reached_parameter = {path for name in reached for path in path_prefixes(name)[:-1]}


def outputs_of(trace: Trace, module: str) -> list[int]:
    """The module's output at each of its calls."""
    return [call.output for call in trace.calls if call.module == module and call.output is not None]
