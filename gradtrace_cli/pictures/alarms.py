"""What a picture says of a finding: a few words on its box, and its message above the graph."""

from __future__ import annotations

from typing import NamedTuple

from gradtrace_cli.pictures.folding.marks import Mark

_WORDS = {
    "cut": "the gradient stops here",
    "zero": "zero starts here",
    "nonfinite": "NaN or inf starts here",
    "unused": "never used",
    "frozen": "frozen",
    "not_leaf": "not a leaf",
    "not_optimized": "not stepped by an optimizer",
    "inplace": "needs a value that was overwritten",
    "freed_graph": "its graph is already freed",
    "growing_graph": "keeps earlier steps alive",
    "wrong_backward": "its backward is wrong",
    "stale_grad": "stepped with a stale gradient",
    "step_order": "cleared, clipped or stepped out of order",
    "lost_update": "the update is lost",
    "sample_leak": "samples mix here",
    "future_leak": "the answer leaks in here",
    "loss_misuse": "the loss is misused here",
    "vanishing": "the gradient vanishes",
    "exploding": "the gradient explodes",
    "label_shift": "the labels are shifted wrongly",
    "padding": "padding counts here",
    "accumulation": "weighs samples by their micro-batch",
    "batches": "the batches misrepresent the data",
    "unreachable_target": "cannot reach the targets",
    "no_progress": "no update can change the loss",
    "mode": "training and evaluation are mixed up",
    "unsynced": "drifts apart between ranks",
}


class Badge(NamedTuple):
    """The numbered label of a finding on its box."""

    number: int
    words: str
    ink: str


def badge_of(mark: Mark) -> Badge:
    kind = mark.finding.kind
    if not mark.is_fault:
        return Badge(mark.number, "note", "faint")
    return Badge(mark.number, _WORDS.get(kind, kind.replace("_", " ")), "zero" if kind == "zero" else "alarm")


def headline_of(mark: Mark) -> Badge:
    finding = mark.finding
    kind = finding.kind if mark.is_fault else "note"
    return badge_of(mark)._replace(words=f"{kind} at {finding.location}" if finding.location else kind)
