"""One screen on a whole run: the alerts, then its series and its modules as sparklines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.findings.alerts.detector import figure
from gradtrace_cli.model.history import Alert, History, Step
from gradtrace_cli.queries.history import (
    Series,
    ending_of,
    evenly_spaced,
    grouped,
    measures_of,
    named_series,
    rates_by_group,
)
from gradtrace_cli.queries.watched import RUN_SERIES, Watched
from gradtrace_cli.report.base import Report
from gradtrace_cli.report.sparklines import peak, sparkline
from gradtrace_cli.report.table import Labelled, Table, left_out, plain
from gradtrace_cli.report.text import plural

_TITLES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm", "clip": "clip factor"}
_WIDE, _NARROW = 24, 14  # cells of a sparkline
_MOST_ALERTS, _MOST_TRACKS = 3, 3
_ROWS_BESIDE_ALERTS = 8
_MOST_NAMED = 6  # terms of one loss, or groups with rates of their own
_LONGEST_NAME = 18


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
        yield from self._not_alerts()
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
            text += f" {ending_of(history.summary)}"
        return plain(text, "bold" if self.alerts or ending in ("crashed", "interrupted") else "bold green")

    def _not_alerts(self) -> Iterator[RenderableType]:
        ignored, passed = self.answer.ignored, self.answer.let_pass
        for alert in ignored if self.limit is None else ignored[:_MOST_ALERTS]:
            yield plain(f"note[{alert.kind}] at step {alert.step:,}: Ignored: {alert.message}", "dim")
        if self.limit is None:
            yield from (plain(f"note at step {one.step:,}: {one.message}", "dim") for one in passed)
            return
        yield from left_out(len(ignored) - _MOST_ALERTS if len(ignored) > _MOST_ALERTS else 0, "ignored alerts")
        if passed:
            yield plain(
                f"{plural(len(passed), 'unusual change')}, from step {passed[0].step:,} on, raised no alert. "
                "--all says why.",
                "dim",
            )

    def _run_table(self) -> list[RenderableType]:
        history = self.answer.history
        stretches = evenly_spaced(history, _WIDE)
        labels = list(dict.fromkeys(history.tracks[step.track].label for step in history.steps))
        shown = labels if self.limit is None else labels[:_MOST_TRACKS]
        table = Table("", f"step 1 to {history.summary.steps:,}", ">first", ">least", ">most", ">last")
        rows, hidden = list(_named_rows(stretches, "tracked")), 0
        for label in shown:
            own = [[step for step in steps if history.tracks[step.track].label == label] for steps in stretches]
            if len(labels) > 1:
                rows.append(_Row(label, [], "bold"))
            for series in RUN_SERIES if len(labels) == 1 or self.limit is None else ("loss", "grad_norm"):
                whole, *parts = _rows_of(own, series)
                room = len(parts) if self.limit is None else _MOST_NAMED
                rows += [whole, *parts[:room]]
                hidden += len(parts[room:])
        for row in rows:
            if row.style:
                table.add_row(plain(row.title, row.style))
            elif (cells := _cells(row)) is not None:
                table.add_row(plain(row.title if self.limit is None else _shortened(row.title)), *cells)
        return [table, *left_out(len(labels) - len(shown), "optimizers"), *left_out(hidden, "series")]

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


class _Row(NamedTuple):
    title: str
    stretches: list[Series]
    style: str = ""  # of a heading
    is_clip: bool = False


def _rows_of(stretches: Sequence[Sequence[Step]], series: str) -> list[_Row]:
    """A series, and then its parts. A gradient that overflowed under GradScaler was never used."""
    values = [[getattr(step, series) for step in steps if series == "loss" or not step.skipped] for steps in stretches]
    whole = _Row(_TITLES.get(series, "update ratio"), values, is_clip=series == "clip")
    if series == "loss":
        return [whole, *(row._replace(title=f"  {row.title}") for row in _named_rows(stretches, "terms"))]
    return [whole, *_other_rates(stretches)] if series == "lr" else [whole]


def _named_rows(stretches: Sequence[Sequence[Step]], field: Literal["terms", "tracked"]) -> Iterator[_Row]:
    by_stretch = [named_series(steps, field) for steps in stretches]
    for name in dict.fromkeys(name for named in by_stretch for name in named):
        yield _Row(name, [named.get(name, []) for named in by_stretch])


def _other_rates(stretches: Sequence[Sequence[Step]]) -> Iterator[_Row]:
    """Of each group whose rate is not that of an earlier one."""
    by_stretch = list(map(rates_by_group, stretches))
    groups = max(map(len, by_stretch))
    rates = [[found[group] if group < len(found) else [] for found in by_stretch] for group in range(groups)]
    return (_Row(f"  of group {group}", own) for group, own in enumerate(rates) if group and own not in rates[:group])


def _cells(row: _Row) -> list[str] | None:
    """None if there is nothing to show."""
    known = [value for stretch in row.stretches for value in stretch if value is not None]
    if not known or (row.is_clip and all(abs(value - 1) < 1e-5 for value in known)):
        return None
    finite = [value for value in known if abs(value) < float("inf")] or known
    cells = list(map(_hardest_clip if row.is_clip else peak, row.stretches))
    return [sparkline(cells, len(cells)), *map(figure, (known[0], min(finite), max(finite), known[-1]))]


def _shortened(title: str) -> str:
    """Its end tells `losses["kl"]` from `losses["recon"]`."""
    half = _LONGEST_NAME // 2
    return title if len(title) <= _LONGEST_NAME else f"{title[: half - 1]}…{title[-half:]}"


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
