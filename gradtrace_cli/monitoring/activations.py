"""Samples the size of each module's output, and its dead units, in one forward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from gradtrace_cli.capture.records import tensors_in
from gradtrace_cli.model.history import Activity
from gradtrace_cli.model.operations import operation_of
from gradtrace_cli.monitoring.graphs import nodes_behind
from gradtrace_cli.monitoring.naming import Naming
from gradtrace_cli.numerics.gauge import Gauge, Numbers
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.numerics.units import CHANNELS_FIRST, highest_by_unit
from gradtrace_cli.torch_compat.nodes import grad_fn_name
from gradtrace_cli.torch_compat.tensors import AutogradNode, Root, grad_fn_of, in_backward, is_transforming
from gradtrace_cli.torch_compat.training import has_dispatch_mode

STEPS_APART = 50

_MODULE_KEY = "gradtrace.watch.module"


@dataclass
class ActivityReading:
    """What one forward pass showed of each module. Its numbers are there once the gauge has fetched them."""

    norms: dict[str, tuple[Numbers, int]] = field(default_factory=dict)  # with the number of values
    dead: dict[str, Numbers] = field(default_factory=dict)

    def at(self, step: int) -> Activity:
        rms = {path: norm[0] / math.sqrt(size) for path, (norm, size) in self.norms.items()}
        return Activity(step, rms, {path: fraction[0] for path, fraction in self.dead.items()})


class ActivitySampler:
    """A hook on all modules, from its making until `finish`, that measures the first output of each."""

    def __init__(self, naming: Naming, gauge: Gauge, safely: Callable[..., object]) -> None:
        self._naming, self._gauge, self._safely = naming, gauge, safely
        self._reading = ActivityReading()
        self._silent: dict[str, Numbers] = {}  # of every layer, as it is not yet known which ones a ReLU follows
        self.hook = register_module_forward_hook(self._after_forward)

    def _after_forward(self, module: nn.Module, _: object, output: object) -> None:
        # In an evaluation the sizes differ. A dispatch mode, as in selective checkpointing, counts operations.
        if not is_transforming() and torch.is_grad_enabled() and not in_backward() and not has_dispatch_mode():
            self._safely(self._see, module, output)

    def _see(self, module: nn.Module, output: object) -> None:
        path = self._naming.path_of(module)
        tensor = next(iter(tensors_in(output)), None)
        if not path or path in self._reading.norms or tensor is None:
            return
        if not (tensor.is_floating_point() and is_plain(tensor) and tensor.numel()):
            return
        self._reading.norms[path] = self._gauge.norms([tensor]), tensor.numel()
        node = grad_fn_of(tensor)
        if node is not None and tensor.dim() > 1 and node.metadata.setdefault(_MODULE_KEY, path) == path:
            highest = highest_by_unit(tensor, _has_channels_first(node))
            self._silent[path] = self._gauge.value((highest <= 0).float().mean())

    def finish(self, roots: Sequence[Root]) -> ActivityReading:
        """A ReLU that is a function and not a module is put down to the layer before it."""
        self.hook.remove()
        for node in nodes_behind(roots):
            if _operation(node) == "relu":
                layer = node if _MODULE_KEY in node.metadata else node.next_functions[0][0]
                if layer is not None and (path := layer.metadata.get(_MODULE_KEY)) in self._silent:
                    self._reading.dead[path] = self._silent[path]
        return self._reading


def _operation(node: AutogradNode) -> str:
    return operation_of(grad_fn_name(node))


def _has_channels_first(node: AutogradNode) -> bool:
    while node is not None and _operation(node) in ("relu", "add"):
        node = node.next_functions[0][0]
    return node is not None and _operation(node) in CHANNELS_FIRST
