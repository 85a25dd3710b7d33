"""Marks on an answer's types that say how it is printed as JSON and CSV. `report/serializer.py` reads them.

With no mark, each field is a JSON key, and the field called `rows` gives the lines of the CSV. A property is printed
only if its return type has a mark. A class prints its own fields, then its properties, and then those that it
inherits, so declare a field again to move it forward.

    @dataclass
    class Size:
        step: Flat[TensorInfo]                  # op, name, file, line and so on, as keys of this row
        kind: Annotated[str, Renamed("class")]
        tensor: Hidden[int]
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, TypeVar

T = TypeVar("T")


class Printing(Enum):
    """The marks that take no argument. Each is used through its alias below, and the aliases can be nested."""

    PRINTED = auto()
    HIDDEN = auto()
    FLAT = auto()
    UNLESS_NONE = auto()
    CSV_ONLY = auto()
    ROWS = auto()
    DIGITS = auto()


@dataclass(frozen=True)
class Renamed:
    """A mark that prints a field under another name than its own."""

    name: str


@dataclass(frozen=True)
class Joined:
    """A mark that says what stands between the items of a list in a CSV cell, if that is not a space."""

    separator: str


Printed = Annotated[T, Printing.PRINTED]  # for a property that needs no other mark
Hidden = Annotated[T, Printing.HIDDEN]  # in neither JSON nor CSV
Flat = Annotated[T, Printing.FLAT]  # its keys become its parent's; if it is None, each of them is null
UnlessNone = Annotated[T, Printing.UNLESS_NONE]  # if it is None, it has no keys at all
CsvOnly = Annotated[T, Printing.CSV_ONLY]  # not in the JSON
Rows = Annotated[T, Printing.ROWS]  # a list whose items are lines of the CSV; several such lists follow each other
PathCount = Annotated[int, Printing.DIGITS]  # printed as a string, since it can be too large for any JSON reader
