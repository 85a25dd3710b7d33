"""Follows a change through a replay, without waiting for the device at each result.

A result is reduced to a few facts on its device, and judged once they have been read. A verdict may take the change
back out of that result. That is rare, so the replay goes on as if none would, and reads all the facts at its end. If
one did, the replay is done again, and then waits for the verdict on each call of that kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradtrace_cli.experiments.changes import Change
from gradtrace_cli.experiments.entries import Slot, TapeEntry, Values
from gradtrace_cli.experiments.tape import Tape
from gradtrace_cli.numerics.transfers import on_host

_MOST_UNREAD = 1 << 22  # elements in the facts that are kept on the device
_MOST_GUESSES = 2  # after so many replays in vain, the next one waits for every verdict


@dataclass
class Reached:
    """A result of a call that has read something changed."""

    entry: TapeEntry
    slot: Slot
    sources: list[Slot]  # the entry's inputs that differ between the runs
    differs: bool  # whether the result does
    facts: list[Tensor]  # the rest of what `observe` gave, on the CPU


class Followed(Change):
    """A change that sees each result which it reaches, and can be taken back out of it. `replay_following` runs it."""

    def __init__(self, start: Slot) -> None:
        self._start = start
        self._late: list[str] = []  # the calls whose verdict came too late, one for each replay in vain
        self.start_over()

    def start_over(self) -> None:
        """Forgets a replay. A subclass adds what it has noted itself."""
        self.culprits: dict[Slot, TapeEntry] = {}  # for each result that it should not have reached: what let it
        self._changed, self._maybe_changed = {self._start}, set[Slot]()
        self._unread: list[tuple[TapeEntry, Slot, list[Tensor]]] = []
        self._unread_elements = 0
        self._is_in_vain = False

    def ends_at(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> bool:
        """Whether the change is taken back out of a result, whatever its values."""
        return False

    def observe(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The value to go on with, and some small tensors of facts. The first says whether the runs differ."""
        raise NotImplementedError

    def judge(self, reached: Reached) -> bool:
        """Whether the change goes on. If not, it is taken back out of this result."""
        raise NotImplementedError

    def culprit_behind(self, reached: Reached) -> TapeEntry | None:
        return next((self.culprits[source] for source in reached.sources if source in self.culprits), None)

    def compare(self, entry: TapeEntry, slot: Slot, base: Tensor, other: Tensor) -> Tensor:
        may_differ = self._sources_of(entry) or any(source.owner in self._maybe_changed for source in entry.inputs)
        if self._is_in_vain or not may_differ:
            return other
        if not base.numel() or self.ends_at(entry, slot, base, other):
            return base.clone()
        other, facts = self.observe(entry, slot, base, other)
        self._unread.append((entry, slot, facts))
        self._unread_elements += sum(fact.numel() for fact in facts)
        self._maybe_changed.add(slot.owner)
        if self._is_judged_at_once(entry, base) and not self._catch_up(is_in_time=True):
            return base.clone()
        return other

    def _is_judged_at_once(self, entry: TapeEntry, result: Tensor) -> bool:
        if len(self._unread) == 1 and _is_free_to_read(result):
            return True
        if entry.name in self._late or len(self._late) >= _MOST_GUESSES:
            return True
        return self._unread_elements > _MOST_UNREAD

    @staticmethod
    def have_held(changes: Sequence[Change]) -> bool:
        """After a replay: whether no verdict came too late for it."""
        followed = [change for change in changes if isinstance(change, Followed)]
        _fetch([facts for change in followed for _, _, facts in change._unread])
        for change in followed:
            change._catch_up(is_in_time=False)
        return not any(change._is_in_vain for change in followed)

    def _catch_up(self, is_in_time: bool) -> bool:
        """Judges the results so far, and gives whether the change goes on. Only the last can still be taken back."""
        unread, self._unread, self._unread_elements = self._unread, [], 0
        self._maybe_changed.clear()
        _fetch([facts for _, _, facts in unread])
        for number, (entry, slot, (differs, *rest)) in enumerate(unread, 1):
            sources = self._sources_of(entry)
            if sources and not self.judge(Reached(entry, slot, sources, bool(differs), rest)):
                if number < len(unread) or not is_in_time:
                    self._late.append(entry.name)
                    self._is_in_vain = True
                return False
            if sources and differs:
                self._changed.add(slot.owner)
        return True

    def _sources_of(self, entry: TapeEntry) -> list[Slot]:
        return [source for source in entry.inputs if source in self._changed or source.owner in self._changed]


def replay_following(tape: Tape, changes: Sequence[Change]) -> list[Values]:
    """As `Tape.replay`, for changes of which some are `Followed`."""
    while True:
        try:
            runs = tape.replay(*changes)
        except Exception:
            if Followed.have_held(changes):  # otherwise a value that should have been taken back may have caused it
                raise
        else:
            if Followed.have_held(changes):
                return runs
        for change in changes:
            if isinstance(change, Followed):
                change.start_over()


def _fetch(lists: list[list[Tensor]]) -> None:
    """Replaces the tensors in some lists by their copies on the CPU, with one wait."""
    fetched = iter(on_host([fact for facts in lists for fact in facts]))
    for facts in lists:
        facts[:] = [next(fetched) for _ in facts]


def _is_free_to_read(result: Tensor) -> bool:
    return result.is_cpu
