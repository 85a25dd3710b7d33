"""Lists the storages that the graph has saved for backward. It runs no pass, no hook and no checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from gradtrace_cli.capture.live_graph import type_name
from gradtrace_cli.capture.models import join
from gradtrace_cli.capture.probes.adapters.saved_tensors import Reusable
from gradtrace_cli.capture.probes.tracing.storages import Packed, Unpacker, listing_packed
from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.capture.storages import STORAGES_KEY, StorageRecord
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.queries.causes import SavedStorage, State
from gradtrace_cli.torch_compat import saved
from gradtrace_cli.torch_compat.tensors import base_of

_UNSEEN_HOOKS = (
    "{:,} operations saved their tensors through hooks that were set outside the trace, or on one node. "
    "Those are not counted."
)
_SELECTIVE = (
    "The tensors that a selective checkpoint's policy keeps are shown as recomputed, although they take memory."
)


@dataclass
class _Uses:
    """How one storage is saved."""

    first_saver: int
    states: set[State] = field(default_factory=set)
    copies: set[StorageRecord] = field(default_factory=set)  # that hooks keep on its device
    tensors: set[int] = field(default_factory=set)


class SavedMemory:
    """Finds the storages that a live graph has saved for backward, and how each is kept."""

    def __init__(self, snapshot: Snapshot, remarks: Remarks) -> None:
        self._snapshot, self._remarks, self._records = snapshot, remarks, snapshot.storages
        self._uses: dict[StorageRecord, _Uses] = {}
        self._checkpoints: set[object] = set()

    def find(self) -> list[SavedStorage]:
        """In the order in which they were first saved. Parameters are left out."""
        saved.require_saved_memory()
        unseen = 0
        for index, node in enumerate(self._snapshot.graph.nodes):
            if not all(isinstance(hook, Unpacker) for hook in saved.unpack_hooks(node)):
                unseen += 1
                continue
            with listing_packed() as packed:
                self._add_plain(index, saved.unpacked_tensors(node), State.HELD)
                for item in packed:  # the list grows if a checkpoint's inputs are packed in turn
                    self._add_packed(index, item)
        if unseen:
            self._remarks.add(_UNSEEN_HOOKS.format(unseen))
        if self._records.has_selective_checkpoints:
            self._remarks.add(_SELECTIVE)
        parameters, tensors, buffers = self._parameters(), self._tensors_by_storage(), dict(self._buffers())
        return [
            self._describe(record, uses, tensors[record], buffers.get(record))
            for record, uses in self._uses.items()
            if record.bytes and record not in parameters
        ]

    def _note(self, node: int, record: StorageRecord, state: State) -> _Uses:
        uses = self._uses.setdefault(record, _Uses(node))
        uses.states.add(state)
        return uses

    def _add_plain(self, node: int, tensors: Iterable[Tensor], state: State) -> None:
        for tensor in tensors:
            # What is made inside one of torch's functions is seen by no probe, and may have a node all the same.
            found = [self._snapshot.graph.find(one) for one in (tensor, base_of(tensor)) if one is not None]
            for record in self._records.of(tensor):
                self._note(node, record, state).tensors.update(index for index in found if index is not None)

    def _add_packed(self, node: int, packed: Packed) -> None:
        checkpoint = saved.checkpoint_of(packed.pack)
        if checkpoint is not None and checkpoint not in self._checkpoints:
            self._checkpoints.add(checkpoint)
            self._add_plain(node, saved.checkpoint_inputs(checkpoint), State.CHECKPOINT_INPUT)
        kept = [] if checkpoint else [record for t in _tensors_inside(packed.value) for record in self._records.of(t)]
        for record in packed.given:
            copies = {copy for copy in kept if copy.device == record.device}
            if checkpoint is not None:
                state = State.RECOMPUTED
            elif not copies or saved.moves_to_cpu(packed.pack):
                state = State.OFFLOADED
            else:
                state = State.HELD if record in copies else State.PACKED
            self._note(node, record, state).copies.update({record} if record in copies else copies)

    def _describe(self, record: StorageRecord, uses: _Uses, tensors: set[int], buffer: str | None) -> SavedStorage:
        trace = self._snapshot.trace
        state = next(state for state in State if state in uses.states)
        is_held = state in (State.HELD, State.CHECKPOINT_INPUT)
        size = sum(copy.bytes for copy in uses.copies | ({record} if is_held else set()))
        tensors = tensors | uses.tensors
        makers = [node for tensor in tensors if (node := trace.tensors[tensor].node) is not None]
        node = min(makers, default=uses.first_saver)
        site, module = trace.nodes[node].site, trace.module_of(node)
        if record.site is not None and record.site is not site:
            owner = record.module() if record.module else None
            site, module = record.site, None if owner is None else self._snapshot.models.path_of(owner)
        if buffer is not None:
            module = buffer.rpartition(".")[0]
        spared = max(0, record.bytes - size)
        shape = None if record.shape is None else tuple(record.shape)
        types = shape, type_name(record.dtype), type_name(record.device)
        return SavedStorage(size, spared, state, node, sorted(tensors), buffer, site, module, *types)

    def _parameters(self) -> set[StorageRecord]:
        snapshot = self._snapshot
        listed = [parameter.tensor for parameter in snapshot.models.parameters]
        loose = [tensor for tensor in snapshot.objects.values() if isinstance(tensor, nn.Parameter)]
        return {record for tensor in (*listed, *loose) for record in self._records.of(tensor)}

    def _buffers(self) -> Iterator[tuple[StorageRecord, str]]:
        for path, module in self._snapshot.models.modules.items():
            for name, buffer in nn.Module.named_buffers(module, recurse=False):
                yield from ((record, join(path, name)) for record in self._records.of(buffer))

    def _tensors_by_storage(self) -> dict[StorageRecord, set[int]]:
        graph, found = self._snapshot.graph, defaultdict(set)
        for node, first in zip(graph.nodes, graph.first_tensor, strict=True):
            for slot, record in node.metadata.get(STORAGES_KEY, ()):
                found[record].add(first + slot)
        for index, tensor in self._snapshot.objects.items():
            for record in self._records.of(tensor):
                found[record].add(index)
        return found


def _tensors_inside(value: object) -> Iterator[Tensor]:
    """A hook may return a tensor, a container of some, or an object of its own that holds them."""
    value = value.packed if isinstance(value, Reusable) else value
    return tensors_in([value, getattr(value, "__dict__", None)])
