"""The table of `grads`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.queries.grads import Grads, NamedGrad
from gradtrace_cli.report.base import Report, places, plain
from gradtrace_cli.report.listing import listing_blocks
from gradtrace_cli.report.positions import along_blocks
from gradtrace_cli.report.text import number

_MOST_TENSORS_IN_FULL = 4


def _made_at(rows: Sequence[Sequence[NamedGrad]]) -> list[Text]:
    """A rolled row has a place only if all its tensors share it."""
    cells = places([row[0].step for row in rows])
    counts = (len({(member.step.location, member.step.library) for member in row}) for row in rows)
    return [cell if count == 1 else plain("various", "dim") for cell, count in zip(cells, counts, strict=True)]


class GradsReport(Report[Grads]):
    """Shows named tensors with their gradients, or with --along their norms by position."""

    limit: int | None = 60

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        if answer.axis is not None:
            yield from along_blocks(answer, self.limit)
        else:
            yield from listing_blocks(answer.listing, self.limit, "tensor", {"made at": _made_at})
        if not answer.chosen and answer.groups is None and any(row.grad is None for row in answer.tensors):
            yield plain("Where the gradient is `none`, --of NAME computes it or says why there is none.", "dim")
        in_full = answer.chosen and len(answer.tensors) <= _MOST_TENSORS_IN_FULL and answer.axis is None
        for row in answer.tensors:
            values = row.grad.values if row.grad else None
            if in_full and values and len(values) > 1:
                yield from ("", plain(f"{row.step.label}: {'  '.join(map(number, values))}"))
            if row.why_not:
                yield from ("", plain(row.why_not, "yellow"))
