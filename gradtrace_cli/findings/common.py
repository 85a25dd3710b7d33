"""What the kinds of finding share."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from gradtrace_cli.model.evidence import Observation
from gradtrace_cli.model.trace import Finding, Location, Site

_SEVERITIES = ("error", "warning", "note")

Related = list[tuple[str, Location]]


def related(*lines: tuple[str, Location | None], besides: Location | None = None) -> Related:
    def same(first: Location, second: Location | None) -> bool:
        return second is not None and (first.file, first.line) == (second.file, second.line)

    return [(role, location) for role, location in lines if location is not None and not same(location, besides)]


def line_of_node(seen: Observation, node: int) -> Location | None:
    """The line to edit. For a layer that the user never calls, as in a Sequential, that is where it was built."""
    trace = seen.trace
    found = trace.nodes[node]
    call = None if found.call is None else trace.calls[found.call]
    if call is not None and call.parent is not None and found.call in seen.built_at:
        built_at = seen.built_at[found.call or 0]
        by_user = built_at.library is None or "/torch/" in built_at.library.file.replace("\\", "/")
        if by_user and trace.calls[call.parent].site.frames == call.site.frames:
            return built_at.location
    return found.site.location


def line_with(site: Site, name: str, assigned: bool = False) -> Location | None:
    """The frame of a stack at which a variable is mentioned, or assigned."""
    words = re.findall(r"[^\W\d]\w*", name.rpartition(":")[2])
    pattern = rf"\b{words[-1]}\b" + (r"[^=(]*=(?!=)" if assigned else "") if words else "$^"
    return next((frame for frame in reversed(site.frames) if re.search(pattern, frame.text)), site.location)


def about(finding: Finding, *tensors: str, severity: str | None = None) -> Finding:
    return replace(finding, tensors=list(tensors), severity=severity or finding.severity)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each root cause, the gravest first."""
    by_cause: dict[object, Finding] = {}
    for finding in findings:
        at = finding.location
        cause = (finding.kind, finding.severity == "note", (at.file, at.line) if at else finding.message)
        first = by_cause.setdefault(cause, replace(finding, tensors=[]))
        first.tensors = list(dict.fromkeys([*first.tensors, *finding.tensors]))
        first.severity = min(first.severity, finding.severity, key=_SEVERITIES.index)
    return sorted(by_cause.values(), key=lambda finding: _SEVERITIES.index(finding.severity))
