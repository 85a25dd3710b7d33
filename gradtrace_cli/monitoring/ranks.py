"""Puts the numbers of all ranks together on the first.

They travel through the job's key-value store, from a thread of our own, so the training never waits for them.
"""

from __future__ import annotations

import math
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from gradtrace_cli.loop.ranks import Mailbox, looks_within, while_store_lives
from gradtrace_cli.model.copies import gap_between
from gradtrace_cli.model.history import MISSING, Track
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.monitoring.readings import Shards, StepNumbers, means_by_name

_SECONDS_FOR_A_STEP = 6.0  # that the first rank waits for the others' numbers
_STEPS_TO_DECIDE = 2  # whether a gradient is averaged
_STOP = "stop"
_UNWATCHED = (
    "Other ranks of this job ran without gradtrace, as those that a script starts by itself do. Their losses, and the "
    "norms of sharded parameters, are left out. `torchrun -m gradtrace_cli watch` watches them all."
)


class RankStep(msgspec.Struct, array_like=True):
    """One rank's part in one step."""

    number: int
    names: int  # a checksum
    shards: Shards
    numbers: StepNumbers


class Letter(msgspec.Struct, array_like=True):
    """One message to the first rank, with the steps that a rank has made since its last."""

    parts: list[RankStep]
    is_last: bool
    seed: int | None


@dataclass
class Replicas:
    """Which of an optimizer's parameters are meant to be the same on all ranks.

    All are, if all began alike. Otherwise they may be shards, unless their first steps had one gradient on all ranks.
    """

    began_alike: bool
    steps: int = 0
    averaged: set[int] = field(default_factory=set)

    @property
    def is_undecided(self) -> bool:
        return not self.began_alike and self.steps < _STEPS_TO_DECIDE

    def see(self, averaged: set[int]) -> None:
        self.averaged = self.averaged & averaged if self.steps else averaged
        self.steps += 1

    def among(self, differences: dict[int, float]) -> dict[int, float]:
        return {at: gap for at, gap in differences.items() if self.began_alike or at in self.averaged}


