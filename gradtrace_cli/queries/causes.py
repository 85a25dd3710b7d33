"""What the passes behind `split` and `memory` find, as plain values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated

from gradtrace_cli.model.trace import Grad, Shape, Site
from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.queries.printing import Hidden, Renamed

# The inner product of each pair of some gradients.
Products = list[list[float]]


@dataclass
class TermGradient:
    """The gradient that one term of the loss gives."""

    grad: Grad | None  # over all the targets together, with the term's weight in it
    weight: float | None = None
    value: float | None = None


@dataclass
class TermGradients:
    """The gradients of all the terms of a loss, and how they relate at each target."""

    total: Grad | None
    parts: list[TermGradient]  # one for each term, and one more if some gradient passes through none of them
    products: dict[int, Products]  # by target: of the parts and, last, of the total

    def products_within(self, targets: Iterable[int]) -> Products:
        """Of the gradients of some targets together."""
        tables = [self.products[target] for target in targets if target in self.products]
        positions = range(len(self.parts) + 1)
        return [[sum(table[row][column] for table in tables) for column in positions] for row in positions]


@dataclass(frozen=True)
class Stop:
    """A tensor, or a part of one, at which the gradient is split by position."""

    selection: Selection
    whole: Shape
    axes: tuple[int, ...]  # of what is selected, in rising order

    @property
    def positions(self) -> Shape:
        return tuple(len(self.selection.positions(self.whole, axis)) for axis in self.axes)

    @property
    def whole_axes(self) -> list[int]:
        """`axes`, as the whole tensor counts them."""
        kept = [axis for axis, pick in enumerate(self.selection.picks(self.whole)) if isinstance(pick, range)]
        return [kept[axis] for axis in self.axes]

    def at(self, position: int) -> Selection:
        """The elements of one position. They are numbered with the last axis running fastest."""
        picks = list(self.selection.picks(self.whole))
        for axis, whole_axis in reversed(list(zip(self.axes, self.whole_axes, strict=True))):
            along = self.selection.positions(self.whole, axis)
            position, offset = divmod(position, len(along))
            picks[whole_axis] = along[offset]
        return Selection(self.selection.tensor, tuple(picks))


# Stops whose positions are the same samples, such as a policy's logits and its values.
Batch = list[Stop]


@dataclass
class SampleRequest:
    """Where to split a gradient by sample, and whose gradient it is."""

    batches: list[Batch]
    targets: list[int]
    reductions: list[int]  # the scalars that the loss is a weighted sum of
    unscaled: int | None  # the samples' part of the loss, before any factor on the whole of it
    norms: int = 0  # how many of the largest samples get a pass of their own


@dataclass
class SampleShare:
    """One sample's part in a gradient."""

    share: float | None
    loss: float | None = None
    finite: bool = True  # the gradient that arrives at its elements has no NaN or inf
    grad: Grad | None = None  # only if it got a pass of its own
    cosine: float | None = None  # of that with the total

    def rank(self) -> float:
        return -abs(self.share or 0.0) if self.finite else -math.inf


@dataclass
class SampleShares:
    """A gradient split by sample: for each batch, a share for each of its positions."""

    total: Grad | None
    batches: list[list[SampleShare]]
    rest: float | None  # None if every path passes a sample


class State(str, Enum):
    """How a storage is kept. One that is saved in several ways has the first of them."""

    HELD = "held"
    CHECKPOINT_INPUT = "checkpoint input"
    PACKED = "packed"  # a hook keeps something else on the same device, such as a narrower copy
    OFFLOADED = "offloaded"
    RECOMPUTED = "recomputed"


@dataclass
class SavedStorage:
    """One block of memory that the graph has saved for backward."""

    bytes: int  # that it takes on its device until backward
    spared: Annotated[int, Renamed("spared_bytes")]  # that it would take besides, with no checkpoint or hook
    state: Hidden[State]
    node: Hidden[int]  # the one that made it, or else the first that saved it
    tensors: Hidden[list[int]]  # those of the trace that lie in it
    buffer: Hidden[str | None]  # its path, if it is a module's buffer
    site: Hidden[Site]
    module: Hidden[str | None]
    shape: Hidden[Shape | None]
    dtype: str
    device: str
