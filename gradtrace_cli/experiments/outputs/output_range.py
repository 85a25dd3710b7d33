"""Sweeps the input of the model's last activation, to learn which values its output can take at all."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from gradtrace_cli.experiments.entries import Slot, TapeEntry
from gradtrace_cli.experiments.experiment import Experiment
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.tape import Prediction, Tape
from gradtrace_cli.experiments.teaching.feeds import from_weights, is_layer
from gradtrace_cli.model import operations
from gradtrace_cli.model.teaching import OutOfRange, RangeTrial
from gradtrace_cli.numerics.arithmetic import read

_MOST_LOSSES = 4
_FAR = 1e4  # float16 still holds it
_LEVELS = (0.0, 0.5, 1.0, 1.6, 3.0, 10.0, 100.0, _FAR)
_MOVES = operations.VIEWS | operations.CASTS | {"getitem", "dropout"}
_BY_HAND = ("sub", "rsub")
_WITH_LOGITS = "binary_cross_entropy_with_logits"


class OutputRange(Experiment):
    """The experiment that finds targets which lie outside the range of the output."""

    provides = (RangeTrial,)

    def run(self) -> Iterator[RangeTrial]:
        known = operations.DISTANCE_LOSSES | {*_BY_HAND, "cross_entropy", "binary_cross_entropy", _WITH_LOGITS}
        compared = [found for found in self.tape.predictions if found.loss is not None and found.loss.name in known]
        if not compared:
            raise CannotRun("no comparison of an output with its targets was found")
        for prediction in compared[-_MOST_LOSSES:]:
            yield RangeTrial(self._out_of_range(prediction))

    def _out_of_range(self, prediction: Prediction) -> OutOfRange | None:
        loss, target, chain = prediction.loss, prediction.target, _calls_after_last_layer(self.tape, prediction.slot)
        assert loss is not None and target is not None
        bounding = [entry for entry in chain if entry.name not in _MOVES]
        if not bounding and loss.name != _WITH_LOGITS:
            return None
        low, high = self._reach(chain, prediction.slot) if bounding else (-math.inf, math.inf)
        if loss.name == "cross_entropy":
            spread, outside, floor = None, 1.0, _least_cross_entropy(prediction.slot, high - low)
        else:
            if loss.name == _WITH_LOGITS:
                low, high = torch.tensor([low, high]).sigmoid().tolist()
            values = target.detach().float().flatten().cpu()
            values = values[values.isfinite()]
            excess = values - values.clamp(low, high)
            if not excess.any() or not values.var() > 0 or not self._pulls_to_target(prediction):
                return None
            spread, outside = (float(values.min()), float(values.max())), float((excess != 0).float().mean())
            floor = float(excess.square().mean() / values.var(correction=0))
        # Of a sigmoid and the factor after it, the sigmoid is what bounds.
        cause = next((entry for entry in bounding if entry.name not in operations.SUMS | operations.SCALINGS), loss)
        built_at, site = self.tape.built_at(cause.module) if cause is not loss else None, cause.where.site
        return OutOfRange(cause.name, site, built_at, loss.where.site, loss.name, (low, high), spread, outside, floor)

    def _reach(self, chain: list[TapeEntry], output: Slot) -> tuple[float, float]:
        start = next(slot for slot in chain[0].inputs if slot.learns)
        tape = self.tape.up_to([output])
        ends = []
        for value in _sweep(start):
            result = tape.starting_at({start: value}).replay()[0][output].float()
            ends.append(result.nan_to_num(math.inf, math.inf, -math.inf).min())
            ends.append(result.nan_to_num(-math.inf, math.inf, -math.inf).max())
        values = read(ends)
        lows, highs = values[::2], values[1::2]
        # An end that the farthest inputs still push outwards is no bound.
        low, high, near = min(lows), max(highs), 2 * (len(_LEVELS) - 1)
        is_open_below, is_open_above = (
            low < -_FAR / 100 and low < min(lows[:near]),
            high > max(_FAR / 100, *highs[:near]),
        )
        return -math.inf if is_open_below else low, math.inf if is_open_above else high

    def _pulls_to_target(self, prediction: Prediction) -> bool:
        """A difference that is written by hand may be anything, such as a part of a sampled action's likelihood."""
        loss, slot = prediction.loss, prediction.slot
        if loss is None or loss.name not in _BY_HAND:
            return True
        gap = loss.outputs[0]
        steps = torch.randn(gap.shape).to(gap.device, gap.dtype)
        pull = self.tape.starting_at({gap: steps}).gradients(of=[gap])[0].get(gap)
        if pull is None or gap.shape != slot.shape or (pull * steps < 0).any():
            return False
        ordered = pull.flatten()[steps.flatten().argsort()]
        return bool((ordered.diff() >= -1e-3 * ordered.abs().max()).all()) and bool(ordered[0] < 0 < ordered[-1])


def _calls_after_last_layer(tape: Tape, output: Slot) -> list[TapeEntry]:
    """Those that make the output from one tensor, with no weight, and that are the only way from it to the loss."""
    weighted = tape.shared(from_weights)
    readers = Counter(slot for entry in tape.entries for slot in set(entry.inputs) if slot not in entry.written)
    chain: list[TapeEntry] = []
    for entry in reversed(tape.up_to([output]).entries):
        if output not in entry.outputs:
            continue
        learning = [slot for slot in entry.inputs if slot.learns]
        others = [slot for slot in entry.inputs if not slot.learns and math.prod(slot.shape) > 1]
        takes_data = bool(others) and entry.name not in ("mul", "getitem", "gather")
        if len(learning) != 1 or takes_data or is_layer(entry, weighted) or not learning[0].is_made:
            break
        if readers[learning[0]] > 1:
            break
        chain.append(entry)
        output = learning[0]
    return chain[::-1]


def _sweep(slot: Slot) -> Iterator[Tensor]:
    """Constants give the ends of an elementwise function. A softmax or a norm needs one element that stands out."""
    for level in _LEVELS:
        yield from (slot.filled(level), slot.filled(-level))
    for _ in range(4):
        yield (torch.empty(slot.shape).cauchy_() ** 3).clamp(-_FAR, _FAR).to(slot.device, slot.dtype)


def _least_cross_entropy(logits: Slot, width: float) -> float:
    """With the right class at the top of the range and all others at the bottom, as a fraction of a blind guess's."""
    classes = logits.shape[1] if len(logits.shape) > 1 else logits.shape[0]
    return math.log1p((classes - 1) * math.exp(-width)) / math.log(classes) if classes > 1 else 0.0
