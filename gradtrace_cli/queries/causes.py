"""What the passes behind `split` and `memory` find, as plain values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from gradtrace_cli.model.trace import Grad, Shape, Site

# The inner product of each pair of some gradients.
Products = list[list[float]]


@dataclass
class TermGradient:
    grad: Grad | None  # over all the targets together, with the term's weight in it
    weight: float | None = None
    value: float | None = None


@dataclass
class TermGradients:
    total: Grad | None
    parts: list[TermGradient]  # one for each term, and one more if some gradient passes through none of them
    products: dict[int, Products]  # by target: of the parts and, last, of the total

    def products_within(self, targets: Iterable[int]) -> Products:
        """Of the gradients of some targets together."""
        tables = [self.products[target] for target in targets if target in self.products]
        positions = range(len(self.parts) + 1)
        return [[sum(table[row][column] for table in tables) for column in positions] for row in positions]


class State(str, Enum):
    """How a storage is kept. One that is saved in several ways has the first of them."""

    HELD = "held"
    CHECKPOINT_INPUT = "checkpoint input"
    PACKED = "packed"  # a hook keeps something else on the same device, such as a narrower copy
    OFFLOADED = "offloaded"
    RECOMPUTED = "recomputed"


@dataclass
class SavedStorage:
    bytes: int  # that it takes on its device until backward
    spared: int  # that it would take besides, with no checkpoint or hook
    state: State
    node: int  # the one that made it, or else the first that saved it
    tensors: list[int]  # those of the trace that lie in it
    buffer: str | None  # its path, if it is a module's buffer
    site: Site
    module: str | None
    shape: Shape | None
    dtype: str
    device: str
