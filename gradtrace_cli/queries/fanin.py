"""Where gradients are summed, and what each branch brings before the sum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Grad, Trace, size_of
from gradtrace_cli.names.spelling import occurrences
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor, describe_use, label_of
from gradtrace_cli.queries.common.picking import single_names
from gradtrace_cli.queries.common.terms import TermsAhead
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, Joined, Rows
from gradtrace_cli.queries.question import Answer, Flag, Question, Save

_TOP = Flag("--top", "N", "Show only the N most notable tensors at which gradients are summed. Default: 4.", least=1)


@dataclass
class JunctionBranch:
    """One use of a tensor, with the gradient that it brings to the sum."""

    step: Flat[TensorInfo]
    grad: Grad | None
    share: float | None
    cosine: float | None  # with the junction's total
    terms: Annotated[Sequence[str], Joined("; ")] = ()  # those of the loss that it leads to


@dataclass
class Junction:
    """A tensor at which the gradients of several uses are summed."""

    step: Flat[TensorInfo]
    name: str
    total: Grad | None
    cancellation: float | None
    adjustment: Grad | None  # what a hook on the tensor changed after the sum
    branches: list[JunctionBranch]
    is_root: Hidden[bool] = False  # backward also starts here


class BranchLine(NamedTuple):
    """A line of the CSV: one branch, after the facts of its junction."""

    junction: str
    total_norm: float | None
    cancellation: float | None
    branch: Flat[JunctionBranch]


@dataclass
class Fanin(Answer):
    """The answer of `fanin`."""

    junctions: list[Junction]
    chosen: Hidden[bool]  # the user said which, or how many
    left_out: Hidden[int]
    term_count: Hidden[int] = 1

    columns = (
        "junction", "total_norm", "cancellation",
        "label", "name", "op", "module", "file", "line", "norm", "value", "share", "cosine", "terms",
    )  # fmt: skip

    @property
    def rows(self) -> CsvOnly[Rows[list[BranchLine]]]:
        return [
            BranchLine(junction.name, junction.total.norm if junction.total else None, junction.cancellation, branch)
            for junction in self.junctions
            for branch in junction.branches
        ]


@dataclass
class FaninQuestion(Question[Fanin]):
    """Show what each branch brings before gradients are summed."""

    at: Annotated[list[str] | None, Flag("--at", "NAME", "Only this tensor.")] = None
    top: Annotated[int | None, _TOP] = None
    save: Save = None

    @property
    def sources(self) -> Sequence[str]:
        return single_names(self.at)

    def answer(self, inquiry: Inquiry) -> Fanin:
        trace = inquiry.trace
        named = [tensor for name in self.at or () for tensor in _named_junctions(inquiry, name)]
        tensors = named or [tensor for tensor, uses in enumerate(trace.uses) if len(uses) > 1]
        if self.save:
            _measure_and_save(inquiry, self.save, tensors)
        else:
            inquiry.measure(all_cosines=True)
        if not named:
            tensors.sort(key=lambda tensor: -interest(trace, tensor))
        ahead = TermsAhead(trace)
        junctions = [describe_junction(trace, tensor, ahead) for tensor in tensors[: self.top]]
        left_out = len(tensors) - len(junctions)
        return Fanin(trace, inquiry.remarks, junctions, bool(named or self.top), left_out, len(ahead.terms))


def _measure_and_save(inquiry: Inquiry, path: Path, tensors: list[int]) -> None:
    trace = inquiry.trace
    edges = sorted({edge for tensor in tensors for edge in trace.uses[tensor]})
    wholes = inquiry.measure(set(tensors), set(edges), all_cosines=True)
    totals = {label_of(trace, tensor): wholes.tensors.get(tensor) for tensor in tensors}
    labels = [f"{label_of(trace, trace.edges[edge].tensor)} via {describe_use(trace, edge).label}" for edge in edges]
    branches = {
        label if number == 1 else f"{label} ({number})": wholes.edges.get(edge)
        for edge, label, number in zip(edges, labels, occurrences(labels), strict=True)
    }
    inquiry.save(path, {**totals, **branches})


def _named_junctions(inquiry: Inquiry, name: str) -> list[int]:
    if name.endswith("#*") or inquiry.resolver.is_pattern(name):
        return inquiry.resolver.tensors(name)
    trace, tensor = inquiry.trace, inquiry.whole_source(name, "--at")
    if not trace.uses[tensor] and tensor not in trace.roots:
        raise GradtraceError(f"No gradient is summed at {name}. {describe_absence(trace, tensor, name)}")
    return [tensor]


def describe_junction(trace: Trace, tensor: int, ahead: TermsAhead | None = None) -> Junction:
    found = trace.tensors[tensor]
    branches = []
    for edge in trace.uses[tensor]:
        numbers = trace.edges[edge].grad, trace.share_of(edge), trace.cosine_of(edge)
        branches.append(JunctionBranch(describe_use(trace, edge), *numbers, ahead.of(edge) if ahead else ()))
    branches.sort(key=lambda branch: -size_of(branch.grad))
    info = describe_tensor(trace, tensor)
    is_root = tensor in trace.roots
    return Junction(info, info.label, found.grad, cancellation(trace, tensor), found.adjustment, branches, is_root)


def _norms(trace: Trace, tensor: int) -> tuple[float, list[float]]:
    found = trace.tensors[tensor]
    summed = found.summed or found.grad
    grads = [trace.edges[edge].grad for edge in trace.uses[tensor]]
    return (summed.norm if summed else 0.0), [grad.norm for grad in grads if grad is not None]


def cancellation(trace: Trace, tensor: int) -> float | None:
    """1 - ‖Σg‖ / Σ‖g‖: 0 when the branches agree, 1 when nothing is left."""
    if tensor in trace.roots:  # the sum also holds the gradient that backward was started with
        return None
    summed, norms = _norms(trace, tensor)
    gross = sum(norms)
    return max(0.0, 1 - summed / gross) if gross > 0 and math.isfinite(gross) and math.isfinite(summed) else None


def interest(trace: Trace, tensor: int) -> float:
    """Ranks NaNs first, then opposed branches at the user's variables, then shared parameters, then the rest."""
    summed, norms = _norms(trace, tensor)
    if not all(map(math.isfinite, norms)):
        return 10.0
    if not any(norms):
        return -1.0
    # Unrelated branches are nearly orthogonal, so some cancelling is normal. Only what goes beyond that is a fight.
    fight = max(0.0, 1 - (summed / math.hypot(*norms)) ** 2)
    found = trace.tensors[tensor]
    score = fight + 0.25 * (cancellation(trace, tensor) or 0.0)
    if found.facts is not None and found.facts.parameter:
        return score + 1.4  # just above the highest score of a tensor that is not a variable
    if found.name is None:
        return score
    is_variable = "#" not in found.name and found.name not in trace.names.modules
    return score + (0.25 + 1.5 * fight if is_variable else 0.1)
