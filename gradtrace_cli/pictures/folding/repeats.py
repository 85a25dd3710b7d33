"""Finds repeated blocks and unrolled loops among the things that one module did."""

from __future__ import annotations

from itertools import groupby

from gradtrace_cli.pictures.folding.groups import NodeGroup, gather, repeat_of

_LONGEST_BODY = 600
_PERIODS_TRIED = 8
_NESTED_LOOPS = 3


def roll(groups: list[NodeGroup]) -> list[NodeGroup]:
    """An outer loop may show only once its inner loops are rolled, hence several passes."""
    for _ in range(_NESTED_LOOPS):
        rolled = _roll_once(groups)
        if len(rolled) == len(groups):
            break
        groups = rolled
    return groups


def _roll_once(groups: list[NodeGroup]) -> list[NodeGroup]:
    signatures = [group.signature for group in groups]
    next_alike = [len(groups)] * len(groups)  # for each group, where the next one with its signature is
    latest: dict[int, int] = {}
    for at, signature in enumerate(signatures):
        if signature in latest:
            next_alike[latest[signature]] = at
        latest[signature] = at
    rolled = []
    at = 0
    while at < len(groups):
        period, count = _longest_run(signatures, next_alike, at)
        # Two of a kind may be chance, unless they are whole blocks.
        is_block = period == 1 and groups[at].kind == "call" and not groups[at].layer
        if count >= (2 if is_block else 3) and groups[at].kind != "repeat" and not groups[at].position:
            bodies = [groups[start : start + period] for start in range(at, at + period * count, period)]
            rolled.extend(_runs_of(bodies))
            at += period * count
        else:
            rolled.append(groups[at])
            at += 1
    return rolled


def _longest_run(signatures: list[int], next_alike: list[int], start: int) -> tuple[int, int]:
    """The period and the count that cover the most from here."""
    best, again = (1, 1), start
    for _ in range(_PERIODS_TRIED):
        again = next_alike[again]
        period = again - start
        if again == len(signatures) or period > _LONGEST_BODY:
            break
        body, count = signatures[start:again], 1
        while signatures[start + count * period : start + (count + 1) * period] == body:
            count += 1
        if count > 1 and period * count > best[0] * best[1]:
            best = (period, count)
    return best


def _runs_of(bodies: list[list[NodeGroup]]) -> list[NodeGroup]:
    """The one turn where a NaN begins is not like the others, so the run is broken there."""
    turns = []
    for position, body in enumerate(bodies, 1):
        signature = hash(tuple(group.signature for group in body))
        turns.append(body[0] if len(body) == 1 else gather("turn", roll(body), signature))
        turns[-1].position = position
    return [repeat_of(list(alike)) for _, alike in groupby(turns, lambda turn: (turn.marks, turn.troubles))]
