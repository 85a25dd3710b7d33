"""Which leaves the loss depends on, and which parameters it misses."""

from __future__ import annotations

from dataclasses import dataclass

from gradtrace_cli.model.trace import Grad, Tensor, Trace
from gradtrace_cli.queries.common.absence import Absence, explain_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.question import Answer, Question, Save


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
class Leaves(Answer):
    leaves: list[Leaf]
    unreached: list[Unreached]


@dataclass
class LeavesQuestion(Question[Leaves]):
    """List the loss's leaves, and the parameters it misses."""

    save: Save = None
    one_pass = True

    def answer(self, inquiry: Inquiry) -> Leaves:
        trace = inquiry.trace
        wholes = inquiry.measure(set(trace.leaves) if self.save else ())
        # Inputs first, then parameters as their model lists them.
        position = {tensor: at for at, tensor in enumerate(dict.fromkeys(trace.names.parameters.values()))}
        found = sorted(trace.leaves, key=lambda tensor: position.get(tensor, -1))
        if self.save:
            inquiry.save(self.save, {trace.name_of(tensor): wholes.tensors.get(tensor) for tensor in found})
        missed = [index for index, tensor in enumerate(trace.tensors) if _is_missed(tensor)]
        unreached = [Unreached(trace.name_of(index), explain_absence(trace, index)) for index in missed]
        return Leaves(trace, inquiry.remarks, [_leaf(trace, index) for index in found], unreached)


def _leaf(trace: Trace, index: int) -> Leaf:
    tensor = trace.tensors[index]
    return Leaf(trace.name_of(index), describe_tensor(trace, index), tensor.dtype, tensor.device, tensor.grad)


def _is_missed(tensor: Tensor) -> bool:
    if tensor.node is not None or not tensor.name or tensor.facts is None:
        return False
    return tensor.facts.parameter or (tensor.facts.requires_grad and tensor.facts.is_leaf)
