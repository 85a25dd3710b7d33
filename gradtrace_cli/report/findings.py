"""Findings, laid out like a compiler's errors."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gradtrace_cli.model.trace import Finding, Location
from gradtrace_cli.queries.ancestry import Descent
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Row, plain
from gradtrace_cli.report.text import exact_count, grad_text, plural

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_ROOM_FOR_NAMES = 120


def finding_json(finding: Finding) -> Row:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "tensors": finding.tensors,
        **base.location_json(finding.location),
        "source": finding.location.text if finding.location else None,
        "message": finding.message,
        "fix": finding.fix,
        "evidence": finding.evidence,
        "related": [{"role": role, **base.location_json(location)} for role, location in finding.related],
    }


def describe_watch(calls: int, steps: int) -> str:
    if not calls:
        return "a run that reached no backward call"
    return plural(calls, "backward call") + (f" and {plural(steps, 'optimizer step')}" if steps else "")


def _where(location: Location) -> str:
    """A path that an editor can open from here."""
    inside = location.file.startswith(os.getcwd() + os.sep)
    return f"{os.path.relpath(location.file) if inside else location.file}:{location.line}"


@dataclass
class Verdict(Answer):
    judged: list[Finding]
    watched: str  # such as "10 backward calls and 9 optimizer steps"
    fine: Descent | None = None  # for `why`, when there is nothing wrong


class FindingsReport(Report[Verdict]):
    columns = ("kind", "severity", "file", "line", "tensors", "message", "fix")

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self.answer.judged if finding.severity != "note"]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.answer.judged if finding.severity == "note"]

    @property
    def exit_code(self) -> int:
        return int(bool(self.findings))

    def fields(self) -> Row:
        found: Row = {"findings": list(map(finding_json, self.findings)), "notes": list(map(finding_json, self.notes))}
        if self.answer.fine is not None:
            found["grad"], found["path_count"] = (
                base.grad_json(self.answer.fine.grad),
                exact_count(self.answer.fine.path_count),
            )
            found["witness"] = list(map(base.info_json, self.answer.fine.witness))
        return found

    def csv_rows(self) -> Iterator[Row]:
        return ({**finding_json(finding), "tensors": " ".join(finding.tensors)} for finding in self.answer.judged)

    def blocks(self) -> Iterator[RenderableType]:
        for finding in self.findings:
            yield from (*self._finding(finding), "")
        for note in self.notes:
            details = "; ".join(filter(None, (_where(note.location) if note.location else "", self._names(note))))
            yield Text.assemble((f"note[{note.kind}]: ", "bold"), plain(f"{note.message} ({details})"))
        yield from [""] * bool(self.notes)
        if self.answer.fine is not None:
            yield plain(
                f"The gradient of {self.answer.fine.name} is fine: {grad_text(self.answer.fine.grad)}.", "bold green"
            )
            yield plain(
                f"It arrives by {plural(self.answer.fine.path_count, 'path')}. The shortest: {self.answer.fine.route}"
            )
        else:
            count = plural(len(self.findings), "finding") if self.findings else "No findings"
            yield plain(f"{count} in {self.answer.watched}.", "bold" if self.findings else "bold green")

    def _names(self, finding: Finding) -> str:
        fitting = sum(
            used <= _ROOM_FOR_NAMES for used in itertools.accumulate(len(name) + 2 for name in finding.tensors)
        )
        shown = finding.tensors if self.limit is None else finding.tensors[: max(1, fitting)]
        more = len(finding.tensors) - len(shown)
        return ", ".join(shown) + (f" and {more:,} more; --all lists them" if more else "")

    def _finding(self, finding: Finding) -> Iterator[RenderableType]:
        yield Text.assemble(
            (f"{finding.severity}[{finding.kind}]: ", _STYLES[finding.severity]), plain(finding.message, "bold")
        )
        lines = Table.grid(padding=(0, 1))
        lines.add_column(justify="right", style="cyan", no_wrap=True, min_width=10)
        lines.add_column(overflow="fold")
        for role, location in [("", finding.location), *finding.related]:
            if location is not None:
                lines.add_row(
                    "-->", Text.assemble(plain(_where(location)), plain(f"  {role}" if role else "", "italic"))
                )
                if location.text:
                    lines.add_row(f"{location.line} |", plain(location.text, "dim" if role else "bold"))
        if finding.tensors:
            lines.add_row("affects:", plain(self._names(finding)))
        for evidence in finding.evidence:
            lines.add_row("evidence:", plain(evidence))
        lines.add_row("fix:", plain(finding.fix))
        yield lines
