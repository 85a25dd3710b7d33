"""Which leaves the loss depends on, and which parameters it misses."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gradtrace_cli.model.trace import Grad, Trace
from gradtrace_cli.queries.common.absence import Absence, explain_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.subject import Subject


@dataclass
class Leaf:
    name: str
    step: TensorInfo
    dtype: str
    device: str
    grad: Grad | None


@dataclass
class Unreached:
    name: str
    absence: Absence


@dataclass
class Leaves:
    trace: Trace
    leaves: list[Leaf]
    unreached: list[Unreached]


def find_leaves(subject: Subject, save: Path | None = None) -> Leaves:
    trace = subject.trace
    subject.record(tensors=set(trace.leaves) if save else ())
    # Inputs first, then parameters as their model lists them.
    position = {tensor: at for at, tensor in reversed(list(enumerate(trace.names.parameters.values())))}
    found = sorted(trace.leaves, key=lambda tensor: position.get(tensor, -1))
    if save:
        subject.save(save, {trace.name_of(tensor): tensor for tensor in found}, {})
    leaves = [
        Leaf(trace.name_of(index), describe_tensor(trace, index), tensor.dtype, tensor.device, tensor.grad)
        for index, tensor in ((index, trace.tensors[index]) for index in found)
    ]
    missed = [
        index
        for index, tensor in enumerate(trace.tensors)
        if tensor.node is None and tensor.name and tensor.facts
        if tensor.facts.parameter or (tensor.facts.requires_grad and tensor.facts.is_leaf)
    ]
    return Leaves(trace, leaves, [Unreached(trace.name_of(index), explain_absence(trace, index)) for index in missed])
