"""Shows each step to the detectors of its optimizer, and makes one alert of each event."""

from __future__ import annotations

from msgspec.structs import replace

from gradtrace_cli.findings.alerts.detector import Detector, LookAt, Recent
from gradtrace_cli.findings.alerts.drift import DriftDetector
from gradtrace_cli.findings.alerts.ignoring import Ignores, with_ignores
from gradtrace_cli.findings.alerts.lost_update import LostUpdateDetector
from gradtrace_cli.findings.alerts.no_progress import StillLossDetector, TinyUpdateDetector
from gradtrace_cli.findings.alerts.nonfinite import NonfiniteDetector
from gradtrace_cli.findings.alerts.scales import BLOCK, NEW
from gradtrace_cli.findings.alerts.upsets import UpsetDetector
from gradtrace_cli.findings.alerts.vanishing import VanishingDetector
from gradtrace_cli.findings.alerts.zero import NoGradientDetector, ZeroDetector
from gradtrace_cli.model.history import MOST_LET_PASS, Alert, History, LetPass, Step
from gradtrace_cli.model.reporting import Remarks

DETECTORS: tuple[type[Detector], ...] = (
    UpsetDetector,
    NonfiniteDetector,
    ZeroDetector,
    NoGradientDetector,
    VanishingDetector,
    LostUpdateDetector,
    StillLossDetector,
    TinyUpdateDetector,
)
MOST_ALERTS = 20

_RISES = ("spike", "exploding")


class _Panel:
    """The detectors of one optimizer."""

    def __init__(self, recent: Recent) -> None:
        self.recent = recent
        self.detectors = [detector(recent) for detector in DETECTORS]
        self.drift = DriftDetector(recent)
        self._of_each_step = [detector for detector in self.detectors if detector.sees_each_step]

    def see(self, step: Step, drift: dict[int, float]) -> None:
        self.recent.add(step)
        for detector in self._of_each_step if self.recent.count % BLOCK else self.detectors:
            detector.see(step)
        self.drift.see(step, drift)

    def finish(self) -> None:
        for detector in self.detectors:
            detector.finish()

    def alerts(self) -> list[Alert]:
        return [*(alert for detector in self.detectors for alert in detector.alerts()), *self.drift.alerts()]

    def let_pass(self) -> list[LetPass]:
        return [*(passed for detector in self.detectors for passed in detector.let_pass()), *self.drift.let_pass()]


class Monitor:
    """The judge of a whole run: it shows each step to the detectors, and merges their alerts."""

    def __init__(self, history: History, look_at: LookAt, ignores: Ignores = ()) -> None:
        self.history, self.remarks = history, Remarks()
        self._look_at, self._ignores = look_at, ignores
        self._panels: dict[int, _Panel] = {}  # by track
        self._earlier: list[Alert] = []  # of optimizers that have been replaced
        self._earlier_passed: list[LetPass] = []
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
        panel.see(step, drift)

    def finish(self) -> None:
        for panel in self._panels.values():
            panel.finish()

    def alerts(self) -> list[Alert]:
        found = [*self._earlier, *(alert for panel in self._panels.values() for alert in panel.alerts())]
        events = _one_for_each_event(
            with_ignores(found, self._ignores, self.history.parameters if self._ignores else ())
        )
        if len(events) > MOST_ALERTS:
            self.remarks.add(f"There were more than {MOST_ALERTS} alerts. The earliest are kept, of every kind.")
            firsts = {(alert.kind, alert.ignored): alert for alert in reversed(events)}
            others = [alert for alert in events if firsts[alert.kind, alert.ignored] is not alert]
            events = sorted([*firsts.values(), *others[: MOST_ALERTS - len(firsts)]], key=lambda alert: alert.step)
        return list(map(self._with_optimizer, events))

    def let_pass(self, alerts: list[Alert]) -> list[LetPass]:
        """Without what belongs to one of the alerts."""
        found = [*self._earlier_passed, *(passed for panel in self._panels.values() for passed in panel.let_pass())]
        own = [one for one in found if not any(_belongs_to(one, alert) for alert in alerts)]
        if len(own) > MOST_LET_PASS:
            self.remarks.add(f"Only the latest {MOST_LET_PASS} unusual changes that raised no alert are kept.")
        return sorted(own, key=lambda passed: passed.step)[-MOST_LET_PASS:]

    def _with_optimizer(self, alert: Alert) -> Alert:
        tracks = self.history.tracks
        if all(track.label == tracks[0].label for track in tracks):
            return alert
        return replace(alert, message=f"{alert.message} This concerns the optimizer {tracks[alert.track].label}.")

    def _note_rivals(self, last: Step, step: Step) -> None:
        """Two optimizers that take turns, each with a loss of its own."""
        previous = self._panels[step.track].recent.steps[-1]
        if last.call != step.call and last.call != previous.call and last.track in self._panels:
            self._panels[step.track].recent.has_rival = self._panels[last.track].recent.has_rival = True

    def _retire(self, track: int) -> None:
        panel = self._panels.pop(track)
        panel.finish()
        self._earlier = [*self._earlier, *panel.alerts()][: 2 * MOST_ALERTS]
        self._earlier_passed = [*self._earlier_passed, *panel.let_pass()][-2 * MOST_LET_PASS :]


def _one_for_each_event(alerts: list[Alert]) -> list[Alert]:
    events: list[Alert] = []
    for alert in sorted(alerts, key=lambda alert: (alert.step, alert.kind == "exploding")):
        if any(_is_sign_of(alert, other) for other in alerts) or any(_is_sequel_of(alert, other) for other in events):
            continue
        cause = next((other for other in reversed(events) if other.kind in _RISES and _is_during(alert, other)), None)
        if cause is not None:
            alert = replace(alert, message=f"{alert.message} It may result from the alert at step {cause.step:,}.")
        events.append(alert)
    return events


def _belongs_to(passed: LetPass, alert: Alert) -> bool:
    return abs(passed.step - alert.step) <= BLOCK or (alert.kind in _RISES and _is_during(passed, alert))


def _is_during(alert: Alert | LetPass, other: Alert) -> bool:
    return other.step <= alert.step <= (other.end or alert.step) + BLOCK


def _is_sign_of(alert: Alert, other: Alert) -> bool:
    """A layer has died or been overwritten, and the loss shows it, perhaps that of another optimizer too."""
    if alert.kind not in _RISES or other.ignored or abs(alert.step - other.step) > NEW:
        return False
    if other.kind in ("zero", "vanishing"):
        return alert.cause != "updates"
    return other.cause == "weights" and alert.cause != "weights"


def _is_sequel_of(alert: Alert, earlier: Alert) -> bool:
    """Whether it only tells again of an event that has not ended, perhaps as another optimizer sees it."""
    if earlier.ignored and not alert.ignored:
        return False
    if earlier.kind == "nonfinite":
        return _is_during(alert, earlier)
    if earlier.kind in _RISES:
        return alert.kind not in ("nonfinite", "zero", "drift") and _is_during(alert, earlier)
    return alert.step - earlier.step <= BLOCK and (alert.kind == earlier.kind or alert.kind == "no_progress")
