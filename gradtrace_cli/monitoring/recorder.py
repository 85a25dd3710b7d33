"""Keeps the history: takes in readings, shows each step to the monitor, and hands the news to the outlets.

The program's thread adds readings. A thread of our own does what must not wait for the next step, and all the writing.

"""

from __future__ import annotations

import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from gradtrace_cli.findings.alerts.monitor import Monitor
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.history import Alert, History, Track
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.thinning import MOST_STEPS, thin
from gradtrace_cli.monitoring.activations import ActivityReading
from gradtrace_cli.monitoring.outlets import Outlet
from gradtrace_cli.monitoring.pace import MOST_APART, WHOLE_STEPS, Pace
from gradtrace_cli.monitoring.ranks import Exchange
from gradtrace_cli.monitoring.readings import Loss, Reading, StepNumbers, numbers_from, step_from
from gradtrace_cli.numerics.gauge import Gauge
from gradtrace_cli.torch_compat.features import remarks_on_lost_features
from gradtrace_cli.torch_compat.tensors import modes_disabled
from gradtrace_cli.torch_compat.training import set_grad_enabled

T = TypeVar("T")

_STEPS_IN_A_FETCH = 32
_SECONDS_BETWEEN_WRITES = 1.0
_SECONDS_ON_A_DEVICE = 5.0  # at most, before a number is fetched


