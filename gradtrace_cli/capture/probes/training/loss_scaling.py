"""Marks the node at which GradScaler scales a loss, so that gradients can be shown unscaled."""

from __future__ import annotations

from typing import Any

import torch

from gradtrace_cli.capture.records import SCALER_KEY, tensors_in
from gradtrace_cli.capture.session import Probe
from gradtrace_cli.torch_compat.tensors import grad_fn_of, modes_disabled


class LossScaling(Probe):
    """The probe that writes GradScaler's factor on the node that multiplies a loss by it."""

    def loss_scaled(self, scaler: torch.amp.GradScaler, loss: Any, scaled: Any) -> None:
        with modes_disabled():
            for node in filter(None, map(grad_fn_of, tensors_in(scaled))):
                node.metadata[SCALER_KEY] = scaler.get_scale()