class Exchange:
    """One rank's end of the traffic: the others send their numbers, and the first merges them with its own."""

    def __init__(self, mailbox: Mailbox, remarks: Remarks, seeds: list[int]) -> None:
        """`seeds` has this rank's, if it has one. The first rank fills it with all of theirs."""
        self.rank, count = mailbox.rank, mailbox.count
        self._seed, self._seeds = next(iter(seeds), None), seeds
        seeds *= count
        self.was_stop_seen = False
        self._mailbox, self._remarks = mailbox, remarks
        self._own: deque[tuple[RankStep, float]] = deque()  # with the time at which each was made
        self._arrived: dict[int, deque[RankStep]] = {other: deque() for other in range(1, count)}
        self._letters = dict.fromkeys(range(count), 0)  # sent or read so far, by sender
        self._unfinished = set(self._arrived)
        self._unwatched: list[int] = []
        self._steps = 0
        self._replicas: dict[int, Replicas] = {}  # by track

    @classmethod
    def join(cls, remarks: Remarks, seeds: list[int]) -> Exchange | None:
        mailbox = Mailbox.of_job("watch")
        return None if mailbox is None else cls(mailbox, remarks, seeds)

    def add(self, numbers: StepNumbers, track: Track, shards: Shards) -> None:
        self._steps += 1
        names = zlib.crc32(msgspec.msgpack.encode(track.parameters))
        self._own.append(
            (RankStep(self._steps, names, shards or ((),) * len(numbers.grads), numbers), time.monotonic())
        )

    def ask_all_to_stop(self) -> None:
        self._mailbox.post(_STOP)

    def is_stop_asked(self) -> bool:
        with while_store_lives():
            self.was_stop_seen = self.was_stop_seen or self._mailbox.read(_STOP) is not None
        return self.was_stop_seen

    def meet(self, patience: float | None) -> Iterator[tuple[StepNumbers, dict[int, float]]]:
        """On the first rank, gives each step that is complete, with how far apart the copies of a parameter are.

        `patience` is given at the last meeting: the seconds that the others may yet take to end.
        """
        with while_store_lives():
            if self.rank:
                self._send(is_last=patience is not None)
            else:
                self._receive(patience or 0)
        while self._own and not self.rank:
            own, made = self._own[0]
            others = [self._part_of(rank, own.number) for rank in self._arrived]
            is_awaited = len(self._unfinished) > len(self._unwatched)
            may_come = patience is None and is_awaited and time.monotonic() - made < _SECONDS_FOR_A_STEP
            if None in others and may_come:
                return
            self._own.popleft()
            yield self._merged(own, [part for part in others if part is not None and part.names == own.names])

    def _send(self, is_last: bool) -> None:
        parts = [self._own.popleft()[0] for _ in range(len(self._own))]
        if parts or is_last:
            self._mailbox.post(self._key(self.rank), msgspec.msgpack.encode(Letter(parts, is_last, self._seed)))
            self._letters[self.rank] += 1
        self.is_stop_asked()

    def _receive(self, patience: float) -> None:
        for _ in looks_within(patience):
            # Asked first, since a rank may post its last letter and end in between.
            awaited = set(filter(self._mailbox.presence.may_report, self._unfinished))
            for rank in list(self._unfinished):
                while (message := self._mailbox.take(self._key(rank))) is not None:
                    self._read(rank, msgspec.msgpack.decode(message, type=Letter))
            self._unwatched = list(filter(self._mailbox.presence.is_unwatched, sorted(self._unfinished - awaited)))
            self._unfinished &= awaited | set(self._unwatched)  # one with no card may yet leave it
            if self._unfinished.isdisjoint(awaited):
                return

    def _read(self, sender: int, letter: Letter) -> None:
        self._letters[sender] += 1
        self._arrived[sender] += letter.parts
        if self._seeds and letter.seed is not None:
            self._seeds[sender] = letter.seed
        if letter.is_last:
            self._unfinished.remove(sender)

    def _key(self, sender: int) -> str:
        """Of that rank's next letter."""
        return f"{sender}/{self._letters[sender]}"

    def _part_of(self, rank: int, number: int) -> RankStep | None:
        parts = self._arrived[rank]
        while parts and parts[0].number < number:
            parts.popleft()
        return parts[0] if parts and parts[0].number == number else None

    def _merged(self, own: RankStep, others: list[RankStep]) -> tuple[StepNumbers, dict[int, float]]:
        parts, is_complete = [own, *others], len(others) == len(self._arrived)
        if self._unwatched:
            self._remarks.add(_UNWATCHED)
        elif not is_complete:
            self._remarks.add(
                "Some ranks did not make the same steps as rank 0, or sent their numbers too late. At those steps the "
                "loss is the mean over the other ranks, and the norms of sharded parameters are left out."
            )
        losses = [part.numbers.loss for part in parts if part.numbers.loss is not None]
        merged = msgspec.structs.replace(
            own.numbers,
            loss=sum(losses) / len(losses) if losses else None,
            terms=means_by_name([part.numbers.terms for part in parts]),
            **{series: _whole_norms(parts, series, is_complete) for series in ("grads", "used", "weights", "changes")},
        )
        if not others:
            return merged, {}
        drift = _differences(parts, "weights")
        replicas = self._replicas.setdefault(own.numbers.track, Replicas(began_alike=not drift))
        if replicas.is_undecided and any(0 < norm < math.inf for norm in own.numbers.grads):
            replicas.see(_with_one_gradient(parts))
        if not replicas.is_undecided and (replicas.among(drift) != drift):
            self._remarks.add(
                "Some weights differ between the ranks from the start, and so do their gradients. They are assumed "
                "to be shards or separate models, and are not compared. The numbers shown for them are rank 0's."
            )
        return merged, replicas.among(drift)


def _copies(parts: Sequence[RankStep], series: str, at: int) -> list[list[float]]:
    """For each shard of a parameter, its norm on each rank that holds it."""
    by_shard: dict[tuple[int, ...], list[float]] = {}
    for part in parts:
        norms = getattr(part.numbers, series)
        by_shard.setdefault(part.shards[at], []).append(norms[at] if norms else MISSING)
    return list(by_shard.values())


def _whole_norms(parts: Sequence[RankStep], series: str, is_complete: bool) -> list[float]:
    found = list(getattr(parts[0].numbers, series))
    for at, shard in enumerate(parts[0].shards[: len(found)]):
        if shard:
            norms = [copies[0] for copies in _copies(parts, series, at)]
            found[at] = math.hypot(*norms) if is_complete and MISSING not in norms else MISSING
    return found


def _differences(parts: Sequence[RankStep], series: str) -> dict[int, float]:
    found = {}
    for at in range(len(getattr(parts[0].numbers, series))):
        for copies in _copies(parts, series, at):
            if gap := gap_between(copies):
                found[at] = gap
    return found


def _with_one_gradient(parts: Sequence[RankStep]) -> set[int]:
    """The parameters whose gradient has been averaged, by DDP or by hand. Clipping also makes a lone one's the same."""
    numbers, found = parts[0].numbers, set[int]()
    for series in ("grads", "used") if sum(norm > 0 for norm in numbers.used) > 1 else ("grads",):
        different = _differences(parts, series)
        for at in range(len(getattr(numbers, series))):
            if at not in different and all(len(norms) > 1 and min(norms) > 0 for norms in _copies(parts, series, at)):
                found.add(at)
    return found