class HistoryRecorder:
    """The owner of a watched run's history, from the first reading until the outlets are closed."""

    def __init__(self, monitor: Monitor, outlets: Sequence[Outlet], say: Callable[[str], None]) -> None:
        self.history, self.monitor = monitor.history, monitor
        self.gauge, self.pace, self.remarks = Gauge(), Pace(), Remarks()
        self.steps = 0  # made so far. The history may be some steps behind.
        self.has_failed = False  # something was not watched, or not written
        self.exchange: Exchange | None = None  # with the other ranks
        self.last_word: Callable[[list[Alert]], list[Alert]] = list  # may revise the alerts once the run has ended
        self._outlets, self._say = list(outlets), say
        self._is_on, self._is_paused = True, False
        self._lock, self._writing = threading.RLock(), threading.Lock()
        self._closing = threading.Event()
        self._tracks: dict[Track, int] = {}
        self._waiting: list[Reading] = []  # for their numbers
        self._waiting_activity: list[tuple[int, ActivityReading]] = []
        self._waiting_since = 0.0
        self._accumulated: list[Loss] = []  # by hand, since the weights last changed
        self._news = History()
        _RECORDERS.add(self)
        threading.Thread(target=self._keep_writing, name="gradtrace watch", daemon=True).start()

    def safely(self, work: Callable[..., T], *args: Any) -> T | None:
        """All that gradtrace does within the program goes through here. If it fails, only the watching ends."""
        if not self._is_on or self._is_paused:
            return None
        had_grad = torch.is_grad_enabled()
        with self._lock, modes_disabled():
            try:
                set_grad_enabled(False)
                return work(*args)
            except Exception as error:
                self._is_on = False
                with suppress(Exception):  # the steps before the fault are sound, unless it lies in judging them
                    self._finish(0)
                self._fail(f"Watching stopped after step {self.steps:,}, and the training went on.", error)
                return None
            finally:
                set_grad_enabled(had_grad)

    def pause(self, is_paused: bool) -> None:
        with self._lock:
            self._is_paused = is_paused
        self.remarks.add("Steps that a CUDA graph replays cannot be watched.")

    def warn(self, text: str) -> None:
        """A remark that should not wait for the end of the run."""
        if text not in self.remarks:
            self.remarks.add(text)
            self._say(f"gradtrace: {text}")

    def add(self, reading: Reading) -> None:
        if self.exchange is None and not self.steps:
            self.exchange = Exchange.join(self.remarks, self.history.summary.seeds)
            self.pace.is_fixed = self.exchange is not None
        if not self._waiting:
            self._waiting_since = time.monotonic()
        self._waiting.append(reading)
        self.steps += not reading.is_by_hand
        # On the CPU too, steps are judged faster together. But steps by hand are counted only then.
        if len(self._waiting) >= _STEPS_IN_A_FETCH or (reading.is_by_hand and not self.gauge.is_waiting):
            self.catch_up()

    def add_activity(self, reading: ActivityReading) -> None:
        self._waiting_activity.append((self.steps + 1, reading))

    def catch_up(self) -> None:
        """Waits for the devices."""
        if self.gauge.is_waiting:
            self.gauge.fetch()
        while self._waiting_activity:
            step, sampled = self._waiting_activity.pop(0)
            if sampled.norms:
                self.history.activity.append(sampled.at(step))
                self._news.activity.append(self.history.activity[-1])
        waiting, self._waiting = self._waiting, []
        for reading in waiting:
            if reading.is_by_hand and not self._is_step(reading):
                continue
            numbers = numbers_from(reading, self._number_of(reading.track))
            if self.exchange is None:
                self._keep(numbers, {})
            else:
                self.exchange.add(numbers, reading.track, reading.shards)

    def count_steps_by_hand(self) -> None:
        """Makes `steps` exact. Whether an update by hand took place is known only from its numbers."""
        if self._waiting and self._waiting[-1].is_by_hand:
            self.catch_up()

    def stops_for_alert(self) -> bool:
        """The first rank has the alerts, and tells the others."""
        exchange = self.exchange
        if exchange is not None and exchange.rank:
            return exchange.was_stop_seen
        if not self.gauge.is_waiting:
            self.catch_up()
        has_alert = any(not alert.ignored for alert in self.monitor.alerts())
        if has_alert and exchange is not None:
            exchange.ask_all_to_stop()
        return has_alert

    def snapshot(self) -> History:
        """Up to the latest step, and not changed by later ones."""
        self.safely(self.catch_up)
        with self._lock:
            return self._copy()

    def close(self, ending: str, patience: float) -> History:
        """`patience` is how many seconds the other ranks may yet take."""
        self._closing.set()
        self._is_paused = False
        self.safely(self._finish, patience)
        with self._lock:
            self._is_on = False
            self.history.summary.ending = ending
        self._write(is_last=True)
        return self._copy()

    def _is_step(self, reading: Reading) -> bool:
        """Backward calls between which the weights stay as they are make one step."""
        self._accumulated = reading.losses = [*self._accumulated[-MOST_STEPS:], *reading.losses]
        if reading.update is None or not any(reading.update.changes):
            return False
        self._accumulated = []
        self.steps += 1
        return True

    def _number_of(self, track: Track) -> int:
        if track not in self._tracks:
            self._tracks[track] = len(self._tracks)
            self.history.tracks.append(track)
            self._news.tracks.append(track)
        return self._tracks[track]

    def _keep(self, numbers: StepNumbers, drift: dict[int, float]) -> None:
        history = self.history
        history.summary.steps += 1
        step = step_from(numbers, history.summary.steps)
        history.steps.append(step)
        self._news.steps.append(step)
        self.monitor.see(step, drift)
        if len(history.steps) > MOST_STEPS:
            history.summary.alerts = self.monitor.alerts()
            thin(history)

    def _meet_ranks(self, patience: float | None = None) -> None:
        if self.exchange is not None:
            for numbers, drift in self.exchange.meet(patience):
                self._keep(numbers, drift)

    def _finish(self, patience: float) -> None:
        self.catch_up()
        self._meet_ranks(patience)
        self.monitor.finish()

    def _copy(self) -> History:
        history = self.history
        if self.pace.has_thinned:
            self.remarks.add(
                f"To keep these short steps fast, weight norms and updates were measured only at some of the steps "
                f"after step {WHOLE_STEPS}, at most {MOST_APART} apart."
            )
        alerts = self.monitor.alerts()
        history.summary.alerts = self.last_word(alerts) if history.summary.ending else alerts
        history.summary.let_pass = self.monitor.let_pass(alerts)
        summary = replace(history.summary, remarks=[*self.remarks, *self.monitor.remarks, *remarks_on_lost_features()])
        return History(list(history.tracks), list(history.steps), list(history.activity), summary)

    def _keep_writing(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_WRITES):
            self.safely(self._catch_up_if_late)
            self.safely(self._meet_ranks)
            self._write(is_last=False)

    def _catch_up_if_late(self) -> None:
        is_late = time.monotonic() - self._waiting_since > _SECONDS_ON_A_DEVICE
        if self._waiting and not self._is_paused and (is_late or not self.gauge.is_waiting):
            self.catch_up()

    def _write(self, is_last: bool) -> None:
        """Outside the lock, so that a slow disk does not hold up the training."""
        with self._writing:
            with self._lock:
                history, news, self._news = self._copy(), self._news, History()
            news.summary = history.summary
            for outlet in list(self._outlets):
                try:
                    outlet.close(history, news) if is_last else outlet.write(history, news)
                except Exception as error:
                    self._outlets.remove(outlet)
                    self._fail(
                        f"Writing {outlet.name} stopped near step {self.steps:,}, and the training went on.", error
                    )
            if is_last:
                self._outlets = []

    def _fail(self, what: str, error: Exception) -> None:
        self.has_failed = True
        if isinstance(error, GradtraceError):
            cause = str(error)
        elif isinstance(error, OSError):
            cause = f"{error.strerror or error}."
        else:
            where = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"gradtrace met {error!r} at {os.path.basename(where.filename)}:{where.lineno}."
        self.warn(f"{what} {cause}")


_RECORDERS: weakref.WeakSet[HistoryRecorder] = weakref.WeakSet()


def _leave_forked_child_alone() -> None:
    """A DataLoader's worker inherits the hooks, and perhaps a lock that no thread of its own will release."""
    for recorder in _RECORDERS:
        recorder._is_on = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child_alone)
