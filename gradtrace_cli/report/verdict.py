"""The answer of `check` and `why`. It is here and not in `queries/`, which lies below the rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from gradtrace_cli.findings.ignoring import apply_ignores
from gradtrace_cli.findings.kinds import Ignore
from gradtrace_cli.findings.rules import KINDS
from gradtrace_cli.findings.why import Comparisons
from gradtrace_cli.model.trace import Finding, Grad, Location, Names
from gradtrace_cli.queries.ancestry import Descent
from gradtrace_cli.queries.common.describe import TensorInfo
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, PathCount, Printed, Renamed, Rows, UnlessNone
from gradtrace_cli.queries.question import Answer


class RelatedLine(NamedTuple):
    """Another line that has a part in a finding."""

    role: str
    location: Flat[Location]


class PrintedFinding(NamedTuple):
    """A finding as JSON and CSV have it. `Finding` itself has the layout of the trace file."""

    kind: str
    severity: str
    tensors: list[str]
    location: Flat[Location | None]
    source: str | None
    message: str
    fix: str
    evidence: list[str]
    related: list[RelatedLine]
    confirmed: str | None

    @staticmethod
    def of(found: Finding) -> PrintedFinding:
        source = found.location.text if found.location else None
        related = [RelatedLine(role, location) for role, location in found.related]
        return PrintedFinding(
            found.kind,
            found.severity,
            found.tensors,
            found.location,
            source,
            found.message,
            found.fix,
            found.evidence,
            related,
            found.confirmed,
        )


class UncheckedKind(NamedTuple):
    """A kind of finding that was not looked for, with the reason."""

    kind: str
    reason: str


class Seen(NamedTuple):
    """How much of a run was seen."""

    calls: int
    steps: int
    close_calls: int  # the first ones, in which every operation was seen
    option: str  # that sees the same stretch again


class SoundGradient(NamedTuple):
    """What `why` tells of a gradient with which nothing is wrong."""

    grad: Grad | None
    path_count: PathCount
    witness: list[TensorInfo]


@dataclass
class Verdict(Answer):
    """The answer of `check` and `why`. Commands amend its fields, so all that it prints is worked out from them."""

    judged: Hidden[list[Finding]]  # findings and notes together
    watched: Hidden[str]  # such as "10 backward calls and 9 optimizer steps"
    fine: Hidden[Descent | None] = None  # for `why`, when there is nothing wrong
    comparisons: Hidden[Comparisons | None] = None  # what `why` held that gradient against
    unchecked: Hidden[dict[str, str]] = field(default_factory=dict)  # by kind, the reason
    was_stopped: Hidden[bool] = False  # the script had more to do
    silenced: Hidden[list[Finding]] = field(default_factory=list)  # the notes for what the user has accepted
    seen: UnlessNone[Seen | None] = None  # for a command that ran a script

    columns = ("kind", "severity", "file", "line", "tensors", "message", "fix")

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self.judged if finding.severity != "note"]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.judged if finding.severity == "note"]

    @property
    def printed_findings(self) -> Annotated[list[PrintedFinding], Renamed("findings")]:
        return list(map(PrintedFinding.of, self.findings))

    @property
    def printed_notes(self) -> Annotated[list[PrintedFinding], Renamed("notes")]:
        return list(map(PrintedFinding.of, self.notes))

    @property
    def silenced_count(self) -> Annotated[int, Renamed("silenced")]:
        return len(self.silenced)

    def silence(self, ignores: Sequence[Ignore], names: Names) -> None:
        """By these, and by the comments on the blamed lines."""
        kept, self.silenced = apply_ignores(self.judged, ignores, names)
        self.judged = [*kept, *self.silenced]

    @property
    def checked(self) -> Printed[list[str]]:
        return [kind for kind in KINDS if kind not in self.unchecked]

    @property
    def unchecked_kinds(self) -> Annotated[list[UncheckedKind], Renamed("unchecked")]:
        return [UncheckedKind(kind, reason) for kind, reason in self.unchecked.items()]

    @property
    def sound_gradient(self) -> UnlessNone[Flat[SoundGradient | None]]:
        return SoundGradient(self.fine.grad, self.fine.path_count, self.fine.witness) if self.fine else None

    @property
    def rows(self) -> CsvOnly[Rows[list[PrintedFinding]]]:
        return list(map(PrintedFinding.of, self.judged))
