"""Turns any answer into JSON or CSV, by its type and the marks of `queries/printing.py`.

A record is a dataclass, a named tuple or a msgspec Struct. Its members are the fields and properties that it prints.
"""

from __future__ import annotations

import csv
import inspect
import io
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import cache
from operator import attrgetter
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin, get_type_hints

from gradtrace_cli.model.trace import Grad, Location
from gradtrace_cli.queries.common.describe import TensorInfo
from gradtrace_cli.queries.printing import Joined, Printing, Renamed
from gradtrace_cli.queries.question import Answer
from gradtrace_cli.report.text import exact_count, printable

Cells = dict[str, Any]  # one line of a CSV, by column

_PLAIN = frozenset({NoneType, bool, int, str})
_READY_CELLS = _PLAIN | {float}
_FORMULA_STARTS = tuple("=+-@")


@dataclass(frozen=True, slots=True)
class _Member:
    """A field or property of a record, with what its marks say."""

    attribute: str
    key: str
    kind: Any  # the declared type, without its marks and without None
    separator: str = " "
    is_flat: bool = False
    unless_none: bool = False
    csv_only: bool = False
    has_rows: bool = False
    as_digits: bool = False


# What a type prints


@cache
def _members(record: type) -> list[_Member]:
    if record is Location:  # the model lies below the marks, and so cannot use them
        return [_Member("file", "file", str), _Member("line", "line", int)]
    return [_member(name, hint) for name, hint in _declared(record).items() if Printing.HIDDEN not in _marks(hint)]


def _declared(record: type) -> dict[str, Any]:
    """The type of each field and marked property, in the order in which they are printed."""
    hints = get_type_hints(record, include_extras=True)
    found: dict[str, Any] = {}
    for owner in record.__mro__:
        for name in inspect.get_annotations(owner):
            if not name.startswith("_") and get_origin(hints[name]) is not ClassVar:
                found.setdefault(name, hints[name])
        for name, value in vars(owner).items():
            hint = get_type_hints(value.fget, include_extras=True).get("return") if type(value) is property else None
            if _marks(hint):
                found.setdefault(name, hint)
    return found


def _marks(hint: Any) -> tuple[object, ...]:
    return get_args(hint)[1:] if get_origin(hint) is Annotated else ()


def _member(name: str, hint: Any) -> _Member:
    marks = _marks(hint)
    kind = get_args(hint)[0] if marks else hint
    if get_origin(kind) in (Union, UnionType):
        kind = next(choice for choice in get_args(kind) if choice is not NoneType)
    return _Member(
        name,
        key=next((mark.name for mark in marks if isinstance(mark, Renamed)), name),
        kind=kind,
        separator=next((mark.separator for mark in marks if isinstance(mark, Joined)), " "),
        is_flat=Printing.FLAT in marks,
        unless_none=Printing.UNLESS_NONE in marks,
        csv_only=Printing.CSV_ONLY in marks,
        has_rows=Printing.ROWS in marks,
        as_digits=Printing.DIGITS in marks,
    )


def _is_record(kind: Any) -> bool:
    return is_dataclass(kind) or hasattr(kind, "_fields") or hasattr(kind, "__struct_fields__")


# JSON


def as_json(value: object) -> Any:
    """The value as dicts, lists and what else strict JSON can hold."""
    return _json_maker(type(value))(value)


def _choose_json_maker(kind: type) -> Callable[[Any], Any]:
    if kind is Grad:
        return _grad_json
    if _is_record(kind):
        return _record_json_maker(kind)
    makers: list[tuple[type | tuple[type, ...], Callable[[Any], Any]]] = [
        (Enum, attrgetter("value")),
        (float, _number_json),
        (tuple(_PLAIN), lambda value: value),
        (PurePath, str),
        (Mapping, _mapping_json),
        (Iterable, _list_json),
    ]
    for base, maker in makers:
        if issubclass(kind, base):
            return maker
    raise TypeError(f"A {kind.__name__} cannot be printed. Convert it to plain values, or mark its field Hidden.")


_json_maker: Callable[[type], Callable[[Any], Any]] = cache(_choose_json_maker)


def _record_json_maker(record: type) -> Callable[[Any], dict[str, Any]]:
    """Compiles one dict display for the type, much as `dataclass` compiles an `__init__`.

    A loop over the members of each row makes the JSON of a long list half as slow again.
    """
    entries = ", ".join(_dict_entry(member) for member in _members(record) if not member.csv_only)
    names = {"plain": _PLAIN, "maker": _json_maker, "exact_count": exact_count}
    maker: Callable[[Any], dict[str, Any]] = eval(f"lambda record: {{{entries}}}", names)
    return maker


