from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.queries.grads import Grads, NamedGrad
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Row, places, plain
from gradtrace_cli.report.listing import csv_columns, groups_csv, groups_json, listing_blocks, stats_csv, stats_json
from gradtrace_cli.report.positions import along_blocks
from gradtrace_cli.report.text import number

_COLUMNS = ("name", "op", "module", "shape", "norm", "value", "file", "line")
_ALONG_COLUMNS = ("name", "position", "norm", "op", "module", "shape", "file", "line")
_MOST_TENSORS_IN_FULL = 4


def _made_at(rows: Sequence[Sequence[NamedGrad]]) -> list[Text]:
    """A rolled row has a place only if all its tensors share it."""
    cells = places([row[0].step for row in rows])
    counts = (len({(member.step.location, member.step.library) for member in row}) for row in rows)
    return [cell if count == 1 else plain("various", "dim") for cell, count in zip(cells, counts, strict=True)]


class GradsReport(Report[Grads]):
    limit: int | None = 60

    def __init__(self, answer: Grads) -> None:
        super().__init__(answer)
        self.columns = csv_columns(answer.listing, _COLUMNS if answer.axis is None else _ALONG_COLUMNS)

    def fields(self) -> Row:
        return {"tensors": list(map(self._row_json, self.answer.tensors)), **groups_json(self.answer.listing)}

    def _row_json(self, row: NamedGrad) -> Row:
        found = {**base.info_json(row.step), "grad": base.grad_json(row.grad), "aliases": row.aliases}
        if self.answer.axis is not None:
            found["along"] = None if row.along is None else list(map(base.number_json, row.along))
            found["positions"] = None if row.along is None else list(row.positions)
        return {**found, **stats_json(self.answer.listing, row)}

    def csv_rows(self) -> Iterator[Row]:
        listing = self.answer.listing
        if listing.groups is not None:
            yield from groups_csv(listing)
            return
        for row in listing.entries:
            about = {**base.info_csv(row.step), **stats_csv(listing, row)}
            if self.answer.axis is None:
                yield {**about, **base.grad_csv(row.grad)}
            for position, norm in zip(row.positions, row.along or (), strict=True):
                yield {**about, "position": position, "norm": norm}

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        if answer.axis is not None:
            yield from along_blocks(answer, self.limit)
        else:
            yield from listing_blocks(answer.listing, self.limit, "tensor", {"made at": _made_at})
        if not answer.chosen and answer.groups is None and any(row.grad is None for row in answer.tensors):
            yield plain("For a gradient of none, --of NAME finds it or says why there is none.", "dim")
        in_full = answer.chosen and len(answer.tensors) <= _MOST_TENSORS_IN_FULL and answer.axis is None
        for row in answer.tensors:
            values = row.grad.values if row.grad else None
            if in_full and values and len(values) > 1:
                yield from ("", plain(f"{row.step.label}: {'  '.join(map(number, values))}"))
            if row.why_not:
                yield from ("", plain(row.why_not, "yellow"))
