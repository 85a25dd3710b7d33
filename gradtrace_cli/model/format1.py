"""The JSON document of trace format 1, as types that msgspec checks and converts. docs/traces.md describes it.

These belong to the file format, which never changes. Their fields have the names of those in `trace.py`.
"""

from __future__ import annotations

from abc import ABCMeta
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gradtrace_cli.model.trace import Grad, Location, Site

Count = Annotated[int, Meta(ge=0)]


class Reference(metaclass=ABCMeta):  # noqa: B024
    """In the file, a position in one of the `Tables`; in memory, the value there. Many rows share each value."""


class LocationAt(Reference): ...


class SiteAt(Reference): ...


class GradAt(Reference): ...


for _reference, _value in ((LocationAt, Location), (SiteAt, Site), (GradAt, Grad)):
    _reference.register(_value)
    _reference.register(int)


class Tables(Struct):
    grads: list[tuple[float | Literal["nan", "inf"], tuple[Count, ...], Count, Count, bytes | None, bytes | None]]
    sites: list[tuple[list[Count], Count | None, str | None]]
    locations: list[tuple[str, int, str, str]]


class Row(Struct, array_like=True):
    """Stored as a list, in the order of its fields."""


class NodeRow(Row):
    grad_fn: str
    number: int
    site: SiteAt
    call: int | None
    custom: bool


class FactsRow(Row):
    key: int
    requires_grad: bool
    is_leaf: bool
    parameter: bool
    module: str | None
    model: str | None
    site: SiteAt
    frozen_at: SiteAt | None
    cuts: tuple[int, ...]


class TensorRow(Row):
    node: int | None
    slot: int
    shape: tuple[int, ...] | None
    dtype: str
    device: str
    name: str | None
    grad: GradAt | None
    facts: FactsRow | None
    summed: GradAt | None
    adjustment: GradAt | None


class EdgeRow(Row):
    tensor: int
    consumer: int
    slot: int
    grad: GradAt | None
    cosine: Annotated[float, Meta(ge=-1, le=1)] | None


class CallRow(Row):
    module: str | None
    kind: str
    parent: int | None
    site: SiteAt
    output: int | None


class CutRow(Row):
    kind: str
    how: str
    site: SiteAt
    op_site: SiteAt
    order: int
    source: int | None
    upstream: tuple[int, ...]
    consumers: tuple[int, ...]
    feeds_root: bool
    added_at: tuple[int, ...]
    view: bool
    replaced: bool


class LocalRow(Row):
    function: str
    name: str
    values: Annotated[list[int], Meta(min_length=1)]
    argument: bool
    visible: bool


class EditRow(Row):
    edit: str
    edge: int
    before: GradAt | None
    after: GradAt | None


class NodeRefRow(Row):
    node: Count
    grad_fn: str
    module: str | None


class FindingRow(Row):
    kind: Annotated[str, Meta(pattern=r"^[a-z_]+\Z")]
    severity: Literal["error", "warning", "note"]
    message: str
    location: LocationAt | None
    tensors: list[str]
    fix: str
    evidence: list[str]
    related: list[tuple[str, LocationAt]]
    nodes: list[NodeRefRow] = []  # stored apart from the row


class Document(Struct, rename={"remarks": "notes"}):
    about: dict[str, str]
    remarks: list[str]
    site: SiteAt
    roots: list[int]
    nodes: list[NodeRow]
    tensors: list[TensorRow]
    edges: list[EdgeRow]
    calls: list[CallRow]
    cuts: list[CutRow]
    variables: dict[str, int]
    module_variables: dict[str, str]
    parameters: dict[str, int]
    modules: dict[str, str]
    locals: list[LocalRow]
    edits: list[EditRow]
    findings: list[FindingRow]
