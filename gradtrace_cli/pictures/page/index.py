"""Every way to name a tensor or a module, for the page's search."""

from __future__ import annotations

from collections import defaultdict

from gradtrace_cli.model.trace import Site, Trace
from gradtrace_cli.names.library_names import library_variables
from gradtrace_cli.names.naming import every_name, local_stems
from gradtrace_cli.pictures.details import site_details
from gradtrace_cli.pictures.names import Namer
from gradtrace_cli.pictures.page.listing import Json
from gradtrace_cli.queries.common.absence import explain_absence
from gradtrace_cli.queries.common.describe import label_of
from gradtrace_cli.report.text import grad_text, shape_text

_MOST_TENSORS = 12_000

# A row is a list, because there are many.
_COLUMNS = ("tensor", "name", "aliases", "id", "op", "module", "shape", "gradient", "site")


def index(trace: Trace, namer: Namer) -> Json:
    known = [number for number, tensor in enumerate(trace.tensors) if tensor.name or tensor.node is not None]
    known.sort(key=lambda number: (trace.tensors[number].facts is None, trace.tensors[number].name is None))
    kept = set(known[:_MOST_TENSORS])
    aliases: dict[int, list[str]] = defaultdict(list)
    for tensor, name in every_name(trace):
        aliases[tensor].append(name)
    for variable, values in library_variables(trace).items():
        for count, tensor in enumerate(values, 1):
            aliases[tensor].append(f"{variable}#{count}")
    sites: dict[Site, int] = {}
    rows = []
    for tensor in sorted(kept):
        name, node_id = _name(trace, namer, tensor), _id(trace, tensor)
        others = dict.fromkeys([*aliases[tensor], namer.tensor(tensor), label_of(trace, tensor)])
        site = sites.setdefault(trace.site_of(tensor), len(sites))
        rows.append(
            [tensor, name, [a for a in others if a not in (name, node_id)], node_id, *_facts(trace, tensor), site]
        )
    return {
        "columns": _COLUMNS,
        "rows": rows,
        "leftOut": len(known) - len(rows),
        "sites": [_site(site) for site in sites],
        "locals": [
            {"stem": stem, "function": local.function, "name": local.name, "values": local.values}
            for local, stem in zip(trace.names.locals, local_stems(trace), strict=True)
            if not kept.isdisjoint(local.values)
        ],
        "moduleVariables": list(trace.names.module_variables.items()),
    }


def _name(trace: Trace, namer: Namer, tensor: int) -> str:
    """A module's output must not look like the module."""
    label = namer.in_full(tensor)
    is_output = label.partition("#")[0] in trace.names.modules and trace.tensors[tensor].node is not None
    return f"{label} (output)" if is_output else label


def _id(trace: Trace, tensor: int) -> str:
    found = trace.tensors[tensor]
    if found.node is None:
        return ""
    node_id = trace.nodes[found.node].id
    return f"{node_id}.{found.slot}" if len(trace.outputs[found.node]) > 1 else node_id


def _facts(trace: Trace, tensor: int) -> tuple[str, str, str, str]:
    """Its operation, its module, its shape and its gradient."""
    found = trace.tensors[tensor]
    shape = f"{shape_text(found.shape)} {found.dtype}".strip()
    is_parameter = found.facts is not None and found.facts.parameter
    if found.node is None:
        return "parameter" if is_parameter else "tensor", "", shape, f"none; {explain_absence(trace, tensor).reason}"
    if trace.nodes[found.node].is_leaf:
        return "parameter" if is_parameter else "leaf", "", shape, grad_text(found.grad)
    return trace.nodes[found.node].op, trace.module_of(found.node) or "", shape, grad_text(found.grad)


def _site(site: Site) -> Json:
    return {
        "details": site_details(site),
        "lines": [str(frame) for frame in (*site.frames, site.library) if frame],
        "expression": site.expression,
    }
