from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import RenderableType

from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report.base import Report, Row, plain
from gradtrace_cli.report.text import plural


@dataclass
class Recorded(Answer):
    files: list[Path]


class RecordedReport(Report[Recorded]):
    columns = ("file", "nodes", "findings")

    def _counts(self) -> Row:
        return {"nodes": len(self.trace.nodes), "findings": sum(f.severity != "note" for f in self.trace.findings)}

    def fields(self) -> Row:
        return {"files": list(map(str, self.answer.files)), "node_count": len(self.trace.nodes)}

    def csv_rows(self) -> Iterator[Row]:
        yield {"file": str(self.answer.files[0]), **self._counts()}
        yield from ({"file": str(file)} for file in self.answer.files[1:])

    def blocks(self) -> Iterator[RenderableType]:
        counts = self._counts()
        whose = " on rank 0" if len(self.answer.files) > 1 else ""
        contents = f"{plural(counts['nodes'], 'node')} and {plural(counts['findings'], 'finding')}{whose}"
        yield plain(f"Wrote {', '.join(map(str, self.answer.files))}: {contents}.")
