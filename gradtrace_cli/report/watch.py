"""One screen on a whole run: the alerts, then its series and its modules as sparklines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.findings.alerts.detector import figure
from gradtrace_cli.model.history import Alert, History, Step
from gradtrace_cli.queries.history import Series, evenly_spaced, grouped, measures_of
from gradtrace_cli.queries.watched import RUN_SERIES, Watched
from gradtrace_cli.report.base import Report
from gradtrace_cli.report.sparklines import peak, sparkline
from gradtrace_cli.report.table import Labelled, Table, left_out, plain
from gradtrace_cli.report.text import plural

_TITLES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm", "clip": "clip factor"}
_WIDE, _NARROW = 24, 14  # cells of a sparkline
_MOST_ALERTS, _MOST_TRACKS = 3, 3
_ROWS_BESIDE_ALERTS = 8
_ENDINGS = {"crashed": "The script crashed", "interrupted": "The script was interrupted"}


class WatchReport(Report[Watched]):
    """Shows a whole run on one screen: its alerts, its series, and its modules."""

    limit: int | None = 13

    @property
    def alerts(self) -> list[Alert]:
        return self.answer.alerts

    @property
    def exit_code(self) -> int:
        return int(bool(self.alerts))

    def blocks(self) -> Iterator[RenderableType]:
        shown = self.alerts if self.limit is None else self.alerts[:_MOST_ALERTS]
        for alert in shown:
            yield from (*_alert_blocks(alert), "")
        yield from left_out(len(self.alerts) - len(shown), "alerts")
        yield self._headline()
        if self.answer.history.steps:
            yield from ("", *self._run_table(), "", self._module_table())

    def _headline(self) -> Text:
        history = self.answer.history
        if not history.steps:
            return plain("No optimizer step has been seen.", "bold")
        count = plural(len(self.alerts), "alert") if self.alerts else "No alerts"
        text = f"{count} in {plural(history.summary.steps, 'step')}."
        if skipped := sum(step.skipped for step in history.steps):
            is_whole = len(history.steps) == history.summary.steps
            text += f" GradScaler skipped {'' if is_whole else 'at least '}{skipped:,} of them."
        ending = history.summary.ending
        if ending not in ("", "finished"):
            text += f" {_ENDINGS.get(ending, f'The script was {ending}')} there."
        return plain(text, "bold" if self.alerts or ending in _ENDINGS else "bold green")

    def _run_table(self) -> list[RenderableType]:
        history = self.answer.history
        stretches = evenly_spaced(history, _WIDE)
        labels = list(dict.fromkeys(history.tracks[step.track].label for step in history.steps))
        shown = labels if self.limit is None else labels[:_MOST_TRACKS]
        table = Table("", f"step 1 to {history.summary.steps:,}", ">first", ">least", ">most", ">last")
        for label in shown:
            own = [[step for step in steps if history.tracks[step.track].label == label] for steps in stretches]
            if len(labels) > 1:
                table.add_row(plain(label, "bold"))
            for series in RUN_SERIES if len(labels) == 1 or self.limit is None else ("loss", "grad_norm"):
                if (cells := _series_cells(own, series)) is not None:
                    table.add_row(_TITLES.get(series, "update ratio"), *cells)
        return [table, *left_out(len(labels) - len(shown), "optimizers")]

    def _room_for_modules(self) -> int:
        if self.limit is None:
            return len(self.answer.parameters)
        return _ROWS_BESIDE_ALERTS if self.alerts and not self.answer.is_narrowed else self.limit

    def _module_table(self) -> Table:
        history, names = self.answer.history, self.answer.parameters
        stretches = [[step for step in steps if not step.skipped] for steps in evenly_spaced(history, _NARROW)]
        first = {name for alert in self.alerts for name in alert.first[:1]}
        groups = grouped(names, self._room_for_modules())
        dead = _dead_fractions(history, groups)
        table = Table("module", "gradient norm", ">last", "update ratio", ">last", ">dead" if dead else "")
        for label, members in groups.items():
            measures = [measures_of(history, members, steps) for steps in stretches]
            table.add_row(
                plain(label, "bold red" if first.intersection(members) else ""),
                *_trend([found.grad_norm for found in measures]),
                *_trend([found.update_ratio for found in measures]),
                f"{dead[label]:.0%}" if label in dead else "",
            )
        return table


def _alert_blocks(alert: Alert) -> Iterator[RenderableType]:
    yield Text.assemble((f"alert[{alert.kind}] at step {alert.step:,}: ", "bold red"), plain(alert.message))
    advice, *command = alert.fix.split("\n")
    lines = Labelled(margin=6)
    lines.add("fix:", plain(advice))
    yield lines
    yield from (plain(line, "bold") for line in command)


def _series_cells(stretches: Sequence[Sequence[Step]], series: str) -> list[str] | None:
    """None if there is nothing to show. A gradient that overflowed under GradScaler was never used."""
    values = [[getattr(step, series) for step in steps if series == "loss" or not step.skipped] for steps in stretches]
    known = [value for stretch in values for value in stretch if value is not None]
    if not known or (series == "clip" and all(abs(value - 1) < 1e-5 for value in known)):
        return None
    finite = [value for value in known if abs(value) < float("inf")] or known
    cells = list(map(_hardest_clip if series == "clip" else peak, values))
    return [sparkline(cells, len(cells)), *map(figure, (known[0], min(finite), max(finite), known[-1]))]


def _hardest_clip(factors: Series) -> float | None:
    return min(filter(None, factors), default=None)


def _trend(stretches: Sequence[Series]) -> tuple[str, str]:
    known = [value for stretch in stretches for value in stretch if value is not None]
    return sparkline(list(map(peak, stretches)), len(stretches)), figure(known[-1]) if known else "none"


def _dead_fractions(history: History, groups: dict[str, list[str]]) -> dict[str, float]:
    """The worst in each group, at the latest sample. A ReLU module goes with the last parameters that ran before it."""
    if not history.activity:
        return {}
    latest = history.activity[-1]
    found: dict[str, float] = {}
    label_of = {name.rpartition(".")[0]: label for label, members in reversed(groups.items()) for name in members}
    layers, label = {name.rpartition(".")[0] for name in history.parameters}, None
    for path in latest.rms:
        label = label_of.get(path) if path in layers else label
        if path in latest.dead and label is not None:
            found[label] = max(found.get(label, 0.0), latest.dead[path])
    return found
