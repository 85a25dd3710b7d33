"""What the kinds of finding share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.evidence import Backward, Carried, Misuse, ModuleSites, OptimizerFacts
from gradtrace_cli.model.trace import Finding, Location, Site, Trace
from gradtrace_cli.names.naming import every_name
from gradtrace_cli.queries.common.describe import label_of, names_of_roots

_SEVERITIES = ("error", "warning", "note")
NO_WHOLE_BACKWARD = "no plain backward() call ran to its end"

_SPOKEN = {
    "getitem": "indexing",
    "add": "addition",
    "sub": "subtraction",
    "mul": "multiplication",
    **dict.fromkeys(("div", "truediv"), "division"),
    **dict.fromkeys(("mm", "addmm", "bmm"), "matrix product"),
    "multi_head_attention_forward": "MultiheadAttention",
}

Related = list[tuple[str, Location]]


def spoken(op: str) -> str:
    """An operation as the user knows it, who may have written an operator or a layer and never seen its name."""
    return _SPOKEN.get(op, op)


def related(*lines: tuple[str, Location | None], besides: Location | None = None) -> Related:
    def same(first: Location, second: Location | None) -> bool:
        return second is not None and (first.file, first.line) == (second.file, second.line)

    return [(role, location) for role, location in lines if location is not None and not same(location, besides)]


def line_of_node(seen: Backward, node: int) -> Location | None:
    """The line to edit. For a layer that the user never calls, as in a Sequential, that is where it was built."""
    trace, sites = seen.trace, seen.first(ModuleSites)
    index = trace.nodes[node].call
    if sites is not None and index is not None and index in sites.layers:
        call, built_at = trace.calls[index], sites.layers[index]
        called_by_container = call.parent is not None and trace.calls[call.parent].site.frames == call.site.frames
        if called_by_container and (built_at.library is None or built_at.library.in_torch):
            return built_at.location
    return trace.nodes[node].site.location


def plain_names(trace: Trace, tensor: int) -> list[str]:
    """Variables first, and without `#2`: the user knows a carrier as its variable, whichever value that has now."""
    locals_ = [local for local in trace.names.locals if tensor in local.values and not local.argument]
    variables = [local.name for local in locals_ if local.visible]
    others = [name.partition("#")[0] for index, name in every_name(trace) if index == tensor]
    kept = [name for name in others if name not in trace.names.modules]
    # An attribute has a newer value by now, and only the line that assigned this one still names it.
    location = trace.site_of(tensor).location
    attribute = re.findall(r"^(?:\w+, )*(\w+(?:\.\w+)+)(?:\[.*?\])? [-+*]?=", location.text) if location else []
    return list(dict.fromkeys([*variables, *kept, *attribute, *others])) or [label_of(trace, tensor)]


def is_assignable(trace: Trace, tensor: int, name: str) -> bool:
    """Whether a name is a variable or an attribute in the user's code, and not an id, a module or an expression."""
    is_label = trace.tensors[tensor].name is None and name == label_of(trace, tensor)
    return not is_label and name not in trace.names.modules and ":" not in name


def detach_between_steps(trace: Trace, tensor: int, name: str) -> str:
    if is_assignable(trace, tensor, name):
        return f"Detach it between steps: `{name} = {name}.detach()`"
    return "Detach the tensor that this line keeps before the next step uses it, or recompute it at each step"


def likeliest_carrier(trace: Trace, carried: list[Carried]) -> Carried:
    return max(carried, key=lambda found: (trace.tensors[found.tensor].name is not None, found.tensor))


def lacking_history(seen: Backward) -> Iterator[tuple[int, tuple[str, Location | None]]]:
    """The tensors that torch refuses because they do not require grad, each with the line at which it does."""
    trace = seen.trace
    for root in trace.roots:
        if trace.tensors[root].node is None:
            yield root, (f"so {names_of_roots(trace)} does not require grad here", trace.site.location)
    for misuse in seen.all(Misuse):
        if seen.raised("no_history") and misuse.operation != "grad":
            yield misuse.tensor, (f"so {misuse.operation} raises here", misuse.site.location)


def unreached_inputs(seen: Backward) -> list[int]:
    """The inputs that autograd.grad has raised an error about."""
    asked = seen.asked if seen.asked and seen.raised("unused_input") else []
    return [tensor for tensor in asked if seen.trace.tensors[tensor].node is None]


def in_frozen_optimizers(seen: Backward) -> list[int]:
    """The leaves of those optimizers that have nothing but frozen ones."""
    frozen = {state.facts.key: index for index, state in seen.leaves.items() if not state.facts.requires_grad}
    optimizers = [found for found in seen.all(OptimizerFacts) if all(key in frozen for key in found.keys)]
    return [frozen[key] for optimizer in optimizers for key in optimizer.keys]


def parameters_behind(trace: Trace, tensors: Iterable[int]) -> list[str]:
    """The names of the leaves whose gradient comes through some tensors."""
    behind = upstream(trace, tensors)
    return [trace.name_of(leaf) for leaf in trace.leaves if leaf in behind and trace.tensors[leaf].name]


def library_line(site: Site) -> tuple[str, Location | None]:
    """For `related`. torch's own line is left out: everyone knows where Linear multiplies."""
    is_telling = site.frames and site.library is not None and not site.library.in_torch
    return "inside the library", site.library if is_telling else None


def line_with(site: Site, name: str, assigned: bool = False) -> Location | None:
    """The frame of a stack at which a variable is mentioned, or assigned."""
    words = re.findall(r"[^\W\d]\w*", name.rpartition(":")[2])
    pattern = rf"\b{words[-1]}\b" + (r"[^=(]*=(?!=)" if assigned else "") if words else "$^"
    return next((frame for frame in reversed(site.frames) if re.search(pattern, frame.text)), site.location)


def about(finding: Finding, *tensors: str, severity: str | None = None) -> Finding:
    return replace(finding, tensors=list(tensors), severity=severity or finding.severity)


def nodes_at(trace: Trace, site: Site) -> list[int]:
    """The nodes that one expression made, in forward order. Repeated blocks share their lines, so each gives some."""
    return [index for index, node in enumerate(trace.nodes) if node.site == site]


def at_nodes(finding: Finding, trace: Trace, nodes: Iterable[int | None]) -> Finding:
    """Says at which operations a finding happens, so that a picture can mark them."""
    return replace(finding, nodes=[trace.refer_to(node) for node in nodes if node is not None])


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each root cause, the gravest first."""
    by_cause: dict[object, Finding] = {}
    for finding in findings:
        at = finding.location
        cause = (finding.kind, finding.severity == "note", (at.file, at.line) if at else finding.message)
        first = by_cause.setdefault(cause, replace(finding, tensors=[], nodes=[]))
        first.tensors += finding.tensors
        first.nodes += finding.nodes
        first.confirmed = first.confirmed or finding.confirmed
        first.severity = min(first.severity, finding.severity, key=_SEVERITIES.index)
    for first in by_cause.values():  # only now, since there may be a finding for each of thousands of parameters
        first.tensors, first.nodes = list(dict.fromkeys(first.tensors)), list(dict.fromkeys(first.nodes))
    return sorted(by_cause.values(), key=lambda finding: _SEVERITIES.index(finding.severity))
