"""Remembers who wrote to which memory, to name the line behind "modified by an inplace operation"."""

from __future__ import annotations

from torch import Tensor

from gradtrace_cli.capture.records import next_order
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.tensors import storage_key, version_of

_MOST_STORAGES = 100_000
_MOST_VERSIONS = 64

Write = tuple[int, str, CodePosition]  # when, how and where


class Writes:
    def __init__(self) -> None:
        # By storage, because the tensor that was written is often gone, or another view, by the time of backward.
        self._log: dict[int | None, dict[int, Write]] = {}

    def record(self, tensor: Tensor, how: str, where: CodePosition) -> None:
        key, version = storage_key(tensor), version_of(tensor)
        versions = self._log.pop(key, {})
        if versions and version <= next(reversed(versions)):  # the address now belongs to another tensor
            versions = {}
        versions[version] = (next_order(), how, where)
        if len(versions) > _MOST_VERSIONS:
            del versions[next(iter(versions))]
        self._log[key] = versions
        if len(self._log) > _MOST_STORAGES:
            self._log = dict(list(self._log.items())[_MOST_STORAGES // 2 :])

    def first_after(self, tensor: Tensor, saved_version: int) -> Write | None:
        versions = self._log.get(storage_key(tensor), {})
        return next((write for version, write in versions.items() if version > saved_version), None)

    def latest_to_reach(self, version: int) -> Write | None:
        """A guess, for when the saved tensor itself cannot be seen."""
        return max((versions[version] for versions in self._log.values() if version in versions), default=None)
