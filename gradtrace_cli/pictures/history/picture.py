"""The picture of a history, in each format. As SVG and as a page it shows the values under the pointer."""

from __future__ import annotations

import html
import io
import json
from collections.abc import Sequence
from importlib.resources import files
from os import PathLike
from pathlib import Path
from string import Template

import matplotlib.style
from matplotlib.axes import Axes

from gradtrace_cli.findings.alerts.detector import figure as number
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.files import written_whole
from gradtrace_cli.model.history import History, Step, badness
from gradtrace_cli.model.sharing import shareable_history
from gradtrace_cli.pictures.history.figure import STYLE, draw_figure
from gradtrace_cli.pictures.history.grid import HeatCell, grid_of
from gradtrace_cli.queries.history import at_depth, by_layer, grouped, picked, remarks_on
from gradtrace_cli.report.text import printable

_FORMATS = ("svg", "png", "pdf", "html")
_USUAL_ROWS, _MOST_ROWS = 64, 400
_ASSETS = files(__package__)


class HistoryPicture:
    """The picture of a whole run, which can be saved in any format."""

    def __init__(
        self,
        history: History,
        focus: Sequence[str] = (),
        hide: Sequence[str] = (),
        depth: int | None = None,
        full: bool = False,
    ) -> None:
        history = shareable_history(history)
        hidden = set(picked(history, hide)) if hide else set()
        names = [name for name in picked(history, focus) if name not in hidden]
        if not names or not history.steps:
            raise GradtraceError("There is no parameter, or no step, left to draw.")
        groups = at_depth(names, depth) if depth else {name: [name] for name in names} if full else by_layer(names)
        room = _MOST_ROWS if depth or full else _USUAL_ROWS
        self._history, self.remarks = history, remarks_on(history)
        self._groups = groups if len(groups) <= room else grouped(names, room)
        self._grid = grid_of(history, self._groups)
        if len(groups) > room:
            self.remarks.append(
                f"{len(groups):,} layers were gathered into {len(self._groups)} rows. --focus opens some."
            )
        if len(self._grid.columns) < len(history.steps):
            self.remarks.append("A column of the heat map stands for several steps, and shows the largest gradient.")

    def save(self, path: str | PathLike[str]) -> None:
        path = Path(path)
        form = path.suffix.lower().removeprefix(".")
        if form not in _FORMATS:
            raise GradtraceError(f"A history is drawn as .svg, .png, .pdf or .html, and {path.name} is none of them.")
        content = (
            {"svg": self.svg, "html": self.html}[form]().encode() if form in ("svg", "html") else self._drawn(form)[0]
        )
        with written_whole(path) as partial:
            partial.write_bytes(content)

    def svg(self) -> str:
        drawing, readout = self._drawn("svg")
        start, _, _ = drawing.decode().rpartition("</svg>")
        script = _ASSETS.joinpath("readout.js").read_text(encoding="utf-8")
        # As text in an attribute, the user's names can never be taken for markup.
        data = html.escape(json.dumps(readout))
        return f'{start}<g id="readout" data-values="{data}"/>\n<script>/*<![CDATA[*/{script}/*]]>*/</script></svg>\n'

    def html(self) -> str:
        def escaped(text: str) -> str:
            return html.escape(printable(text))

        summary, drawing = self._history.summary, self.svg()
        alerts = (
            f"<section><h2>{alert.kind} at step {alert.step:,}</h2><p>{escaped(alert.message)}</p>"
            f"<pre>{escaped(alert.fix)}</pre></section>"
            for alert in summary.alerts
        )
        return Template(_ASSETS.joinpath("page.html").read_text(encoding="utf-8")).substitute(
            title=escaped(f"{summary.command} · gradtrace watch"),
            alerts="".join(alerts),
            drawing=drawing[drawing.index("<svg") :],
            remarks="".join(f"<li>{escaped(remark)}</li>" for remark in self.remarks),
        )

    def _repr_png_(self) -> bytes:
        return self._drawn("png")[0]

    def _drawn(self, form: str) -> tuple[bytes, dict[str, object]]:
        out = io.BytesIO()
        with matplotlib.style.context(["default", STYLE]):
            figure, top, heat = draw_figure(self._history, self._grid, self._groups)
            figure.savefig(
                out, format=form, dpi=130, metadata={"Date": None, "Creator": None} if form == "svg" else None
            )
        return out.getvalue(), self._readout(top, heat)

    def _readout(self, top: Axes, heat: Axes) -> dict[str, object]:
        """Places are fractions of the picture, from its top left corner."""
        box = heat.get_position()
        return {
            "box": {
                "left": box.x0,
                "right": box.x1,
                "top": 1 - top.get_position().y1,
                "heat": 1 - box.y1,
                "bottom": 1 - box.y0,
            },
            "edges": self._grid.edges,
            "columns": [
                self._lines_of(max(steps, key=lambda step: badness(step.loss))) for steps in self._grid.columns
            ],
            "layers": [
                {"label": printable(layer.label), "cells": [cell and _values_of(cell) for cell in layer.cells]}
                for layer in self._grid.layers
            ],
        }

    def _lines_of(self, step: Step) -> list[str]:
        values = {"loss": step.loss, "learning rate": step.lr, "gradient norm": step.grad_norm}
        values |= {"clip factor": step.clip, "update ratio": step.update_ratio}
        title = f"step {step.number:,}{', skipped by GradScaler' if step.skipped else ''}"
        return [title, *(f"{name} {number(value)}" for name, value in values.items() if value is not None)]


def _values_of(cell: HeatCell) -> str:
    numbers = (cell.grad_norm, cell.weight_norm, cell.update_ratio)
    return " ".join([f"{cell.step.number:,}", *("-" if value is None else number(value) for value in numbers)])
