"""Marks alerts, what was let pass and how the run ended. Each mark is drawn with its words, which make the legend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from gradtrace_cli.pictures.history.chart import Chart
from gradtrace_cli.pictures.history.grid import moved_at
from gradtrace_cli.pictures.style import colour

_LABELS_ACROSS = 3  # of alerts, if they are not to be written over each other

_ALERT: dict[str, Any] = {"color": colour("alarm"), "linewidth": 1.1}
_IGNORED: dict[str, Any] = {"color": colour("faint"), "linewidth": 1.1, "linestyle": "--"}
_LASTING: dict[str, Any] = {"color": colour("alarm"), "alpha": 0.1, "linewidth": 0}
_LET_PASS: dict[str, Any] = {"color": colour("faint"), "linestyle": "", "marker": "v", "markersize": 4}
_CRASH: dict[str, Any] = {"color": colour("ink"), "linewidth": 3.5, "clip_on": False}
_FIRST: dict[str, Any] = {"color": colour("paper"), "markeredgecolor": colour("ink"), "marker": "o", "linestyle": ""}


class Legend:
    """The marks that a picture has used, each with its words."""

    def __init__(self) -> None:
        self.entries: dict[str, Artist] = {}

    def line(self, words: str, look: dict[str, Any]) -> dict[str, Any]:
        """Gives the look back, to draw with."""
        self.entries.setdefault(words, Line2D([], [], **look))
        return look

    def area(self, words: str, look: dict[str, Any]) -> dict[str, Any]:
        self.entries.setdefault(words, Patch(**look))
        return look


def mark_events(chart: Chart, strip: Axes, curves: Sequence[Axes], heat: Axes, legend: Legend) -> None:
    """`strip` is the band above the curves."""
    summary = chart.history.summary
    for alert in chart.alerts:
        look = legend.line("an ignored alert", _IGNORED) if alert.ignored else legend.line("an alert begins", _ALERT)
        for axes in (*curves, heat):
            axes.axvline(alert.step, **look)
        if not alert.ignored:
            curves[0].axvspan(alert.step, alert.end or summary.steps, **legend.area("while it lasts", _LASTING))
        for row in chart.grid.rows_of(alert):
            heat.plot([moved_at(alert)], [row + 0.5], zorder=3, **legend.line("what moved first, and when", _FIRST))
            heat.get_yticklabels()[row].set(color=look["color"], fontweight="bold")
        for panel, axes in zip(chart.panels, curves, strict=True):
            if panel.kind == "term" and panel.name == alert.term:
                axes.yaxis.label.set(color=look["color"], fontweight="bold")
                ring = legend.line("what moved first, and when", _FIRST)
                axes.plot([alert.step], [0.85], transform=axes.get_xaxis_transform(), zorder=3, **ring)
    if steps := [change.step for change in summary.let_pass]:
        look = legend.line("unusual, but not an alert", _LET_PASS)
        strip.plot(steps, [0.1] * len(steps), clip_on=False, **look)
    if chart.has_crashed:
        for axes in (*curves, heat):
            axes.axvline(chart.grid.edges[-1], **legend.line("the script crashed", _CRASH))
    _label_alerts(chart, strip)


def _label_alerts(chart: Chart, strip: Axes) -> None:
    steps = chart.history.summary.steps
    crowds: list[list[int]] = []  # of alerts that are too near each other for a label each
    for at, alert in sorted(enumerate(chart.alerts), key=lambda pair: pair[1].step):
        if crowds and alert.step - chart.alerts[crowds[-1][0]].step < steps / _LABELS_ACROSS:
            crowds[-1].append(at)
        else:
            crowds.append([at])
    for first, *others in crowds:
        alert = chart.alerts[first]
        words = f"{first + 1} · {alert.kind} at {alert.step:,}" + (f" (+{len(others)})" if others else "")
        side = "left" if alert.step < 0.15 * steps else "right" if alert.step > 0.85 * steps else "center"
        ink = colour("faint" if alert.ignored else "alarm")
        strip.text(alert.step, 0.3, words, color=ink, fontweight="bold", ha=side, va="bottom", in_layout=False)
