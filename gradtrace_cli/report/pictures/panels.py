"""The page's tables, its plot and its search list. Each row says which tensors and edges it lights up."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.resolve import Resolver
from gradtrace_cli.model.trace import Finding, Trace, size_of
from gradtrace_cli.queries.common.describe import describe_tensor
from gradtrace_cli.queries.fanin import cancellation, describe_junction, interest
from gradtrace_cli.report.pictures.folding.selection import Selection
from gradtrace_cli.report.pictures.measuring import Measured
from gradtrace_cli.report.pictures.names import Namer
from gradtrace_cli.report.text import grad_text, percent, plural, trouble_of

_MOST_JUNCTIONS = 100
_MOST_BRANCHES = 6
_MOST_POINTS = 500
_MOST_NAMES = 20_000
_MOST_TENSORS_OF_FINDING = 50

Json = dict[str, Any]


def panels(measured: Measured, namer: Namer) -> Json:
    selection = measured.selection
    return {
        "tables": {
            "paths": _paths(measured),
            "fanin": _fanin(selection, namer),
            "findings": _findings(selection.trace),
        },
        "plot": _plot(selection, namer),
        **_names(selection),
    }


def _paths(measured: Measured) -> Json:
    trace = measured.selection.trace
    rows = [
        {
            "cells": [f"{rank}. {row.label}", grad_text(row.grad), percent(row.share)],
            "edges": edges,
            "tensors": [*(trace.edges[edge].tensor for edge in edges), *trace.outputs[trace.edges[edges[-1]].consumer]],
            "stay": True,
        }
        for rank, (row, edges) in enumerate(measured.paths, 1)
        if edges
    ]
    footer = "Paths need --from NAME, a live run, and a gradient that is finite and not zero."
    if rows and measured.path_count is not None:
        rest = measured.path_count - len(rows)
        share = 1 - sum(row.share or 0.0 for row, _ in measured.paths)
        footer = f"The rest, with {plural(rest, 'more path', 9)}: {percent(share)}." if rest else "These are all."
    return {"columns": ["path", "gradient", "share"], "rows": rows, "footer": footer}


def _fanin(selection: Selection, namer: Namer) -> Json:
    trace = selection.trace
    junctions = [tensor for tensor in range(len(trace.tensors)) if len(selection.uses(tensor)) > 1]
    junctions.sort(key=lambda tensor: -interest(trace, tensor))
    rows = []
    for tensor in junctions[:_MOST_JUNCTIONS]:
        branches = describe_junction(trace, tensor).branches
        more = [f"{percent(b.share)}  {grad_text(b.grad)}  via {b.step.description}" for b in branches[:_MOST_BRANCHES]]
        if len(branches) > _MOST_BRANCHES:
            more.append(f"and {len(branches) - _MOST_BRANCHES:,} more")
        name = namer.short(describe_tensor(trace, tensor).description)
        cells = [name, grad_text(trace.tensors[tensor].grad), percent(cancellation(trace, tensor))]
        stay = len(branches) > _MOST_BRANCHES  # no drawing shows that many apart, so the page keeps the one it has
        rows.append({"cells": cells, "more": more, "tensors": [tensor], "edges": trace.uses[tensor], "stay": stay})
    footer = "" if rows else "No tensor is used twice."
    if left := len(junctions) - len(rows):
        footer = f"{left:,} more; `gradtrace fanin --all` lists them."
    return {"columns": ["junction", "sum", "cancels"], "rows": rows, "footer": footer}


def _findings(trace: Trace) -> Json:
    rows = []
    for finding in trace.findings:
        more = [f"{finding.location}  {finding.location.text}"] if finding.location else []
        if finding.fix:
            more.append(f"Fix: {finding.fix}")
        cells = [finding.message, finding.severity]
        tensors = _tensors_of(trace, finding)
        place = str(finding.location or "")
        rows.append({"cells": cells, "more": more, "tensors": tensors, "edges": [], "place": place, "stay": True})
    footer = "" if rows else "None are recorded for this backward call. `gradtrace check` watches several steps."
    return {"columns": ["finding", "severity"], "rows": rows, "footer": footer}


def _tensors_of(trace: Trace, finding: Finding) -> list[int]:
    """What was computed on its line, and the tensors that it names."""
    resolver, at = Resolver(trace, Remarks()), finding.location
    found = [
        tensor
        for index, node in enumerate(trace.nodes)
        if at and (location := node.site.location) and (location.file, location.line) == (at.file, at.line)
        for tensor in trace.outputs[index]
    ][-_MOST_TENSORS_OF_FINDING:]
    for name in finding.tensors[:_MOST_TENSORS_OF_FINDING]:
        with suppress(GradtraceError):  # it may name a tensor of another backward call
            found.extend(resolver.tensors(name))
    return found


def _plot(selection: Selection, namer: Namer) -> Json:
    """The gradient by depth, which shows it vanish or explode: the largest leaf and intermediate in each band."""
    trace = selection.trace
    depths = _depths(selection)
    band = max(depths.values(), default=0) // _MOST_POINTS + 1
    bands: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for tensor, depth in depths.items():
        maker = trace.tensors[tensor].node
        if maker is not None and not _is_transposed_leaf(trace, maker):
            bands[depth // band, trace.nodes[maker].is_leaf].append(tensor)
    points: list[Json] = []
    for (_, is_leaf), tensors in bands.items():
        tensor = max(tensors, key=lambda tensor: size_of(trace.tensors[tensor].grad))
        grad = trace.tensors[tensor].grad
        trouble = trouble_of(grad)
        log = round(math.log10(grad.norm), 4) if grad and not trouble and math.isfinite(grad.norm) else None
        label = f"{namer.tensor(tensor)}: {grad_text(grad)}"
        points.append(
            {"depth": depths[tensor], "tensor": tensor, "leaf": is_leaf, "trouble": trouble, "log": log, "label": label}
        )
    return {"points": sorted(points, key=lambda point: point["depth"]), "band": band}


def _depths(selection: Selection) -> dict[int, int]:
    """For each tensor, the number of operations on its longest route to a root."""
    trace = selection.trace
    depths = dict.fromkeys(trace.roots, 0)
    for node in reversed(selection.nodes):
        beyond = 1 + max(depths.get(tensor, 0) for tensor in trace.outputs[node])
        for edge in selection.inputs(node):
            tensor = trace.edges[edge].tensor
            depths[tensor] = max(depths.get(tensor, 0), beyond)
    return depths


def _is_transposed_leaf(trace: Trace, node: int) -> bool:
    """A Linear's transposed weight would put a weight's gradient among those of the activations."""
    if trace.nodes[node].op != "t" or not trace.inputs[node]:
        return False
    return trace.nodes[trace.tensors[trace.edges[trace.inputs[node][0]].tensor].node or 0].is_leaf


def _names(selection: Selection) -> Json:
    trace = selection.trace
    named = [(tensor.name, index) for index, tensor in enumerate(trace.tensors) if tensor.name]
    names = [[name, index, grad_text(trace.tensors[index].grad)] for name, index in named[:_MOST_NAMES]]
    return {"names": names, "namesLeftOut": len(named) - len(names)}