def _dict_entry(member: _Member) -> str:
    """The source code of one member's part in that display."""
    read = f"(value := record.{member.attribute})"
    converted = "exact_count(value)" if member.as_digits else "maker(type(value))(value)"
    if member.is_flat:
        missing = {} if member.unless_none else _nulls(member.kind)
        return f"**({missing!r} if {read} is None else {converted})"
    if member.unless_none:
        return f"**({{}} if {read} is None else {{{member.key!r}: {converted}}})"
    stays = f"{read} is None" if member.as_digits else f"type({read}) in plain"
    return f"{member.key!r}: value if {stays} else {converted}"


def _nulls(record: type) -> dict[str, None]:
    """The keys of a flat record that is missing."""
    found: dict[str, None] = {}
    for member in _members(record):
        if not member.csv_only:
            found.update(_nulls(member.kind) if member.is_flat else {member.key: None})
    return found


def _list_json(values: Iterable[Any]) -> list[Any]:
    return [value if type(value) in _PLAIN else _json_maker(type(value))(value) for value in values]


def _mapping_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: as_json(value) for key, value in values.items()}


def _number_json(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _grad_json(grad: Grad) -> dict[str, Any]:
    found: dict[str, Any] = {"norm": _number_json(grad.norm), "shape": list(grad.shape)}
    if (values := grad.values) is not None:
        found["values"] = values if grad.finite else list(map(_number_json, values))
    if not grad.finite:
        found.update(nan_count=grad.nans, inf_count=grad.infs)
    return found


# CSV


def as_csv(answer: Answer) -> str:
    columns, lines = as_cells(answer)
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(columns)
    for line in lines:
        writer.writerow([_harmless(cell) if type(cell) is str else cell for cell in map(line.get, columns)])
    return out.getvalue()


def as_cells(answer: Answer) -> tuple[Sequence[str], list[Cells]]:
    """The columns and the lines of an answer's CSV. An answer that has no list of rows is one line itself."""
    lists, columns = _lists_of_rows(type(answer)), answer.columns
    rows = [row for member in lists for row in getattr(answer, member.attribute)] if lists else [answer]
    wanted = frozenset(columns) or None
    lines = [row if isinstance(row, dict) else _cells(type(row), row, wanted) for row in rows]
    return columns or _every_column(lines or _empty_lines(lists)), lines


def _lists_of_rows(answer: type) -> list[_Member]:
    marked = [member for member in _members(answer) if member.has_rows]
    return marked or [member for member in _members(answer) if member.key == "rows"]


def _empty_lines(lists: list[_Member]) -> list[Cells]:
    """One for the type that each list is declared to hold, so that a CSV with no rows still has its header."""
    return [_cells(item, None, None) for member in lists for item in get_args(member.kind) if _is_record(item)]


def _every_column(lines: list[Cells]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(lines)))


def _cells(kind: type, record: object, wanted: frozenset[str] | None) -> Cells:
    """Those of one record, which are empty if it is None."""
    found: Cells = {}
    for member in _wanted_members(kind, wanted):
        value = None if record is None else getattr(record, member.attribute)
        if value is None and member.unless_none:
            continue
        if member.is_flat:
            found.update(_cells(member.kind, value, wanted))
        elif member.kind is Grad:
            found.update(_grad_cells(member.key, value))
        elif member.as_digits or type(value) not in _READY_CELLS:
            found[member.key] = _cell(member, value)
        else:
            found[member.key] = value
    return found


@cache
def _wanted_members(record: type, columns: frozenset[str] | None) -> list[_Member]:
    """Leaves out those that no column shows, which may be long lists."""
    return [m for m in _members(record) if columns is None or m.key in columns or m.is_flat or m.kind is Grad]


def _grad_cells(key: str, grad: Grad | None) -> Cells:
    """The norm, and for a scalar also the value with its sign. A field `a` gives `norm_a` and `value_a`."""
    values = grad.values if grad else None
    cells = {"norm": grad.norm if grad else None, "value": values[0] if values and len(values) == 1 else None}
    return cells if key == "grad" else {f"{column}_{key}": cell for column, cell in cells.items()}


def _cell(member: _Member, value: Any) -> object:
    if value is None:
        return None
    if member.as_digits:
        return exact_count(value)
    if isinstance(value, (list, tuple)):
        return member.separator.join(str(_in_a_word(item)) for item in value)
    return _in_a_word(value)


def _in_a_word(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, TensorInfo):
        return value.label
    return value if isinstance(value, (int, float)) else str(value)


def _harmless(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{printable(text)}" if text.lstrip().startswith(_FORMULA_STARTS) else printable(text)
