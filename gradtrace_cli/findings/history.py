"""What has happened to one leaf over the backward calls and optimizer steps so far."""

from __future__ import annotations

from dataclasses import dataclass

from gradtrace_cli.model.evidence import LeafState
from gradtrace_cli.model.trace import Finding, TensorFacts

# A leaf can miss several losses between two steps. A zero says most about why, and mere absence least.
_INFORMATIVE = {"unused": 0, "frozen": 1, "cut": 2, "zero": 3}


@dataclass
class History:
    name: str | None
    facts: TensorFacts
    state: LeafState
    first_fingerprint: object
    live_calls: int = 0
    rewrapped: bool = False  # it was made of a value that had history, which is a cut and reported as one
    asked_for: bool = False  # by autograd.grad
    last_position: int = -1  # of its latest use in the forward pass
    first_position: int = -1

    # Since its optimizer last stepped
    live: bool = False
    cause: Finding | None = None
    passing: bool = False  # the cause is a zero that training will cure
    as_target: bool = False  # the cause is a cut of the kind that makes a target
    copied: bool = False  # the cause is that a copy of it is used in its place

    # Over its optimizer's steps
    good_steps: int = 0
    bad_steps: int = 0  # since the last good one
    recovered: bool = False
    verdict: Finding | None = None

    not_leaf: Finding | None = None  # it has no name, and the user takes what was made of it for the parameter

    @property
    def changed(self) -> bool:
        return self.state.fingerprint != self.first_fingerprint

    @property
    def is_written_to(self) -> bool:
        return self.changed or (bool(self.facts.cuts) and not self.rewrapped)

    @property
    def is_passing_copy(self) -> bool:
        return self.rewrapped and self.live_calls < 2

    @property
    def is_absent_or_copied(self) -> bool:
        return self.verdict is not None and (self.verdict.kind in ("unused", "frozen") or self.copied)

    def missed(self, cause: Finding) -> None:
        if self.cause is None or _INFORMATIVE[cause.kind] >= _INFORMATIVE[self.cause.kind]:
            self.cause = cause

    def close_step(self) -> None:
        if self.live:
            self.recovered |= self.bad_steps > 0 and self.good_steps > 0
            self.good_steps, self.bad_steps, self.verdict = self.good_steps + 1, 0, None
        elif self.cause is not None:
            self.bad_steps, self.verdict = self.bad_steps + 1, self.cause
        self.live, self.cause = False, None

    @property
    def fault(self) -> Finding | None:
        """Experts, alternating tasks and dropped layers miss some steps. A fault is never, or never again."""
        if self.verdict is None or not self.good_steps:
            return self.verdict
        for_good = not self.recovered and self.bad_steps >= 2 and self.verdict.kind != "unused"
        return self.verdict if for_good and (self.verdict.kind != "zero" or self.bad_steps >= 3) else None
