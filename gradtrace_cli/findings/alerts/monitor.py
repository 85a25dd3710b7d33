"""Shows each step to the detectors of its optimizer, and makes one alert of each event."""

from __future__ import annotations

from msgspec.structs import replace

from gradtrace_cli.findings.alerts.detector import Detector, LookAt, Recent
from gradtrace_cli.findings.alerts.drift import DriftDetector
from gradtrace_cli.findings.alerts.exploding import ExplodingDetector
from gradtrace_cli.findings.alerts.lost_update import LostUpdateDetector
from gradtrace_cli.findings.alerts.nonfinite import NonfiniteDetector
from gradtrace_cli.findings.alerts.spike import SpikeDetector
from gradtrace_cli.findings.alerts.vanishing import VanishingDetector
from gradtrace_cli.findings.alerts.zero import ZeroDetector
from gradtrace_cli.model.history import Alert, History, Step
from gradtrace_cli.model.reporting import Remarks

DETECTORS: tuple[type[Detector], ...] = (
    SpikeDetector,
    NonfiniteDetector,
    ExplodingDetector,
    ZeroDetector,
    VanishingDetector,
    LostUpdateDetector,
)
MOST_ALERTS = 20

_TOGETHER = 8  # steps


class _Panel:
    """The detectors of one optimizer."""

    def __init__(self, recent: Recent) -> None:
        self.recent = recent
        self.detectors = [detector(recent) for detector in DETECTORS]
        self.drift = DriftDetector(recent)

    def finish(self) -> None:
        for detector in self.detectors:
            detector.finish()

    def alerts(self) -> list[Alert]:
        return [*(alert for detector in self.detectors for alert in detector.alerts()), *self.drift.alerts()]


class Monitor:
    """The judge of a whole run: it shows each step to the detectors, and merges their alerts."""

    def __init__(self, history: History, look_at: LookAt) -> None:
        self.history, self.remarks = history, Remarks()
        self._look_at = look_at
        self._panels: dict[int, _Panel] = {}  # by track
        self._earlier: list[Alert] = []  # of optimizers that have been replaced
        self._last: Step | None = None

    def see(self, step: Step, drift: dict[int, float]) -> None:
        if step.is_first and step.track in self._panels:
            self._retire(step.track)
        panel = self._panels.get(step.track)
        if panel is None:
            parameters = self.history.tracks[step.track].parameters
            panel = self._panels[step.track] = _Panel(Recent(self.history, parameters, self._look_at, first=step))
        last, self._last = self._last, step
        if last is not None and last.track != step.track and panel.recent.steps:
            self._note_rivals(last, step)
        panel.recent.steps.append(step)
        for detector in panel.detectors:
            detector.see(step)
        panel.drift.see(step, drift)

    def finish(self) -> None:
        for panel in self._panels.values():
            panel.finish()

    def alerts(self) -> list[Alert]:
        found = [*self._earlier, *(alert for panel in self._panels.values() for alert in panel.alerts())]
        events = _one_for_each_event(found)
        if len(events) > MOST_ALERTS:
            self.remarks.add(f"There were more than {MOST_ALERTS} alerts. The first of each kind are kept.")
            firsts = {alert.kind: alert for alert in reversed(events)}
            others = [alert for alert in events if firsts[alert.kind] is not alert]
            events = sorted([*firsts.values(), *others[: MOST_ALERTS - len(firsts)]], key=lambda alert: alert.step)
        return events

    def _note_rivals(self, last: Step, step: Step) -> None:
        """Two optimizers that take turns, each with a loss of its own."""
        previous = self._panels[step.track].recent.steps[-1]
        if last.call != step.call and last.call != previous.call and last.track in self._panels:
            self._panels[step.track].recent.has_rival = self._panels[last.track].recent.has_rival = True

    def _retire(self, track: int) -> None:
        panel = self._panels.pop(track)
        panel.finish()
        self._earlier = [*self._earlier, *panel.alerts()][: 2 * MOST_ALERTS]


def _one_for_each_event(alerts: list[Alert]) -> list[Alert]:
    events: list[Alert] = []
    for alert in sorted(alerts, key=lambda alert: alert.step):
        if any(other is not alert and _is_part_of(alert, other) for other in alerts if other.kind != alert.kind):
            continue
        if any(other.kind == alert.kind and _is_same(alert, other) for other in events):
            continue
        cause = next((other for other in reversed(events) if _is_during(alert, other)), None)
        if cause is not None and alert.kind in ("nonfinite", "zero"):
            alert = replace(alert, message=f"{alert.message} It follows the alert at step {cause.step:,}.")
        events.append(alert)
    return events


def _is_during(alert: Alert, other: Alert) -> bool:
    return other.kind in ("spike", "exploding") and other.step <= alert.step <= (other.end or alert.step) + _TOGETHER


def _is_same(alert: Alert, other: Alert) -> bool:
    """As two optimizers see it."""
    is_lasting = alert.kind in ("nonfinite", "spike") and other.end is None
    return alert.step - other.step <= _TOGETHER or is_lasting


def _is_part_of(alert: Alert, other: Alert) -> bool:
    """Whether it is only another sign of the event that the other one tells of."""
    if alert.kind == "spike":  # a layer has died, and the loss shows it
        return (
            other.kind in ("zero", "vanishing")
            and alert.cause in ("change", None)
            and abs(alert.step - other.step) <= 1
        )
    if alert.kind == "exploding" and other.kind == "spike":
        return alert.step <= (other.end or alert.step) + _TOGETHER and other.step <= (alert.end or other.step)
    if alert.kind in ("vanishing", "lost_update"):
        return other.kind in ("spike", "nonfinite") and other.end is None and other.step < alert.step
    return False
