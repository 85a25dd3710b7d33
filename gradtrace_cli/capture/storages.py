"""What is remembered about each block of memory that holds tensors, without keeping it alive."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage, nn

from gradtrace_cli.model.trace import Shape, Site
from gradtrace_cli.torch_compat.saved import storages_of

STORAGES_KEY = "gradtrace.storages"  # in a node's metadata: the output number and the record of each that it fills


@dataclass(slots=True, eq=False)
class StorageRecord:
    """One block of memory, with the type of the first tensor seen in it and the place of the first operation."""

    bytes: int
    shape: Shape | None
    dtype: torch.dtype
    device: torch.device
    site: Site | None = None
    module: weakref.ref[nn.Module] | None = None


class StorageRecords:
    """The table of the records of all storages that have been seen."""

    def __init__(self) -> None:
        self.followed = False  # the probe that fills it is installed
        self.has_selective_checkpoints = False
        # By id. A dead storage's entry stays until its id is used again, which is soon, and costs less than a callback.
        self._records: dict[int, tuple[weakref.ref[UntypedStorage], StorageRecord]] = {}

    def of(self, tensor: Tensor) -> list[StorageRecord]:
        found = []
        for storage, part in storages_of(tensor):
            known = self._records.get(id(storage))
            if known is not None and known[0]() is storage:
                record = known[1]
            else:
                record = StorageRecord(0, None if part.is_nested else part.shape, part.dtype, part.device)
                self._records[id(storage)] = (weakref.ref(storage), record)
            record.bytes = storage.nbytes()  # it can be resized
            found.append(record)
        return found
