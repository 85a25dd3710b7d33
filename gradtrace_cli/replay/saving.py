"""Writes whole gradients for `--save`."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from gradtrace_cli.model.files import written_whole
from gradtrace_cli.model.reporting import Remarks


def save_gradients(path: Path, gradients: dict[str, Tensor], remarks: Remarks) -> None:
    stored, storages = {}, set()
    for name, gradient in gradients.items():
        gradient = gradient.detach().cpu()
        if gradient.layout is not torch.strided:
            remarks.add("Sparse gradients were saved as dense tensors.")
            gradient = gradient.to_dense()
        if gradient.is_complex():
            remarks.add("Complex gradients were saved with their real and imaginary parts as a last dimension of 2.")
            gradient = torch.view_as_real(gradient.resolve_conj())
        # The format refuses two names for one piece of memory.
        gradient = gradient.contiguous()
        stored[name] = gradient.clone() if gradient.data_ptr() in storages else gradient
        storages.add(gradient.data_ptr())
    with written_whole(path) as partial:
        save_file(stored, partial)
    remarks.add(f"Saved {len(stored):,} gradient{'s' * (len(stored) != 1)} to {path}.")
