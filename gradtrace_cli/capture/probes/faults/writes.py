"""Remembers who wrote to which memory, to name the line behind "modified by an inplace operation"."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.forward import parameters_of
from gradtrace_cli.capture.operations import Role
from gradtrace_cli.capture.probes.faults.build_sites import BuildSites
from gradtrace_cli.capture.records import next_order, tensors_in
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model import operations
from gradtrace_cli.model.evidence import LeafState, Overwrite
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.errors import expected_version
from gradtrace_cli.torch_compat.nodes import overwritten_tensors
from gradtrace_cli.torch_compat.tensors import storage_key, version_of

_MOST_STORAGES = 100_000
_MOST_VERSIONS = 64

_STEP = "the optimizer's step"


class _Write(NamedTuple):
    order: int
    how: str
    where: CodePosition


class Writes(Probe):
    """A probe that logs each write to a tensor's memory, with its line."""

    provides = (Overwrite, LeafState)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # By storage and version, because the tensor that was written is often gone, or another view, by backward.
        self._log: dict[int | None, dict[int, _Write]] = {}

    def before_special(self, call: OperationCall) -> None:
        if call.operation.role is not Role.SET_DATA or not isinstance(call.args[1], Tensor):
            return
        record, where = self.records.of(call.args[0]), call.origin.where
        if call.args[0].dtype != call.args[1].dtype:
            record.cast_at = where
        elif call.args[0].device == call.args[1].device and storage_key(call.args[0]) != storage_key(call.args[1]):
            record.last_write = ("data", where)

    def after_operation(self, call: OperationCall) -> None:
        name, origin = call.operation.name, call.origin
        if call.writes:
            how, where = name, origin.where
            if call.kwargs.get("inplace"):  # that is set where a layer is built, and not where it is called
                sites = self.session.probe(BuildSites)
                built_at = sites.layer_built_at(origin.call.module) if sites and origin.call else None
                how, where = f"{name} with inplace=True", built_at or where
            for output in call.outputs:
                self._wrote(output, how, where)
        elif call.kwargs.get("max_norm") is not None and name in operations.LOOKUPS:
            self._wrote(call.args[1], "embedding with max_norm", origin.where)
        elif call.operation.custom is not None:
            for tensor in tensors_in(call.args, depth=1):
                if version_of(tensor) > max(self._log.get(storage_key(tensor), ()), default=0):
                    self._log_write(tensor, "a custom Function", origin.where)

    def after_step(self, optimizer: Optimizer, where: CodePosition) -> None:
        for parameter in parameters_of(optimizer):
            self._log_write(parameter, _STEP, where)

    def after_backward(self, checked: CheckedCall) -> Iterable[Overwrite]:
        seen = checked.seen
        if seen.error is None or not seen.raised("overwritten") or not checked.nodes_run:
            return []
        node, tensor, write = self._spoiled_node(checked) or (None, None, self._guess(seen.error.text))
        if write is None:
            return [Overwrite(None, None, None, seen.trace.site)]
        return [Overwrite(node, tensor, write.how, write.where.site, by_optimizer=write.how is _STEP)]

    def _wrote(self, tensor: Tensor, how: str, where: CodePosition) -> None:
        self._log_write(tensor, how, where)
        record = self.records.get(tensor)
        if record is not None:
            (record.alias_of or record).last_write = (how, where)

    def _log_write(self, tensor: Tensor, how: str, where: CodePosition) -> None:
        key, version = storage_key(tensor), version_of(tensor)
        versions = self._log.pop(key, {})
        if versions and version <= next(reversed(versions)):  # the address now belongs to another tensor
            versions = {}
        versions[version] = _Write(next_order(), how, where)
        if len(versions) > _MOST_VERSIONS:
            del versions[next(iter(versions))]
        self._log[key] = versions
        if len(self._log) > _MOST_STORAGES:
            self._log = dict(list(self._log.items())[_MOST_STORAGES // 2 :])

    def _spoiled_node(self, checked: CheckedCall) -> tuple[int, int | None, _Write] | None:
        """The node that could not run, the tensor that it saved, and the first write after that."""
        for node in reversed(range(len(checked.nodes_run))):
            if checked.nodes_run[node]:
                continue
            for name, tensor, saved_version in overwritten_tensors(checked.built.graph.nodes[node]):
                for version, write in self._log.get(storage_key(tensor), {}).items():
                    if version > saved_version:
                        return node, _index_of_saved(checked.built.snapshot, node, name, tensor), write
        return None

    def _guess(self, error_text: str) -> _Write | None:
        """If the saved tensor itself cannot be seen: the latest write that brought any to the next version."""
        version = (expected_version(error_text) or 0) + 1
        return max((versions[version] for versions in self._log.values() if version in versions), default=None)


def _index_of_saved(snapshot: Snapshot, node: int, name: str, tensor: Tensor) -> int | None:
    trace, storage = snapshot.trace, storage_key(tensor)
    if name.startswith("result"):
        return trace.outputs[node][0]
    sharing = (index for index, other in snapshot.objects.items() if storage_key(other) == storage)
    inputs = [trace.edges[edge].tensor for edge in trace.inputs[node]]
    alike = [index for index in inputs if trace.tensors[index].shape == tuple(tensor.shape)]
    return next(sharing, alike[0] if len(alike) == 1 else None)
