"""The table of `leaves`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.names.rolling import families, name_of_family, whole_modules
from gradtrace_cli.queries.common.absence import Absence
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.leaves import Leaf, Leaves, Unreached
from gradtrace_cli.report import base
from gradtrace_cli.report.base import Report, Table, plain
from gradtrace_cli.report.listing import listing_blocks
from gradtrace_cli.report.text import plural, trouble_of

_MOST_UNREACHED_ROWS = 6
_MOST_FROZEN_ROWS = 3  # freezing is usually meant, so beyond this it is only counted


class LeavesReport(Report[Leaves]):
    """Shows the leaves that the loss reaches, and below them the parameters that it misses."""

    limit: int | None = base.SCREEN

    def blocks(self) -> Iterator[RenderableType]:
        answer = self.answer
        types = {f"{leaf.dtype} on {leaf.device}" for leaf in answer.leaves}
        common_type = f" ({min(types)})" if len(types) == 1 else ""
        picked = f", of which --of picks {len(answer.leaves):,}" if answer.left_out else ""
        every = plural(len(answer.leaves) + answer.left_out, "leaf")
        yield plain(f"{names_of_roots(self.trace)} depends on {every}{picked}{common_type}", "bold")
        is_long = len(answer.leaves) + len(answer.unreached) > (self.limit or LeavesReport.limit or 0)
        if is_long:
            yield from self._summary()
        unreached = self._unreached_rows(is_long and self.limit is not None)
        shown = unreached[:_MOST_UNREACHED_ROWS] if is_long and self.limit else unreached
        if answer.leaves:
            room = self.limit and self.limit - len(shown)
            yield from ("", *listing_blocks(answer.listing, room, "leaf", {"type": _types} if len(types) > 1 else {}))
        if shown:
            yield from ("", *_unreached_table(shown, len(answer.unreached)))

    def _summary(self) -> Iterator[Text]:
        troubles = Counter(trouble_of(leaf.grad) for leaf in self.answer.leaves)
        words = {"nonfinite": "not finite", "zero": "zero"}
        if wrong := [f"{words[kind]} for {count:,}" for kind, count in troubles.items() if kind]:
            yield plain(f"The gradient is {' and '.join(wrong)} of them.", "yellow")
        kinds = Counter(missed.absence.kind for missed in self.answer.unreached)
        if kinds:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items(), key=_frozen_last))
            counts, style = ("all frozen", "") if list(kinds) == ["frozen"] else (counts, "yellow")
            yield plain(f"It misses {plural(len(self.answer.unreached), 'parameter')}: {counts}.", style)

    def _unreached_rows(self, rolled: bool) -> list[tuple[str, int, Absence]]:
        """Each row's name, how many parameters it stands for, and their cause."""
        unreached = sorted(self.answer.unreached, key=lambda missed: missed.absence.kind == "frozen")
        if not rolled:
            return [(missed.name, 1, missed.absence) for missed in unreached]
        by_cause: dict[object, list[Unreached]] = {}
        for missed in unreached:
            by_cause.setdefault((missed.absence.reason, missed.absence.location), []).append(missed)
        every = [self.trace.name_of(tensor) for tensor in self.trace.names.parameters.values()]
        rows = []
        for alike in by_cause.values():
            cause, modules = alike[0].absence, whole_modules((missed.name for missed in alike), every)
            found = families(list(modules), str, 1)
            if cause.kind == "frozen" and len(found) > _MOST_FROZEN_ROWS:
                name = (
                    "all the others"
                    if len(by_cause) == 1 and not self.answer.left_out
                    else f"{name_of_family(found[0])} ..."
                )
                rows.append((name, len(alike), cause))
            else:
                rows += [(name_of_family(names), sum(map(modules.__getitem__, names)), cause) for names in found]
        return rows


def _frozen_last(count_of_kind: tuple[str, int]) -> bool:
    return count_of_kind[0] == "frozen"


def _types(rows: Sequence[Sequence[Leaf]]) -> list[str]:
    return [", ".join(sorted({f"{leaf.dtype} {leaf.device}" for leaf in row})) for row in rows]


def _unreached_table(rows: list[tuple[str, int, Absence]], total: int) -> list[RenderableType]:
    is_rolled = any(count > 1 for _, count, _ in rows)
    table = Table("not reached", *([">count"] if is_rolled else []), "why", "where")
    for name, count, cause in rows:
        counts = [f"{count:,}"] if is_rolled else []
        table.add_row(plain(name, "yellow"), *counts, cause.reason, base.place(cause.location))
    return [table, *base.left_out(total - sum(count for _, count, _ in rows), "unreached parameters")]
