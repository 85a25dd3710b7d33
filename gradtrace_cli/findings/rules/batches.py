"""batches: the steps do not see the data as it is.

DataLoader(sorted_by_class, batch_size=32)    # with no shuffle=True
x, y = next(iter(loader))    # inside the loop, so always the first batch
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from gradtrace_cli.findings.common import parameters_behind, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.teaching import at_site
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.teaching import Batch, Labels, OneRow, RowTrial
from gradtrace_cli.model.trace import Finding, Site

_FEWEST_STEPS = 3
_FEWEST_ROWS = 4
_BY_CHANCE = 1e-3  # for each step: how likely shuffled data would be to give one class


class Batches(Rule):
    """The rule for batches that hold one class, that never change, or of which one row counts."""

    kind = "batches"
    follows_training = True
    needs = (Batch, Labels)
    helped_by = (RowTrial,)

    def __init__(self) -> None:
        self._labels: dict[Site, dict[int, list[Labels]]] = defaultdict(lambda: defaultdict(list))  # by loss and step
        self._batches: dict[Site, dict[int, list[Batch]]] = defaultdict(lambda: defaultdict(list))  # by backward line
        self._weights: list[str] = []

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        self._weights = self._weights or parameters_behind(seen.trace, seen.trace.roots)
        step = timeline.steps if timeline.optimizers else timeline.calls
        for labels in seen.all(Labels):
            self._labels[labels.site][step].append(labels)
        for batch in seen.all(Batch):
            self._batches[seen.trace.site][step].append(batch)
        for found in (trial.found for trial in seen.all(RowTrial)):
            if found is not None:
                yield at_site(_one_row(found), seen.trace, found.site)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        found = [_one_class(list(by_step.values())) for by_step in self._labels.values()]
        found += (_one_class_counts(list(by_step.values())) for by_step in self._labels.values())
        found += (_same_batch(list(by_step.values())) for by_step in self._batches.values())
        for finding in filter(None, found):
            finding.tensors = self._weights
            yield finding

    def unchecked(self, timeline: Timeline) -> str | None:
        if max(map(len, self._batches.values()), default=0) < _FEWEST_STEPS:
            return f"fewer than {_FEWEST_STEPS} steps on data were seen"
        for by_step in self._labels.values():
            calls = [labels for step in by_step.values() for labels in step]
            is_unknown = all(labels.is_in_order and labels.stored is None for labels in calls)
            if is_unknown and len(_classes(calls)) == 1:
                return "every batch held one class, and the rest of the labels could not be seen"
        return None


def _classes(calls: list[Labels]) -> Counter[int]:
    return sum((Counter(labels.counts) for labels in calls), Counter[int]())


def _one_class(steps: list[list[Labels]]) -> Finding | None:
    """Sorted data also has a step at each border between two classes."""
    seen = _classes([labels for step in steps for labels in step])
    unlikely = [step for step in steps if _chance_of_one_class(step, seen) < _BY_CHANCE]
    if len(unlikely) < _FEWEST_STEPS or 3 * len(unlikely) < 2 * len(steps):
        return None
    first = unlikely[0][0]
    classes, rows = first.stored or seen, _classes(unlikely[0]).total()
    location = (first.loader or first.site).location
    chance = _chance_of_one_class(unlikely[0], seen)
    return Finding(
        Batches.kind,
        "warning",
        "Each batch holds only one class, because the samples are read in the order in which they are stored.",
        location,
        [],
        "Pass shuffle=True." if first.loader else "Shuffle the samples at each epoch, as with torch.randperm.",
        [
            f"In {len(unlikely)} of {len(steps)} steps all labels were equal. The data has {len(classes)} classes.",
            f"In shuffled data, the chance of {rows} equal labels is {max(chance, 1e-300):.0e}.",
        ],
        related(("the loss is here", first.site.location), besides=location),
    )


def _one_class_counts(steps: list[list[Labels]]) -> Finding | None:
    calls = [labels for step in steps for labels in step]
    seen, ignored = _classes(calls), next((labels.ignored for labels in calls if labels.ignored is not None), None)
    if len(steps) < _FEWEST_STEPS or ignored is None or len(seen) != 2:
        return None
    (other,) = seen.keys() - {ignored}
    return Finding(
        Batches.kind,
        "error",
        f"This loss ignores class {ignored}, so the model is taught only class {other}.",
        calls[0].site.location,
        [],
        "Give this task a loss of its own, without ignore_index.",
        [f"ignore_index left out {seen[ignored]:,} labels, and the other {seen[other]:,} were all equal."],
    )


def _chance_of_one_class(step: list[Labels], seen: Counter[int]) -> float:
    """1 for a step that has several, or whose labels the script chose."""
    counts = _classes(step)
    if len(counts) > 1 or counts.total() < _FEWEST_ROWS or not all(labels.is_in_order for labels in step):
        return 1.0
    everything = step[0].stored or seen
    return math.pow(everything.get(next(iter(counts)), 0) / sum(everything.values()), counts.total())


def _same_batch(steps: list[list[Batch]]) -> Finding | None:
    """Training on one batch that is fetched once, or on all the data, asks for nothing new."""
    batches = [batch for step in steps for batch in step]
    first = batches[0]
    if len(steps) < _FEWEST_STEPS or any(batch.asked_at is None for batch in batches) or first.batches == 1:
        return None
    assert first.asked_at is not None
    if len({batch.asked_for for batch in batches}) == 1:
        message, fix = _why_repeated(first, batches[-1].continues)
    elif len({batch.content for batch in batches}) == 1 and all(batch.continues for batch in batches[1:]):
        message = "This loader gives a new batch at each step, but the model is given the same data every time."
        fix = "Pass the loop's own variables to the model and the loss."
    else:
        return None
    evidence = [f"The data was the same in all {len(batches)} backward calls."]
    evidence += [f"The loader has {first.batches:,} batches."] if first.batches else []
    return Finding(Batches.kind, "error", message, first.asked_at.location, [], fix, evidence)


def _why_repeated(batch: Batch, continues: bool) -> tuple[str, str]:
    if not batch.is_from_loader:
        return "This draws the same rows at every step.", "Seed the generator once, before the loop."
    if continues:
        return "This loader gives the same batch at every step.", "Make the data set's __getitem__ use its index."
    fix = "Make the iterator once, before the loop, or write `for batch in loader`."
    return "This restarts the DataLoader at every step, and gets the same batch each time.", fix


def _one_row(found: OneRow) -> Finding:
    return Finding(
        Batches.kind,
        "error",
        f"This takes row {found.row} of the batch, and the other {found.rows - 1} rows have no part in the loss.",
        found.site.location,
        [],
        "Keep the batch's axis, and index the one after it, as in output[:, -1].",
        [f"The first axis has the {found.rows} samples of the batch."],
        confirmed="In a rerun with all the other rows of the input replaced, the loss stayed the same.",
    )
