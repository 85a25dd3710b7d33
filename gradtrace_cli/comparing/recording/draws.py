"""Gives a follower the random draws of its leader.

The leader notes the state of the generator before each random call. A follower's call of the same size gets that state.
One of another size, as in a micro-batch or on a rank, gets its part of what the leader drew.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtrace_cli.comparing.recording.origins import Call
from gradtrace_cli.comparing.recording.random_calls import DROPOUT, Generator, RandomCall, generator_for
from gradtrace_cli.comparing.records import Draw, Recording
from gradtrace_cli.torch_compat.observing import unobserved

_MOST_DRAWS = 10_000  # of one step; each state takes 5 kB

Turn = tuple[str, int]  # a key, and how many draws of that key came before it since the last backward call


class Share(NamedTuple):
    """The elements that a call is to get: from `start` on, in these draws laid end to end."""

    pieces: list[Draw]
    start: int


class Draws:
    """The random calls of one run."""

    def __init__(self, leaders: Sequence[Recording], rank: Callable[[], tuple[int, int]]) -> None:
        """`rank` gives this process's rank and the number of ranks. With no leaders, draws are only noted."""
        self._leaders, self._rank = leaders, rank
        self.was_given = False
        self.is_evaluating = False  # a model is running without a graph, as one side may do more often than the other
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        self.step = step
        self.made: list[Draw] = []
        self._calls = 0
        self._counts: Counter[str] = Counter()
        self._taken: Counter[Turn] = Counter()
        self._decided: dict[tuple[bytes, str], Share] = {}
        drawn = [leader.steps[step].draws if step < len(leader.steps) else [] for leader in self._leaders]
        self._pools = [_by_turn(draws) for draws in drawn]
        self._states = {(draw.state, draw.key, math.prod(draw.shape), draw.dtype) for one in drawn for draw in one}

    def end_micro_batch(self) -> None:
        self._calls += 1
        self._counts.clear()

    def run(self, call: Call, is_in_model: bool, is_repeat: bool) -> Any:
        """`is_repeat` is for a checkpoint's second pass. That restores the generator, and so finds the same share."""
        generator = generator_for(call)
        if generator is None or len(self.made) >= _MOST_DRAWS:
            return call.run()
        state = _state_of(generator)
        random = RandomCall(call)
        draw = Draw(
            random.key,
            random.shape,
            random.type_name,
            generator.device.type,
            state,
            generator.initial_seed(),
            0,
        )
        if is_repeat:
            share = self._decided.get((state, draw.key))
        else:
            draw.call, draw.key = self._calls, draw.key + " evaluating" * self.is_evaluating
            self.made.append(draw)
            share = self._share_for(draw, is_in_model or random.family == DROPOUT, random.family == DROPOUT)
        if share is None:
            return random.own_result()
        self._decided[state, draw.key] = share
        return self._shared(random, draw, share, generator)

    def _share_for(self, draw: Draw, is_models: bool, is_per_sample: bool) -> Share | None:
        turn, size = (draw.key, self._counts[draw.key]), math.prod(draw.shape)
        self._counts[draw.key] += 1
        if not self._pools:
            return None
        rank, ranks = self._rank()
        pieces, start = self._pools[rank % len(self._pools)].get(turn, []), self._taken[turn]
        self._taken[turn] += size
        if not pieces or pieces[0].device != draw.device:
            return None
        if not is_models and pieces[0].seed != draw.seed:  # another seed for the data is other data
            return None
        # Each rank may draw the whole batch, and pick its own rows afterwards.
        is_spread = ranks != len(self._pools) and (is_per_sample or size != math.prod(pieces[0].shape))
        if is_spread:
            pieces = [piece for pool in self._pools for piece in pool.get(turn, [])]
            start += rank * _size_of(pieces) // ranks
        elif (draw.state, draw.key, size, draw.dtype) in self._states:
            return None  # it draws what the leader drew by itself
        return Share(pieces, start) if start + size <= _size_of(pieces) else None

    def _shared(self, random: RandomCall, draw: Draw, share: Share, generator: Generator) -> Any:
        size, start = math.prod(draw.shape), share.start
        needed: list[Draw] = []
        for piece in share.pieces:
            if not needed and start >= math.prod(piece.shape):
                start -= math.prod(piece.shape)
            elif _size_of(needed) < start + size:
                needed.append(piece)
        if len(needed) == 1 and _size_of(needed) == size and needed[0].dtype == draw.dtype:
            self.was_given = True
            _set_state(generator, needed[0].state)
            return random.call.run()
        if not needed or not random.can_take_values:
            return random.own_result()
        self.was_given = True
        with unobserved():
            parts = [_drawn_again(random, piece, generator) for piece in needed]
            _set_state(generator, draw.state)
            random.sample(draw.shape, random.dtype)  # the generator moves on as it would have
            values = torch.cat(parts)[start : start + size].reshape(draw.shape)
        return random.result_with(values)


def _by_turn(draws: Sequence[Draw]) -> dict[Turn, list[Draw]]:
    pools: dict[Turn, list[Draw]] = defaultdict(list)
    counts: Counter[tuple[int, str]] = Counter()
    for draw in draws:
        pools[draw.key, counts[draw.call, draw.key]].append(draw)
        counts[draw.call, draw.key] += 1
    return pools


def _size_of(draws: Sequence[Draw]) -> int:
    return sum(math.prod(draw.shape) for draw in draws)


def _drawn_again(random: RandomCall, draw: Draw, generator: Generator) -> Tensor:
    _set_state(generator, draw.state)
    return random.sample(draw.shape, getattr(torch, draw.dtype)).reshape(-1)


def _state_of(generator: Generator) -> bytes:
    with unobserved():
        return generator.get_state().numpy().tobytes()


def _set_state(generator: Generator, state: bytes) -> None:
    with unobserved():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
