"""The numbers behind the heat map, which the picture and its readout share."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gradtrace_cli.model.history import History, Step, badness
from gradtrace_cli.queries.history import Measures, evenly_spaced, measures_of

_MOST_COLUMNS = 480
_USUAL_COLUMNS = 8  # at least, to tell what is usual from


@dataclass
class HeatCell:
    """One layer's numbers in one column of the heat map."""

    step: Step
    grad_norm: float
    weight_norm: float | None
    update_ratio: float | None


@dataclass
class HeatRow:
    """One row of the heat map: some parameters over the whole run."""

    label: str
    cells: list[HeatCell | None]  # each of the step with the largest gradient in its column
    usual: float | None  # its median gradient norm before the first alert

    def factors(self) -> list[float | None]:
        """Over the usual. 0 and NaN stay as they are."""
        return [None if cell is None else cell.grad_norm / (self.usual or 1.0) for cell in self.cells]


@dataclass
class Grid:
    """The heat map's numbers: a row for each layer, and a column for each stretch of steps."""

    columns: list[list[Step]]
    layers: list[HeatRow]

    @property
    def edges(self) -> list[float]:
        return [steps[0].number - 0.5 for steps in self.columns] + [self.columns[-1][-1].number + 0.5]


def grid_of(history: History, groups: dict[str, list[str]]) -> Grid:
    # With several optimizers taking turns, each column must have a step of each.
    turns = len({step.track for step in history.steps[-32:]})
    columns = evenly_spaced(history, min(_MOST_COLUMNS, max(history.summary.steps // turns, 1)))
    used = [[step for step in steps if not step.skipped] for steps in columns]
    trouble = min((alert.step for alert in history.summary.alerts), default=math.inf)
    calm = max(sum(steps[-1].number < trouble for steps in columns), _USUAL_COLUMNS)
    layers = []
    for label, names in groups.items():
        cells = [_largest(steps, measures_of(history, names, steps)) for steps in used]
        layers.append(HeatRow(label, cells, _median(cells[:calm]) or _median(cells)))
    return Grid(columns, layers)


def _largest(steps: Sequence[Step], measures: Measures) -> HeatCell | None:
    rows = zip(steps, measures.grad_norm, measures.weight_norm, measures.update_ratio, strict=True)
    cells = [HeatCell(step, norm, weight, ratio) for step, norm, weight, ratio in rows if norm is not None]
    return max(cells, key=lambda cell: badness(cell.grad_norm), default=None)


def _median(cells: Sequence[HeatCell | None]) -> float | None:
    norms = [cell.grad_norm for cell in cells if cell and 0 < cell.grad_norm < math.inf]
    return statistics.median(norms) if norms else None
