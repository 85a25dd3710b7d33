"""Writes whole gradients for `--save`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from gradtrace_cli.model.files import written_whole
from gradtrace_cli.model.replacing import GRADIENTS_MARK
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.torch_compat.tensors import wrapped_tensors


def save_gradients(path: Path, gradients: dict[str, Tensor], remarks: Remarks) -> None:
    stored, storages = {}, set()
    for name, gradient in _plain_parts(gradients, remarks):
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
        save_file(stored, partial, GRADIENTS_MARK)
    remarks.add(f"Saved {len(stored):,} gradient{'s' * (len(stored) != 1)} to {path}.")


def _plain_parts(gradients: dict[str, Tensor], remarks: Remarks) -> Iterator[tuple[str, Tensor]]:
    """A subclass that wraps other tensors has no memory of its own to write."""
    for name, gradient in gradients.items():
        parts = wrapped_tensors(gradient)
        if parts:
            remarks.add(f"A {type(gradient).__name__} was saved as the tensors that it wraps, each under NAME.PART.")
            yield from _plain_parts({f"{name}.{part}": tensor for part, tensor in parts.items()}, remarks)
        else:
            yield name, gradient
