"""What is remembered about tensors and nodes during a run, without keeping either alive."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from gradtrace_cli.model.evidence import NonFinite
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.stamps import ORIGIN_KEY
from gradtrace_cli.torch_compat.tensors import dereference

# A node's `metadata`. Holding it identifies the node, and does not hold the node or its saved tensors.
NodeMetadata = dict[Any, Any]

INDEX_KEY = "gradtrace.index"
NAMES_KEY = "gradtrace.names"
HOOKED_KEY = "gradtrace.hooked"
HISTORY_KEY = "gradtrace.history"
PASSED_KEY = "gradtrace.passed"
SCALER_KEY = "gradtrace.scaler"

next_order = itertools.count(1).__next__  # orders events, and numbers tensors


class ModuleCall:
    __slots__ = ("inner", "module", "order", "parent", "where")

    def __init__(
        self, module: nn.Module, parent: ModuleCall | None, where: CodePosition, inner: tuple[str, str] | None = None
    ) -> None:
        self.module = module
        self.inner = inner  # path and class of a submodule that an exported program remembers but does not hold
        self.parent = parent
        self.where = where
        self.order = next_order()


class Origin(list[str]):
    """One call of an operation, shared by the nodes that it makes.

    It is a list because anomaly mode takes it for a formatted stack. That stays empty unless the user has that
    mode on as well.
    """

    __slots__ = ("added", "call", "cuts", "poison", "step", "where")

    def __init__(self, where: CodePosition, call: ModuleCall | None, step: int = 0) -> None:
        self.where = where
        self.step = step  # how many backward calls came before
        self.call = call
        self.cuts = 0  # a bit for each cut that a constant operand came through
        self.added = 0
        self.poison: NonFinite | None = None


def origin_of(marks: NodeMetadata) -> Origin | None:
    origin = marks.get(ORIGIN_KEY)
    return origin if isinstance(origin, Origin) else None


class TensorRecord:
    """About one tensor object."""

    __slots__ = (
        "alias_of", "bit", "cuts", "frozen_at", "frozen_by_default", "hollow",
        "key", "loaded", "poison", "ref", "where", "written_at",
    )  # fmt: skip

    def __init__(self, ref: weakref.ref[Tensor] | None, where: CodePosition | None) -> None:
        self.ref = ref
        self.key = next_order()
        self.where = where
        self.bit = 0  # its place in sets of leaves, given when first needed
        self.cuts = 0
        self.hollow = False  # a view made without grad mode: it claims requires_grad and has no history
        self.alias_of: TensorRecord | None = None  # the tensor whose `.data` or `.detach()` this is
        self.poison: NonFinite | None = None
        self.frozen_at: CodePosition | None = None
        self.frozen_by_default = False
        self.loaded = False
        self.written_at: CodePosition | None = None

    @property
    def tensor(self) -> Tensor | None:
        return dereference(self.ref) if self.ref else None


class TensorRecords:
    """Keyed by identity. An attribute on the tensor would end up in the user's checkpoints."""

    def __init__(self) -> None:
        self.by_id: dict[int, TensorRecord] = {}

    def get(self, tensor: Tensor) -> TensorRecord | None:
        return self.by_id.get(id(tensor))

    def of(self, tensor: Tensor, where: CodePosition | None = None) -> TensorRecord:
        key, by_id = id(tensor), self.by_id
        record = by_id.get(key)
        if record is None:
            record = by_id[key] = TensorRecord(weakref.ref(tensor, lambda _: by_id.pop(key, None)), where)
        return record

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
        return record is None or not record.hollow


def tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            if isinstance(item, Tensor):
                yield item
            elif not isinstance(item, (int, float, str)):
                yield from tensors_in(item, depth - 1)
