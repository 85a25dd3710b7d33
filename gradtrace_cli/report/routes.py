"""Takes out of long paths the steps that they all share, which leaves what tells them apart."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from gradtrace_cli.names.globs import expand_ranges
from gradtrace_cli.names.rolling import fold_numbered, split_at_number
from gradtrace_cli.queries.common.labels import ARROW

_FOLDED = re.compile(r"(\S*[.#]\{[0-9,-]+\}\S*)( \(.*\))?")
_ELIDED = re.compile(r"\([0-9,]+ more\)")


def shared_and_own(labels: Sequence[str]) -> tuple[str, list[str]]:
    """`x → a → b → loss` and `x → b → loss` give `x → b → loss`, and then `a` and nothing."""
    rows = [label.split(ARROW) for label in labels]
    shared = set.intersection(*({one for step in row for one in _unfolded(step)} for row in rows))
    shared = {step for step in shared if not _ELIDED.fullmatch(step)}  # each stands for other steps

    def part_of(row: list[str], is_shared: bool) -> str:
        return _folded([one for step in row for one in _unfolded(step) if (one in shared) == is_shared])

    return part_of(rows[0], True), [part_of(row, False) for row in rows]


def _unfolded(step: str) -> list[str]:
    match = _FOLDED.fullmatch(step)
    return [name + (match[2] or "") for name in expand_ranges(match[1])] if match else [step]


def _folded(steps: Sequence[str]) -> str:
    """Steps that differ only in a number may be neighbours, now that others are gone."""

    def family(step: str) -> object:
        name, detail = _parts(step)
        around = split_at_number(name)
        return (around[0], around[2], detail) if around else object()

    runs = [list(map(_parts, run)) for _, run in itertools.groupby(steps, family)]
    return ARROW.join(fold_numbered([name for name, _ in run]) + run[0][1] for run in runs)


def _parts(step: str) -> tuple[str, str]:
    """`h.3.attn (v)` is a name and a detail."""
    name, space, detail = step.partition(" ")
    return name, space + detail
