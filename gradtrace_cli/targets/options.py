"""What to run and how, as the user asked for it. No torch is needed to read or check this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gradtrace_cli.model.edits import Edit
from gradtrace_cli.model.reporting import Progress
from gradtrace_cli.model.trace import MOST_NODES

Reduction = Literal["sum", "mean", "square", "random"]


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
    invocation: Invocation
    to: list[str] = field(default_factory=list)
    step: int = 1
    seed: int = 0
    device: str | None = None
    train: bool | None = None
    reduce: Reduction | None = None
    edits: list[Edit] = field(default_factory=list)
    most_nodes: int = MOST_NODES
    unpickle: bool = False

    @property
    def flags(self) -> list[str]:
        """The options that are not at their defaults, as they are typed."""
        given = [
            ("--step", self.step if self.step > 1 else None),
            *(("--to", name) for name in self.to),
            *(("--edit", edit.text) for edit in self.edits),
            ("--seed", self.seed or None),
            ("--device", self.device),
            ("--reduce", self.reduce),
            ("--max-nodes", None if self.most_nodes == MOST_NODES else self.most_nodes),
        ]
        switches = {"--train": self.train is True, "--eval": self.train is False, "--unpickle": self.unpickle}
        words = [word for flag, value in given if value is not None for word in (flag, str(value))]
        return words + [flag for flag, is_on in switches.items() if is_on]


# How a run ended: an exit code, or an error to be shown.
Outcome = int | BaseException


@dataclass
class SpawnedRank:
    """A process that a script has started, which runs one of its functions in place of the whole script."""

    number: int
    work: Callable[[], object]
    result: Path  # the file that stands for standard output


@dataclass
class Host:
    """What the command line lends to a run."""

    progress: Progress
    say: Callable[[str], None]
    leave: Callable[[Outcome], None] | None  # ends the process at once, if it is ours to end
    write: Callable[[str], None]  # to standard output
    run_as_rank: Callable[[SpawnedRank], object]  # the same command, in a new process; it can be pickled
    spawned: SpawnedRank | None = None  # if this is such a process
