"""Marks the node at which GradScaler scales a loss, so that gradients can be shown unscaled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradtrace_cli.capture.records import SCALER_KEY, tensors_in
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import grad_fn_of, modes_disabled


class LossScaling(Probe):
    def install(self, patches: Patches) -> None:
        patches.wrap(torch.amp.GradScaler, "scale", _scale)


def _scale(original: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if scaler.is_enabled():
        with modes_disabled():
            for node in filter(None, map(grad_fn_of, tensors_in(scaled))):
                node.metadata[SCALER_KEY] = scaler.get_scale()
    return scaled
