"""Takes out of long paths the steps that they all share, which leaves what tells them apart."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from gradtrace_cli.model.spelling import fold_numbered, unfold_numbered
from gradtrace_cli.queries.common.labels import ARROW

_FOLDED = re.compile(r"(\S*[.#]\{[0-9,-]+\}\S*)( \(.*\))?")
_ELIDED = re.compile(r"\([0-9,]+ more\)")


def shared_and_own(labels: Sequence[str]) -> tuple[str, list[str]]:
    """`x → a → b → loss` and `x → b → loss` give `x → b → loss`, and then `a` and nothing."""
    rows = [label.split(ARROW) for label in labels]
    shared = set.intersection(*({one for step in row for one in _unfolded(step)} for row in rows))
    shared = {step for step in shared if not _ELIDED.fullmatch(step)}  # each stands for other steps

    def part_of(row: list[str], is_shared: bool) -> str:
        kept = (_refolded(step, [(one in shared) == is_shared for one in _unfolded(step)]) for step in row)
        return ARROW.join(filter(None, kept))

    return part_of(rows[0], True), [part_of(row, False) for row in rows]


def _unfolded(step: str) -> list[str]:
    match = _FOLDED.fullmatch(step)
    return [name + (match[2] or "") for name in unfold_numbered(match[1])] if match else [step]


def _refolded(step: str, kept: list[bool]) -> str:
    match = _FOLDED.fullmatch(step)
    if match is None or all(kept) or not any(kept):
        return step if any(kept) else ""
    return fold_numbered(list(itertools.compress(unfold_numbered(match[1]), kept))) + (match[2] or "")
