"""Which leaves the loss depends on, and which parameters it misses."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Tensor, Trace
from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.queries.common.absence import Absence, explain_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.common.listing import Arrangement, Entry, Listing, ModuleGroup
from gradtrace_cli.queries.common.picking import pick_parameters
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, Rows, UnlessNone
from gradtrace_cli.queries.question import Answer, Flag, Question, Save

_COLUMNS = ("name", "reached", "shape", "dtype", "device", "norm", "value", "reason", "file", "line")


@dataclass(kw_only=True)
class Leaf(Entry):
    """A leaf that the loss depends on, with its gradient."""

    step: Flat[TensorInfo]
    dtype: str
    device: str
    reached: CsvOnly[bool] = True


@dataclass
class Unreached:
    """A parameter that the loss does not depend on, with the reason."""

    name: str
    absence: Flat[Absence]
    reached: CsvOnly[bool] = False


@dataclass
class Leaves(Answer):
    """The answer of `leaves`."""

    leaves: list[Leaf]
    unreached: list[Unreached]
    groups: UnlessNone[list[ModuleGroup] | None]
    listing: Hidden[Listing[Leaf]]
    left_out: Hidden[int]  # how many leaves --of did not pick

    @property
    def rows(self) -> CsvOnly[Rows[Sequence[Entry | Unreached]]]:
        return [*self.leaves, *self.unreached] if self.groups is None else self.groups

    @property
    def columns(self) -> list[str]:
        return self.listing.columns(_COLUMNS)


@dataclass
class LeavesQuestion(Arrangement, Question[Leaves]):
    """List the loss's leaves, and the parameters it misses."""

    save: Save = None
    of: Annotated[
        list[str] | None, Flag("--of", "NAME", "Only this leaf, a module's, or those of a glob such as '*.mlp'.")
    ] = None
    one_pass = True

    def answer(self, inquiry: Inquiry) -> Leaves:
        trace = inquiry.trace
        inquiry.reads_only_leaves = True
        wholes = inquiry.measure(self._chosen(inquiry)[0] if self.save else ()).tensors
        found, missed = self._chosen(inquiry)  # a backward call inside the pass may have reached more leaves
        if self.save:
            inquiry.save(self.save, {trace.name_of(index): wholes[index] for index in found if index in wholes})
        unreached = [Unreached(trace.name_of(index), explain_absence(trace, index)) for index in missed]
        leaves = [_leaf(trace, index, self.weight_norm(inquiry, Selection(index))) for index in found]
        listing = self.arrange(inquiry, leaves)
        left_out = len(trace.leaves) - len(found)
        return Leaves(trace, inquiry.remarks, listing.entries, unreached, listing.groups, listing, left_out)

    def _chosen(self, inquiry: Inquiry) -> tuple[list[int], list[int]]:
        """The leaves to list that the loss reaches, and those that it misses."""
        trace = inquiry.trace
        # Inputs first, then parameters as their model lists them.
        position = {tensor: at for at, tensor in enumerate(dict.fromkeys(trace.names.parameters.values()))}
        found = sorted(trace.leaves, key=lambda tensor: position.get(tensor, -1))
        missed = [index for index, tensor in enumerate(trace.tensors) if _is_missed(tensor)]
        if not self.of:
            return found, missed
        picked = _picked(inquiry, self.of, {*found, *missed})
        return [index for index in found if index in picked], [index for index in missed if index in picked]


def _picked(inquiry: Inquiry, names: Sequence[str], leaves: set[int]) -> set[int]:
    picked = set()
    for name in names:
        found = leaves.intersection(pick_parameters(inquiry, [name]))
        if not found or inquiry.indexed:
            raise GradtraceError(
                f"'{name}' names no whole parameter, and no whole leaf that requires grad. "
                f"`gradtrace grads --of {shlex.quote(name)}` gives the gradient of any tensor."
            )
        picked |= found
    return picked


def _leaf(trace: Trace, index: int, weight_norm: float | None) -> Leaf:
    tensor, step = trace.tensors[index], describe_tensor(trace, index)
    return Leaf(
        name=trace.name_of(index),
        shape=tensor.shape,
        grad=tensor.grad,
        module=step.module,
        weight_norm=weight_norm,
        step=step,
        dtype=tensor.dtype,
        device=tensor.device,
    )


def _is_missed(tensor: Tensor) -> bool:
    if tensor.node is not None or not tensor.name or tensor.facts is None:
        return False
    return tensor.facts.parameter or (tensor.facts.requires_grad and tensor.facts.is_leaf)
