"""The page's tables. Each row has details of its own, and says which tensors and edges it lights up."""

from __future__ import annotations

from contextlib import suppress

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Finding, Trace
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.pictures.alarms import badge_of
from gradtrace_cli.pictures.details import line_details, tensor_details
from gradtrace_cli.pictures.folding.marks import Mark
from gradtrace_cli.pictures.folding.selection import PictureSelection
from gradtrace_cli.pictures.measuring import Measured
from gradtrace_cli.pictures.names import Namer
from gradtrace_cli.pictures.page.atlas import told_apart
from gradtrace_cli.pictures.page.listing import MOST_LISTED, Entry, Json, listing, runs, tensor_listing
from gradtrace_cli.queries.common.describe import describe_tensor, describe_use
from gradtrace_cli.queries.fanin import cancellation, describe_junction, interest
from gradtrace_cli.report.text import grad_text, percent, plural

_MOST_JUNCTIONS = 100
_MOST_BRANCHES_APART = 6  # no drawing shows more apart, so the page keeps the drawing that it has


def tables(measured: Measured, namer: Namer, source: str) -> Json:
    found = {
        "finding": _findings(measured.selection),
        "path": _paths(measured, source),
        "junction": _fanin(measured.selection, namer),
    }
    for table in found.values():
        for row, name in zip(table["rows"], told_apart(row["name"] for row in table["rows"]), strict=True):
            row["name"] = name
    return found


def _paths(measured: Measured, source: str) -> Json:
    trace = measured.selection.trace
    rows = []
    for rank, (row, edges) in enumerate(measured.paths, 1):
        if not edges:
            continue
        tensors = [*(trace.edges[edge].tensor for edge in edges), *trace.outputs[trace.edges[edges[-1]].consumer]]
        share = f"{percent(row.share)} of the gradient of {source}"
        results = tensors[1 : len(edges) + 1]
        steps = [(describe_use(trace, edge).description, "", made) for edge, made in zip(edges, results, strict=True)]
        rows.append(
            {
                "name": row.label,
                "cells": [f"{rank}. {row.label}", grad_text(row.grad), percent(row.share)],
                "title": f"path {rank}",
                "details": [("route", row.label), ("gradient", grad_text(row.grad)), ("share", share)],
                "lists": [listing("steps", steps, len(edges))],
                "edges": runs(edges),
                "tensors": runs(tensors),
                "stays": True,
            }
        )
    footer = "Paths need --from NAME, a live run, and a gradient that is finite and not zero."
    if rows and measured.path_count is not None:
        rest = measured.path_count - len(rows)
        left = 1 - sum(row.share or 0.0 for row, _ in measured.paths)
        footer = f"The rest, with {plural(rest, 'more path', 9)}: {percent(left)}." if rest else "These are all."
        footer = f"Shares are of the gradient of {source}. {footer}"
    return {"columns": ["path", "gradient", "share"], "rows": rows, "footer": footer}


def _fanin(selection: PictureSelection, namer: Namer) -> Json:
    trace = selection.trace
    junctions = [tensor for tensor in range(len(trace.tensors)) if len(selection.uses(tensor)) > 1]
    junctions.sort(key=lambda tensor: -interest(trace, tensor))
    rows = [_junction(trace, tensor, namer) for tensor in junctions[:_MOST_JUNCTIONS]]
    footer = (
        "Cancelling is how far the norm of the sum falls short of the sum of the norms."
        if rows
        else "No tensor is used twice."
    )
    if left := len(junctions) - len(rows):
        footer += f" {left:,} more junctions; `gradtrace fanin --all` lists them."
    return {"columns": ["junction", "sum", "cancels"], "rows": rows, "footer": footer}


def _junction(trace: Trace, tensor: int, namer: Namer) -> Json:
    branches = describe_junction(trace, tensor).branches
    entries = [(b.step.description, f"{grad_text(b.grad)} · {percent(b.share)}", None) for b in branches]
    name, cancels = describe_tensor(trace, tensor).description, percent(cancellation(trace, tensor))
    return {
        "name": name,
        "cells": [namer.short(name), grad_text(trace.tensors[tensor].grad), cancels],
        "title": f"Σ at {name}",
        "details": [*tensor_details(trace, tensor), ("cancels", f"{cancels} of the sum of the branches' norms")],
        "lists": [listing("branches, with their shares of this sum", entries)],
        "tensors": runs([tensor]),
        "edges": runs(trace.uses[tensor]),
        "stays": len(branches) > _MOST_BRANCHES_APART,
    }


def _findings(selection: PictureSelection) -> Json:
    """In the order of the numbers on their badges."""
    rows = [_finding(selection.trace, mark) for mark in selection.marks]
    footer = "" if rows else "No finding is recorded for this backward call. `gradtrace check` watches several."
    return {"columns": ["finding", "affects"], "rows": rows, "footer": footer}


def _finding(trace: Trace, mark: Mark) -> Json:
    finding = mark.finding
    affected = _affected(trace, finding)
    lists = [listing("affected", affected, len(finding.tensors))] if affected else []
    if mark.threshold is not None:
        lists.insert(0, tensor_listing("falls below it at", trace.outputs[mark.threshold][:1]))
    details = [("", finding.message), *line_details("line", finding.location)]
    for role, location in finding.related:
        details += line_details("also", location, role)
    details += [("evidence", evidence) for evidence in finding.evidence]
    if finding.confirmed:
        details.append(("confirmed", finding.confirmed))
    if finding.fix:
        details.append(("fix", finding.fix))
    return {
        "name": f"{finding.kind} {finding.location or ''}".strip(),
        "cells": [finding.message, f"{len(finding.tensors):,}"],
        "badge": badge_of(mark)._asdict(),
        "title": f"{finding.severity}: {finding.kind}",
        "details": details,
        "lists": lists,
        "tensors": runs(mark.affected),
        "stays": True,
    }


def _affected(trace: Trace, finding: Finding) -> list[Entry]:
    resolver = Resolver(trace, Remarks())
    entries: list[Entry] = []
    for name in finding.tensors[:MOST_LISTED]:
        entries.append((name, "", None))
        with suppress(GradtraceError):  # it may name a tensor of another backward call
            tensor = resolver.tensor(name)
            entries[-1] = (name, grad_text(trace.tensors[tensor].grad), tensor)
    return entries
