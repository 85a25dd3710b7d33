"""What is remembered about tensors and nodes during a run, without keeping either alive."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gradtrace_cli.model.evidence import NonFinite
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.stamps import ORIGIN_KEY
from gradtrace_cli.torch_compat.tensors import dereference, grad_fn_of

# A node's `metadata`. Holding it identifies the node, and does not hold the node or its saved tensors.
NodeMetadata = dict[Any, Any]

INDEX_KEY = "gradtrace.index"
NAMES_KEY = "gradtrace.names"
HOOKED_KEY = "gradtrace.hooked"
HISTORY_KEY = "gradtrace.history"
PASSED_KEY = "gradtrace.passed"
SCALER_KEY = "gradtrace.scaler"

_SCALARS = (int, float, str, type(None))

next_order = itertools.count(1).__next__  # orders events, and numbers tensors


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module, inside the call that is its `parent`."""

    module: nn.Module
    parent: ModuleCall | None
    where: CodePosition
    inner: tuple[str, str] | None = None  # path and class of a submodule that an export remembers but does not hold
    order: int = field(default_factory=next_order)


class Origin(list[str]):
    """One call of an operation, shared by the nodes that it makes.

    It is a list because anomaly mode takes it for a formatted stack. That stays empty unless the user has that
    mode on as well.
    """

    __slots__ = ("added", "backward_calls", "call", "cuts", "nonfinite", "uses_gradient", "where")

    def __init__(self, where: CodePosition, call: ModuleCall | None, backward_calls: int = 0) -> None:
        self.where = where
        self.call = call
        self.backward_calls = backward_calls  # how many came before
        self.cuts = 0  # a bit for each cut that a constant operand came through
        self.added = 0  # those of them that it adds as a term
        self.uses_gradient = False  # an operand was computed from a `.grad`
        self.nonfinite: NonFinite | None = None


# What stands for a tensor without keeping it alive: its node's metadata and its output number, or its record and 0.
Identity = tuple["NodeMetadata | TensorRecord", int]


def origin_of(marks: NodeMetadata) -> Origin | None:
    origin = marks.get(ORIGIN_KEY)
    return origin if isinstance(origin, Origin) else None


@dataclass(slots=True, eq=False)
class TensorRecord:
    """What has been seen of one tensor object, which it does not keep alive."""

    ref: weakref.ref[Tensor] | None
    where: CodePosition | None
    key: int = field(default_factory=next_order)
    bit: int = 0  # its place in sets of leaves, given when first needed
    cuts: int = 0
    is_untracked_view: bool = False  # a view made without grad mode: it claims requires_grad and has no history
    from_gradient: bool = False  # it is a `.grad`, or was computed from one
    alias_of: TensorRecord | None = None  # the tensor whose `.data` or `.detach()` this is
    nonfinite: NonFinite | None = None
    frozen_at: CodePosition | None = None
    cast_at: CodePosition | None = None  # where its module was moved to another dtype
    ever_unfrozen: bool = False
    last_write: tuple[str, CodePosition] | None = None  # the operation and its place

    @property
    def tensor(self) -> Tensor | None:
        return dereference(self.ref) if self.ref else None


class _TensorRef(weakref.ref[Tensor]):
    """It knows its tensor's id, so that all can share one callback."""

    __slots__ = ("key",)
    key: int


class TensorRecords:
    """The table of all tensors' records, by identity. An attribute on a tensor would end up in checkpoints."""

    def __init__(self) -> None:
        by_id: dict[int, TensorRecord] = {}
        self.by_id = by_id
        self._on_death: Callable[[Any], object] = lambda ref: by_id.pop(ref.key, None)

    def get(self, tensor: Tensor) -> TensorRecord | None:
        return self.by_id.get(id(tensor))

    def of(self, tensor: Tensor, where: CodePosition | None = None) -> TensorRecord:
        record = self.by_id.get(id(tensor))
        if record is None:
            ref = _TensorRef(tensor, self._on_death)
            ref.key = id(tensor)
            record = self.by_id[ref.key] = TensorRecord(ref, where)
        elif record.where is None:  # so that it does not matter which probe met the tensor first
            record.where = where
        return record

    def identify(self, tensor: Tensor, where: CodePosition | None = None) -> Identity:
        node = grad_fn_of(tensor)
        return (self.of(tensor, where), 0) if node is None else (node.metadata, tensor.output_nr)

    def forget(self, tensor: Tensor) -> None:
        record = self.by_id.pop(id(tensor), None)
        if record is not None:
            record.ref = None

    def clear(self) -> None:
        for record in list(self.by_id.values()):
            record.ref = None
        self.by_id.clear()

    def has_history(self, tensor: Tensor) -> bool:
        if not tensor.requires_grad:
            return False
        record = self.by_id.get(id(tensor))
        return record is None or not record.is_untracked_view


def tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and mappings."""
    return iter(tensors_among((value,), depth))


def tensors_among(values: Iterable[object], depth: int = 3) -> list[Tensor]:
    """The same as a list, for a call's arguments."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif not depth or isinstance(value, _SCALARS):
            continue
        elif isinstance(value, (list, tuple)):
            found += tensors_among(value, depth - 1)
        elif isinstance(value, Mapping):
            found += tensors_among(value.values(), depth - 1)
    return found
