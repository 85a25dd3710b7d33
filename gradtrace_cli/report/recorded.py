"""The one line that `record` prints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import RenderableType

from gradtrace_cli.findings.ignoring import Sorted
from gradtrace_cli.queries.printing import CsvOnly, Hidden, Printed, Rows
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report.base import Report, plain
from gradtrace_cli.report.text import plural, silenced_text


class RecordedFile(NamedTuple):
    """A line of the CSV. The counts are known only for the first rank's file."""

    file: Path
    nodes: int | None = None
    findings: int | None = None


@dataclass
class Recorded(Answer):
    """The answer of `record`: the files that it wrote, one for each rank."""

    files: list[Path]
    judged: Hidden[Sorted]  # the file itself has them all

    @property
    def node_count(self) -> Printed[int]:
        return len(self.trace.nodes)

    @property
    def finding_count(self) -> int:
        return sum(finding.severity != "note" for finding in self.judged.kept)

    @property
    def rows(self) -> CsvOnly[Rows[list[RecordedFile]]]:
        first, *others = self.files
        return [RecordedFile(first, self.node_count, self.finding_count), *map(RecordedFile, others)]


class RecordedReport(Report[Recorded]):
    """Says which files were written, and how much they hold."""

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        whose = " on rank 0" if len(answer.files) > 1 else ""
        contents = f"{plural(answer.node_count, 'node')} and {plural(answer.finding_count, 'finding')}{whose}"
        yield plain(
            f"Wrote {', '.join(map(str, answer.files))}: {contents}{silenced_text(len(answer.judged.silenced))}."
        )
