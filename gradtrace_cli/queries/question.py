"""What every question and every answer has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Generic, TypeVar

from gradtrace_cli.model.trace import Trace
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.printing import Hidden


@dataclass
class Answer:
    """The result of a question, as plain values. A subclass adds fields, and those are its JSON keys.

    `printing.py` has the marks that rename, flatten or hide a field, and that pick the rows of the CSV.
    """

    trace: Hidden[Trace]
    remarks: Hidden[list[str]]  # every report prints these itself

    @property
    def columns(self) -> Sequence[str]:
        """The columns of the CSV. A subclass lists them only if it wants fewer than its rows have, or another order."""
        return ()


@dataclass(frozen=True)
class Flag:
    """How a field of a question is typed on the command line."""

    name: str
    metavar: str | None
    help: str
    least: int | None = None


Save = Annotated[Path | None, Flag("--save", "FILE", "Write the whole gradients to a .safetensors file.")]
A = TypeVar("A", bound=Answer)


class Question(ABC, Generic[A]):
    """A request that can be made of a trace, and so one command.

    A subclass is a dataclass. Its fields are the command's flags, and its docstring is the command's help.
    """

    needs_graph: ClassVar[bool] = True  # it has no answer if the root has no history
    one_pass: ClassVar[bool] = False  # it measures once, so that pass may free the graph as it goes
    detailed: ClassVar[bool] = False  # it needs what the forward pass computed and saved, which costs time to follow

    @property
    def sources(self) -> Sequence[str]:
        """The names whose gradient is asked for. They are made to require grad before the forward pass."""
        return ()

    @abstractmethod
    def answer(self, inquiry: Inquiry) -> A: ...
