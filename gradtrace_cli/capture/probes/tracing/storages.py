"""Notes where each storage was made, and what saved-tensor hooks were given, for `memory`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtrace_cli.capture.events import OperationCall
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.capture.storages import STORAGES_KEY, StorageRecord
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.saved import Hook, on_selective_checkpoint, replace_saved_tensor_hooks
from gradtrace_cli.torch_compat.tensors import grad_fn_of, in_backward, is_transforming, modes_disabled


@dataclass(slots=True)
class Packed:
    """What a pack hook returned, with what it was given."""

    value: object
    given: list[StorageRecord]
    pack: Hook


_listed: ContextVar[list[Packed] | None] = ContextVar("listed", default=None)


@contextmanager
def listing_packed() -> Iterator[list[Packed]]:
    """Inside, unpacking a tensor runs no hook, and so no checkpoint. It lists it here and gives an empty tensor."""
    listed: list[Packed] = []
    token = _listed.set(listed)
    try:
        yield listed
    finally:
        _listed.reset(token)


@dataclass(slots=True)
class Unpacker:
    """An unpack hook that runs the script's own, or inside `listing_packed` only lists what it is given."""

    hook: Hook

    def __call__(self, packed: Packed) -> Tensor:
        listed = _listed.get()
        if listed is None:
            return self.hook(packed.value)  # type: ignore[no-any-return]
        listed.append(packed)
        return torch.empty(0)


class Storages(Probe):
    """A probe that follows each storage from the operation that made it to the hooks that save it."""

    def install(self, patches: Patches) -> None:
        self._storages = storages = self.forward.storages
        storages.followed = True
        replace_saved_tensor_hooks(patches, self._noting)
        on_selective_checkpoint(patches, lambda: setattr(storages, "has_selective_checkpoints", True))

    def after_operation(self, call: OperationCall) -> None:
        origin = call.origin
        for output in call.outputs:
            records, node = self._storages.of(output), grad_fn_of(output)
            for record in records:
                if record.site is None:
                    record.site = origin.where.site
                    record.module = None if origin.call is None else weakref.ref(origin.call.module)
                if node is not None:
                    node.metadata.setdefault(STORAGES_KEY, []).append((output.output_nr, record))

    def _noting(self, pack: Hook, unpack: Hook) -> tuple[Hook, Hook]:
        if in_backward() or is_transforming():
            return pack, unpack
        storages = self._storages  # the hooks may outlive the session, and must not hold it

        def noting_pack(tensor: Tensor) -> Packed:
            with modes_disabled():
                given = storages.of(tensor)
            return Packed(pack(tensor), given, pack)

        return noting_pack, Unpacker(unpack)
