"""What the findings about leaks share."""

from __future__ import annotations

from gradtrace_cli.findings.common import at_nodes, library_line, nodes_at, parameters_behind, related
from gradtrace_cli.model.experiments import Leak
from gradtrace_cli.model.trace import Finding, Trace


def leak_finding(trace: Trace, kind: str, leak: Leak, message: str, evidence: str, fix: str) -> Finding:
    """For one of torch's layers, the line to edit is where it is built, unless it is given a mask."""
    used = leak.site.location
    location = leak.built_at.location if leak.built_at and not leak.mask_at else used
    mask = leak.mask_at.location if leak.mask_at else None
    lines = related(("it runs here", used), ("the mask is made here", mask), besides=location)
    lines += related(library_line(leak.site))
    severity = "error"
    if leak.looks_meant is not None:
        severity, message = "note", f"{message} That may be deliberate: {leak.looks_meant}."
    finding = Finding(kind, severity, message, location, parameters_behind(trace, trace.roots), fix, [evidence], lines)
    return at_nodes(finding, trace, nodes_at(trace, leak.site)[:1])  # the leak begins in the first block
