"""accumulation: samples or tokens of one step weigh differently only because of their micro-batch or rank.

loss = F.cross_entropy(logits, labels) / micro_batches    # each has its own number of tokens
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from gradtrace_cli.findings.common import library_line, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.teaching import at_site
from gradtrace_cli.findings.timeline import Timeline, no_step_seen
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.teaching import Average
from gradtrace_cli.model.trace import Finding

_SAME = 0.01  # a bfloat16 loss holds its weight no better
_MATTERS = 1.1  # the largest weight over the smallest


class Accumulation(Rule):
    """The rule for a mean of means whose parts differ in size."""

    kind = "accumulation"
    follows_training = True
    needs = (Average,)

    def __init__(self) -> None:
        self._step_of: dict[int, int] = {}  # by call: how many optimizer steps came before it
        self._parts: dict[str, dict[int, list[Average]]] = defaultdict(lambda: defaultdict(list))  # by place and step
        self._marked: dict[str, Finding] = {}  # by place: a finding that has its tensors and nodes

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for average in seen.all(Average):
            step = self._step_of.setdefault(average.call, timeline.steps)
            self._parts[average.place][step].append(average)
            if average.place not in self._marked:
                blank = Finding(self.kind, "warning", "", average.site.location, [])
                self._marked[average.place] = at_site(blank, seen.trace, average.site)
        yield from ()

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        for place, by_step in self._parts.items():
            steps = [parts for step, parts in by_step.items() if len(parts) > 1 and _were_summed(parts, step, timeline)]
            uneven = [(parts, counts) for parts in steps if (counts := _counts_that_explain(parts))]
            if uneven:
                parts, counts = max(uneven, key=lambda pair: max(pair[1]) / min(pair[1]))
                # The short batch at the end of an epoch is uneven too, now and then.
                is_habit = 2 * len(uneven) > len(steps) and max(counts) > _MATTERS * min(counts)
                yield _finding(self._marked[place], parts, counts, f"{len(uneven)} of {len(steps)}", is_habit)

    def unchecked(self, timeline: Timeline) -> str | None:
        return no_step_seen(timeline) or (None if self._parts else "no sum or mean of the losses was found")


def _were_summed(parts: list[Average], step: int, timeline: Timeline) -> bool:
    """Whether the step that followed used all of these calls."""
    if step >= len(timeline.ledger.steps) or len(timeline.ledger.steps) != timeline.steps:
        return False
    used = max((len(account.deposits) for account in timeline.ledger.steps[step].accounts.values()), default=0)
    return used >= len({part.call for part in parts})


def _counts_that_explain(parts: list[Average]) -> list[float] | None:
    """The parts' sizes, if the weights differ and each is just one over its size, as none is that is set on purpose."""
    weights = [part.weight for part in parts]
    if math.isclose(min(weights), max(weights), rel_tol=_SAME):
        return None
    for counts in reversed(list(zip(*(part.counts for part in parts), strict=True))):
        totals = [weight * count for weight, count in zip(weights, counts, strict=True)]
        if math.isclose(min(totals), max(totals), rel_tol=_SAME):
            return list(counts)
    return None


def _finding(marked: Finding, parts: list[Average], counts: list[float], how_often: str, is_habit: bool) -> Finding:
    on_ranks = any(part.is_other_rank for part in parts)
    unit = "rank" if len({part.call for part in parts}) == 1 else "micro-batch"
    weights, total = [part.weight for part in parts], "all micro-batches of the step"
    if on_ranks:
        total = "all ranks (all_reduce the count, and multiply by the number of ranks, since DDP averages)"
    return Finding(
        Accumulation.kind,
        "warning" if is_habit else "note",
        f"Each {unit} takes its own mean here, so the samples or tokens of a smaller one get more weight.",
        marked.location,
        marked.tensors,
        f"Use reduction='sum', and divide by the number of samples or tokens in {total}.",
        [
            f"In one step, a {unit} of {min(counts):,.4g} samples or tokens gave each a weight of {max(weights):.3g}, "
            f"and one of {max(counts):,.4g} gave each {min(weights):.3g}, "
            f"which is {max(weights) / min(weights):.3g} times less.",
            f"The weights were uneven in {how_often} steps.",
        ],
        related(library_line(parts[0].site)),
        marked.nodes,
        f"The weights were measured in backward. Every {unit} has the same total weight, whatever its size.",
    )
