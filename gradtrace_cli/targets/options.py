"""What to run and how, as the user asked for it. No torch is needed to read or check this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gradtrace_cli.model.edits import Edit
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import MOST_NODES

Reduction = Literal["sum", "mean", "square", "random"]
_LARGEST_SEED = 2**62


@dataclass
class Invocation:
    """A target with what it is given. This is what is remembered for the next command."""

    target: str
    is_module: bool = False
    arguments: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    weights: str | None = None

    def __str__(self) -> str:
        return f"-m {self.target}" if self.is_module else self.target


@dataclass
class RunOptions:
    """What to run and how, as the command line has it."""

    invocation: Invocation
    to: list[str] = field(default_factory=list)
    step: int = 1
    seeds: list[int] = field(default_factory=list)  # one for all ranks, or one for each; empty if none was given
    device: str | None = None
    train: bool | None = None
    reduce: Reduction | None = None
    edits: list[Edit] = field(default_factory=list)
    most_nodes: int = MOST_NODES
    unpickle: bool = False
    write: bool = False  # nothing is diverted
    write_to: list[str] = field(default_factory=list)
    allow_programs: bool = False

    def seed_of(self, rank: int) -> int:
        if len(self.seeds) > 1 and rank >= len(self.seeds):
            raise GradtraceError(f"--seed has {len(self.seeds)} seeds, and there is a rank {rank}. Give one for each.")
        return self.seeds[rank] if len(self.seeds) > 1 else self.seed

    @property
    def seed(self) -> int:
        return self.seeds[0] if self.seeds else 0

    @property
    def flags(self) -> list[str]:
        """The options that are not at their defaults, as they are typed."""
        given = [
            ("--step", self.step if self.step > 1 else None),
            *(("--to", name) for name in self.to),
            *(("--edit", edit.text) for edit in self.edits),
            ("--seed", ",".join(map(str, self.seeds)) if any(self.seeds) else None),
            ("--device", self.device),
            ("--reduce", self.reduce),
            ("--max-nodes", None if self.most_nodes == MOST_NODES else self.most_nodes),
            *(("--write-to", folder) for folder in self.write_to),
        ]
        switches = {"--train": self.train is True, "--eval": self.train is False, "--unpickle": self.unpickle}
        switches |= {"--write": self.write, "--allow-programs": self.allow_programs}
        words = [word for flag, value in given if value is not None for word in (flag, str(value))]
        return words + [flag for flag, is_on in switches.items() if is_on]


def parse_seeds(text: str | None) -> list[int]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 20 and int(part) <= _LARGEST_SEED for part in parts):
        raise GradtraceError(
            f"--seed takes a whole number from 0 to 2**62, or one for each rank as in 7,8. It got '{text}'."
        )
    return list(map(int, parts))
