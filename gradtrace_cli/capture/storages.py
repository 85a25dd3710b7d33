"""What is remembered about each block of memory that holds tensors, without keeping it alive."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from torch import Tensor, UntypedStorage, nn

from gradtrace_cli.capture.live_graph import type_name
from gradtrace_cli.model.trace import Shape, Site
from gradtrace_cli.torch_compat.saved import storages_of

STORAGES_KEY = "gradtrace.storages"  # in a node's metadata: the output number and the record of each that it fills


@dataclass(slots=True, eq=False)
class StorageRecord:
    """The type is that of the first tensor that was seen in it, and the place is that of the first operation."""

    bytes: int
    shape: Shape | None
    dtype: str
    device: str
    site: Site | None = None
    module: weakref.ref[nn.Module] | None = None


class StorageRecords:
    def __init__(self) -> None:
        self.followed = False  # the probe that fills it is installed
        self.has_selective_checkpoints = False
        self._records: weakref.WeakKeyDictionary[UntypedStorage, StorageRecord] = weakref.WeakKeyDictionary()

    def of(self, tensor: Tensor) -> list[StorageRecord]:
        found = []
        for storage, part in storages_of(tensor):
            record = self._records.get(storage)
            if record is None:
                shape = None if part.is_nested else tuple(part.shape)
                record = self._records[storage] = StorageRecord(0, shape, type_name(part.dtype), type_name(part.device))
            record.bytes = storage.nbytes()  # it can be resized
            found.append(record)
        return found
