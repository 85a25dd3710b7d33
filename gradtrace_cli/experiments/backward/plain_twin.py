"""Replays a region under plain autograd, and compares that gradient with the one that the script really got."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.experiments.backward.regions import RealGradients, Region, RegionExperiment
from gradtrace_cli.experiments.changes import Change, Replace
from gradtrace_cli.experiments.entries import Slot, TapeEntry, reached_from
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.experiments.tape import Tape, Values, require_replayable
from gradtrace_cli.model import operations
from gradtrace_cli.model.backward_trials import Parting, TwinTrial
from gradtrace_cli.numerics.arithmetic import inner_product, norm_of, rough_norms
from gradtrace_cli.numerics.updates import copied_sample

_NOTICEABLE = 0.01  # a smaller difference would not change what is learnt
_FLOORS = 10  # how many times more than rounding moves a gradient it must be off
_STEP = 0.003  # of a finite difference, relative to the input


class PlainTwin(RegionExperiment):
    """The experiment that finds a backward which does not give the gradient of the forward pass that really ran."""

    provides = (TwinTrial,)

    def __init__(self, real: RealGradients) -> None:
        super().__init__(real)
        if not real.is_whole:
            raise CannotRun("its gradients are not dense")
        self._region, self._inputs = real.region, real.comparable_inputs
        self._tape = _tape_of(real.region, list(real.incoming))
        require_replayable(self._tape)

    def run(self) -> Iterator[TwinTrial]:
        region, real = self._region, self.real
        trial = TwinTrial(max(real.nodes), region.where.site, region.function is None)
        if not self._inputs or not any(rough_norms(list(real.incoming.values()))):
            raise CannotRun("no gradient passed through it")
        plain = self._gradients(Change())
        errors = _errors({slot: real.samples[slot] for slot in self._inputs}, plain)
        if max(errors.values()) > _NOTICEABLE:
            trial.parting = self._parting(plain, errors)
        yield trial

    def _gradients(self, change: Change, inside: bool = False) -> Values:
        """Of the inputs, or of the values inside, for the gradient that really came in."""
        tape = self._tape
        kept = [slot for slot in self._region.made if slot in tape.makers] if inside else []
        run = replace(tape, ends=[*tape.ends, *kept]).run_once(change, self._inputs)
        if not isinstance(change, Replace):
            self._require_same_outputs(run.values)
        return run.gradients(self.real.incoming, kept)

    def _require_same_outputs(self, values: Values) -> None:
        real = {slot: self._region.outputs[slot] for slot in self._tape.ends}
        if max(_errors(real, values).values()) > _NOTICEABLE / 10:
            raise CannotRun("its forward pass gives other values when it is replayed")

    def _parting(self, plain: Values, errors: dict[Slot, float]) -> Parting | None:
        """None if rounding alone moves the gradient about as far."""
        jittered = self._gradients(Replace({slot: _jittered(slot) for slot in self._inputs}))
        floors = _errors({slot: copied_sample(value) for slot, value in jittered.items()}, plain)
        parted = [slot for slot, error in errors.items() if error > max(_NOTICEABLE, _FLOORS * floors.get(slot, 0.0))]
        if not parted:
            return None
        worst = max(parted, key=errors.__getitem__)
        first = self._first_to_part(parted)
        draws = next((entry for entry in self._tape.entries if entry.drawn is not None), None)
        return Parting(
            errors[worst],
            floors.get(worst, 0.0),
            first.name,
            first.where.site,
            None if draws is None else (draws.name, draws.where.site),
            self._looks_meant(worst, plain.get(worst)),
            None if draws is None else draws.outputs[0].device.type,
        )

    def _first_to_part(self, parted: list[Slot]) -> TapeEntry:
        """In the order of backward, the first call that gives one of its operands another gradient."""
        wrong = set(parted)
        if self._region.function is None:
            inside = self._gradients(Change(), inside=True)
            real = {slot: self.real.samples[slot] for slot in self._region.made if slot in self.real.samples}
            wrong.update(slot for slot, error in _errors(real, inside).items() if error > _NOTICEABLE)
        entries = self._tape.entries
        return next((entry for entry in reversed(entries) if wrong.intersection(entry.inputs)), entries[-1])

    def _looks_meant(self, slot: Slot, plain: Tensor | None) -> str | None:
        if self._region.function is None:
            return "a hook inside changes the gradient" if self.real.is_hooked else None
        if plain is None or not plain.any() or _has_steps(self._tape, slot):
            raise CannotRun(
                f"{self._region.function.__name__}: its forward has a step function, whose gradient is zero"
            )
        if not self._is_derivative(slot, plain):
            raise CannotRun(f"{self._region.function.__name__}: plain autograd does not give its derivative")
        real, expected = self.real.samples[slot], copied_sample(plain)
        if (real * expected <= 0).all():
            return "it reverses the gradient"
        is_shrunk = (real * expected >= 0).all() and (real.abs() <= expected.abs() * (1 + _NOTICEABLE)).all()
        return "it clips or masks the gradient" if is_shrunk else None

    def _is_derivative(self, slot: Slot, gradient: Tensor) -> bool:
        """It need not be. A bisection, for one, computes a smooth function by choices that have no gradient."""
        value = slot.value()
        step = gradient * (_STEP * (norm_of(value) or 1.0) / norm_of(gradient))
        _, above, below = self._tape.replay(Replace({slot: value + step}), Replace({slot: value - step}))
        rise = sum(inner_product(above[end] - below[end], seed) for end, seed in self.real.incoming.items())
        expected = 2 * inner_product(gradient, step)
        return abs(rise - expected) < 0.1 * expected


def _tape_of(region: Region, ends: list[Slot]) -> Tape:
    entries = region.entries if region.function is None else list(map(_differentiable, region.entries))
    return Tape(entries, ends).up_to(ends)


def _differentiable(entry: TapeEntry) -> TapeEntry:
    """A Function's forward runs without grad mode, so a detach there says nothing of what its gradient should be."""
    function = _aliased if entry.name in ("detach", "data") else entry.function
    return replace(entry, function=function, has_grad_mode=True)


def _aliased(tensor: Tensor, *args: Any) -> Tensor:
    return tensor.view_as(tensor)


def _has_steps(tape: Tape, slot: Slot) -> bool:
    """Whether the forward rounds, compares or draws something from an input."""
    reached = reached_from(tape.entries, [slot])
    return any(
        entry.name in operations.FLAT | operations.SAMPLING or not entry.outputs[0].dtype.is_floating_point
        for entry in tape.entries
        if reached.intersection(entry.inputs) and reached.intersection(entry.outputs)
    )


def _jittered(slot: Slot) -> Tensor:
    value = slot.value()
    return value * (1 + torch.finfo(value.dtype).eps * torch.randn_like(value).sign())


def _errors(samples: Mapping[Slot, Tensor], wholes: Values) -> dict[Slot, float]:
    """How far each sample is from the same elements of its counterpart, relative to the larger of the two."""
    others = [copied_sample(wholes[slot]) if slot in wholes else torch.zeros_like(own) for slot, own in samples.items()]
    pairs = [
        (own.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0))
        for own, other in zip(samples.values(), others, strict=True)
    ]
    norms = rough_norms([part for own, other in pairs for part in (own - other, own, other)])
    return {slot: norms[3 * at] / (max(norms[3 * at + 1 : 3 * at + 3]) or 1.0) for at, slot in enumerate(samples)}
