"""Evidence from the experiments on custom Functions, custom operators and checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradtrace_cli.model.trace import Location, Site


@dataclass(slots=True)
class Mismatch:
    """How a custom backward differs from the finite differences of its forward, for one input."""

    argument: str
    location: Location | None  # the line that computes that input's gradient
    error: float  # relative
    factor: float | None = None  # if the backward is just that multiple of the derivative
    ignores_incoming: bool = False
    forward_is_flat: bool = False
    forward_is_identity: bool = False
    passes_through: bool = False  # the backward returns the incoming gradient as it is
    right_when_small: bool = False  # it is right for a small, positive incoming gradient, as one that clips is
    has_own_input: bool = False  # it uses an input that forward ignores, as feedback alignment does


@dataclass(slots=True)
class Damage:
    """A write by a custom backward to memory that is not its own."""

    location: Location | None
    argument: str | None  # None for the incoming gradient
    also_saved_by: int | None = None  # a node that runs later and needs the old values


@dataclass(slots=True)
class BackwardTrial:
    """The result of testing one custom Function's backward on copies."""

    node: int
    name: str
    mismatches: list[Mismatch] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)


@dataclass(slots=True)
class Parting:
    """How the gradient that the script got differs from that of plain autograd on the same calls."""

    error: float  # relative, at the input where it is largest
    floor: float  # how far rounding alone moves that gradient
    op: str  # the first call, in the order of backward, at which the two part
    site: Site
    draws: tuple[str, Site] | None  # a call inside that draws random numbers
    looks_meant: str | None  # why it may be a method
    draws_on: str | None = None  # the type of that call's device


@dataclass(slots=True)
class TwinTrial:
    """The result of replaying one Function's forward, or one checkpoint, under plain autograd."""

    node: int  # its last
    site: Site
    is_checkpoint: bool
    parting: Parting | None = None


@dataclass(slots=True)
class Untested:
    """One of the two experiments could not run on a Function or a checkpoint. The other still may have."""

    node: int
    site: Site
    is_checkpoint: bool
    reason: str
