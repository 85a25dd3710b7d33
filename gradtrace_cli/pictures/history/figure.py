"""Lays the picture out with matplotlib."""

from __future__ import annotations

import math
from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from gradtrace_cli.findings.alerts.detector import figure as number
from gradtrace_cli.model.history import History
from gradtrace_cli.pictures.history.grid import Grid
from gradtrace_cli.report.sparklines import is_logarithmic
from gradtrace_cli.report.text import plural, printable

STYLE = {
    "text.parse_math": False,  # a user's name may hold dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "gradtrace",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

_CURVES = {"loss": "loss", "lr": "learning\nrate", "update_ratio": "update\nratio"}
_ALERT, _ZERO, _NONFINITE, _ABSENT = "#c2255c", "#212529", "#e000e0", "#ced4da"
_ORDERS = 2  # of magnitude, on either side of the usual gradient
_MOST_LABELLED_ALERTS = 8


def draw_figure(history: History, grid: Grid, groups: dict[str, list[str]]) -> tuple[Figure, Axes, Axes]:
    """Also gives the topmost axes and those of the heat map."""
    curves = [key for key in _CURVES if key == "loss" or any(getattr(step, key) for step in history.steps)]
    heights = [1.7, *[0.7] * (len(curves) - 1), max(0.17 * len(grid.layers), 1.2)]
    figure = Figure(figsize=(11, sum(heights) + 1.6), layout="constrained")
    *panels, heat = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for axes, series in zip(panels, curves, strict=True):
        _draw_curve(axes, history, series)
    _draw_heat_map(figure, heat, grid)
    _mark_alerts([*panels, heat], history, groups)
    summary = history.summary
    count = plural(len(summary.alerts), "alert") if summary.alerts else "no alerts"
    title = f"{summary.command[:80] or 'The run'}: {count} in {plural(summary.steps, 'step')}"
    panels[0].set_title(printable(title), loc="left", fontweight="bold", pad=16)
    return figure, panels[0], heat


def _draw_curve(axes: Axes, history: History, series: str) -> None:
    lines: dict[str, list[tuple[int, float]]] = {}
    for step in history.steps:
        value = getattr(step, series)
        if value is not None and not (step.skipped and series == "update_ratio"):
            lines.setdefault(history.tracks[step.track].label, []).append((step.number, value))
    for label, points in lines.items():
        axes.plot(
            *zip(*points, strict=True), linewidth=1, label=printable(label), marker="." if len(points) < 30 else ""
        )
    points = [point for line in lines.values() for point in line]
    broken = [step for step, value in points if not math.isfinite(value)]
    axes.plot(broken, [0.97] * len(broken), "|", color=_NONFINITE, transform=axes.get_xaxis_transform())
    if series != "lr" and is_logarithmic([value for _, value in points if math.isfinite(value)]):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.set_ylabel(_CURVES[series], rotation=0, ha="right", va="center")
    if series == "loss" and 1 < len(lines) <= 6:
        axes.legend(frameon=False, loc="best")


def _draw_heat_map(figure: Figure, axes: Axes, grid: Grid) -> None:
    factors = [layer.factors() for layer in grid.layers]
    rows = range(len(factors) + 1)

    def paint(values: Sequence[Sequence[float]], colours: Colormap, scale: Normalize) -> object:
        return axes.pcolormesh(grid.edges, rows, values, cmap=colours, norm=scale, rasterized=True)

    orders = [[math.log10(value) if value and math.isfinite(value) else math.nan for value in row] for row in factors]
    mesh = paint(orders, colormaps["RdBu_r"], Normalize(-_ORDERS, _ORDERS))
    states = [list(map(_state, row)) for row in factors]
    special = {"no gradient": _ABSENT, "exactly 0": _ZERO, "NaN or inf": _NONFINITE}
    paint(states, ListedColormap(list(special.values())), Normalize(0, 2))
    shown = [
        Patch(color=colour, label=label)
        for at, (label, colour) in enumerate(special.items())
        if any(at in row for row in states)
    ]
    if shown:
        figure.legend(handles=shown, loc="outside lower right", ncols=len(shown), frameon=False)
    bar = figure.colorbar(mesh, ax=axes, pad=0.01, aspect=30, extend="both")  # type: ignore[arg-type]
    bar.set_ticks(range(-_ORDERS, _ORDERS + 1), labels=[f"{10.0**order:g}×" for order in range(-_ORDERS, _ORDERS + 1)])
    axes.set_title("gradient norm, over the layer's usual", loc="left", fontsize=9)
    axes.set_yticks([row + 0.5 for row in rows[:-1]], [printable(layer.label) for layer in grid.layers], fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.set(xlabel="step", xlim=(grid.edges[0], grid.edges[-1]), ylim=(len(factors), 0))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))


def _state(factor: float | None) -> float:
    """Which of the special colours a cell has. NaN leaves it alone."""
    if factor is None:
        return 0
    if factor == 0:
        return 1
    return math.nan if math.isfinite(factor) else 2


def _mark_alerts(panels: Sequence[Axes], history: History, groups: dict[str, list[str]]) -> None:
    top, heat, steps = panels[0], panels[-1], history.summary.steps
    labels: list[tuple[int, str]] = []
    for alert in history.summary.alerts:
        for axes in panels:
            axes.axvline(alert.step, color=_ALERT, linewidth=0.8, linestyle=":" if axes is heat else "-")
        top.axvspan(alert.step, alert.end or steps, color=_ALERT, alpha=0.06, linewidth=0)
        for row, names in enumerate(groups.values()):
            if set(alert.first).intersection(names):
                heat.plot([alert.step], [row + 0.5], "o", markersize=5, color="white", markeredgecolor=_ALERT)
                heat.get_yticklabels()[row].set(color=_ALERT, fontweight="bold")
        if not labels or alert.step - labels[-1][0] >= steps / 6:  # or they would be written over each other
            labels.append((alert.step, f"{alert.kind} at {alert.step:,}"))
        elif not labels[-1][1].endswith("more"):
            labels[-1] = (labels[-1][0], f"{labels[-1][1]} and more")
    for step, text in labels[:_MOST_LABELLED_ALERTS]:
        side = "right" if step > 0.9 * steps else "left" if step < 0.1 * steps else "center"
        top.text(step, 1.02, text, color=_ALERT, ha=side, va="bottom", transform=top.get_xaxis_transform())
