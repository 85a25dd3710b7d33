"""`--ignore KIND[:NAME]`: findings that the user has accepted."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from gradtrace_cli.findings.rules import KINDS
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Finding


def parse_ignore(text: str) -> tuple[str, str | None]:
    kind, _, name = (part.strip() for part in text.partition(":"))
    if kind.lower() not in KINDS:
        raise GradtraceError(f"--ignore {text}: there is no kind '{kind}'. The kinds are {', '.join(KINDS)}.")
    return kind.lower(), name or None


def _covers(pattern: str, name: str) -> bool:
    """A module covers its parameters, with or without the model's variable before it."""
    dotted = pattern.replace("[", ".").replace("]", "")
    spellings = {
        pattern,
        dotted,
        *([dotted.partition(".")[2]] if dotted.startswith(("model.", "net.", "self.")) else []),
    }
    return any(f"{name}.".startswith(f"{one}.") or fnmatch.fnmatchcase(name, one) for one in spellings)


def apply_ignores(findings: Sequence[Finding], ignores: Sequence[tuple[str, str | None]]) -> list[Finding]:
    """What is ignored becomes a note, so that it is still said."""
    kept = []
    for finding in findings:
        patterns = [name for kind, name in ignores if kind == finding.kind and finding.severity != "note"]
        whole = None in patterns or str(finding.location) in patterns
        accepted = [
            name for name in finding.tensors if whole or any(_covers(pattern or "", name) for pattern in patterns)
        ]
        rest = [name for name in finding.tensors if name not in accepted]
        if rest or not (whole or accepted):
            kept.append(replace(finding, tensors=rest))
        if whole or accepted:
            kept.append(replace(finding, severity="note", tensors=accepted, message=f"Ignored: {finding.message}"))
    return kept
