"""Lets a graph be run more than once although its saved tensors can be unpacked only once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtrace_cli.capture.session import Probe
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import is_graph_kept


@dataclass(slots=True)
class Reusable:
    """What a pack hook returned, with the tensor that was unpacked from it while the graph is kept."""

    packed: object
    unpacked: Tensor | None = None


class SavedTensors(Probe):
    """A probe that keeps what the script's hooks unpack, since an offloading hook may give it only once."""

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.autograd.graph.saved_tensors_hooks, "__init__", self._init)

    def _init(
        self,
        original: Callable[..., None],
        hooks: object,
        pack_hook: Callable[..., Any],
        unpack_hook: Callable[..., Any],
    ) -> None:
        if str(getattr(unpack_hook, "__module__", None)).startswith("torch."):  # those can be asked again
            return original(hooks, pack_hook, unpack_hook)

        def unpack(saved: Reusable) -> Tensor:
            tensor = unpack_hook(saved.packed) if saved.unpacked is None else saved.unpacked
            saved.unpacked = tensor if is_graph_kept() else None
            return tensor

        self.forward.remarks.add("What the script's saved-tensor hooks unpack stays in memory while the graph is kept.")
        return original(hooks, lambda tensor: Reusable(pack_hook(tensor)), unpack)
