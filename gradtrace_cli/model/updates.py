"""Evidence of what happens between backward and the next forward pass."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradtrace_cli.model.evidence import OptimizerFacts
from gradtrace_cli.model.trace import Site


@dataclass(slots=True)
class GradEvent:
    """Something that happened to the `.grad` of some leaves."""

    action: str  # backward, clear, clip, unscale, read, changed (in place, by hand), replaced or step
    site: Site
    norms: dict[int, float]  # afterwards, by key; 0 for None
    optimizer: OptimizerFacts | None = None
    amount: float = 1.0  # GradScaler's factor for backward and unscale; the limit for clip
    is_watched: bool = False  # a backward call that hooks or a closure may have taken their own results from


@dataclass(slots=True)
class WeightUpdate:
    """What one optimizer step did to a sample of a parameter's elements: those that had a gradient."""

    key: int
    rate: float | None
    grad_rms: float
    weight_rms: float
    change_rms: float
    moved: float  # the fraction that changed
    dtype: str = "float32"
    typed_at: Site | None = None  # where it was cast to that
    scheduled_at: Site | None = None  # where its optimizer's scheduler was built
    is_stock: bool = True  # the optimizer is one of torch's, which keep no remainder of an update

    @property
    def ratio(self) -> float:
        return self.change_rms / self.weight_rms if self.weight_rms else math.inf


@dataclass(slots=True)
class UpdateOutcome:
    """Whether a step's change to a parameter was still there at the next backward call."""

    key: int
    overwritten_at: Site | None  # set only if the script did not even read the new values first
