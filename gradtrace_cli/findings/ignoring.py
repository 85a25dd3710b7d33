"""Sets apart the findings that the user has accepted: by `--ignore`, by a setting or by a comment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gradtrace_cli.findings.kinds import Ignore
from gradtrace_cli.findings.settings import kinds_silenced_at
from gradtrace_cli.model.trace import Finding, Names
from gradtrace_cli.names.matching import Matcher


class Sorted(NamedTuple):
    """Findings and notes, by whether they were accepted. One is in both if only some of its tensors were."""

    kept: list[Finding]
    silenced: list[Finding]  # each has become a note


def apply_ignores(findings: Sequence[Finding], ignores: Sequence[Ignore], names: Names) -> Sorted:
    """`names` are those of the run that was judged."""
    result, matcher = Sorted([], []), Matcher(names)
    for finding in findings:
        patterns = [name for kind, name in ignores if kind == finding.kind]
        is_commented = finding.kind in kinds_silenced_at(finding.location)
        if is_commented or None in patterns or str(finding.location) in patterns:
            result.silenced.append(_as_ignored(finding, finding.tensors))
            continue
        accepted = {name for one in filter(None, patterns) for name in matcher.select_for_certain(one, finding.tensors)}
        rest = [name for name in finding.tensors if name not in accepted]
        if accepted:
            result.silenced.append(_as_ignored(finding, [name for name in finding.tensors if name in accepted]))
        if rest or not accepted:
            result.kept.append(replace(finding, tensors=rest))
    return result


def _as_ignored(finding: Finding, tensors: list[str]) -> Finding:
    return replace(finding, severity="note", tensors=tensors, message=f"Ignored: {finding.message}")
