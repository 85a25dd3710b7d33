"""The gradient of any named tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Grad, Trace
from gradtrace_cli.names.indexing import Selection, checked_axis
from gradtrace_cli.names.naming import every_name
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.common.listing import Arrangement, Entry, Listing, ModuleGroup, Stats
from gradtrace_cli.queries.common.picking import pick_many, single_names
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.picked import Pick, Picked
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, Rows, UnlessNone
from gradtrace_cli.queries.question import Answer, Flag, Question, Save

_MOST_EXPLAINED = 20
_COLUMNS = ("name", "op", "module", "shape", "norm", "value", "file", "line")
_ALONG_COLUMNS = ("name", "position", "norm", "op", "module", "shape", "file", "line")


class Profile(NamedTuple):
    """A gradient's norm at each position of an axis. Both are None if there is no gradient, or no such axis."""

    along: list[float] | None
    positions: Sequence[int] | None


@dataclass(kw_only=True)
class NamedGrad(Entry):
    """A named tensor with its gradient."""

    step: Flat[TensorInfo]
    grad: Grad | None
    aliases: list[str]
    why_not: Hidden[str | None] = None
    with_profile: Hidden[bool] = False  # --along was given
    along: Hidden[list[float] | None] = None  # a norm for each of `positions`
    positions: Hidden[Sequence[int]] = ()

    @property
    def profile(self) -> UnlessNone[Flat[Profile | None]]:
        if not self.with_profile:
            return None
        return Profile(self.along, None if self.along is None else self.positions)


class PositionLine(NamedTuple):
    """A line of the CSV under --along: one position of one tensor."""

    step: Flat[TensorInfo]
    position: int
    norm: float
    stats: Flat[Stats | None]


@dataclass
class Grads(Answer):
    """The answer of `grads`."""

    tensors: list[NamedGrad]
    groups: UnlessNone[list[ModuleGroup] | None]
    listing: Hidden[Listing[NamedGrad]]
    chosen: Hidden[bool]  # the user named the tensors
    axis: Hidden[int | None]

    @property
    def rows(self) -> CsvOnly[Rows[Sequence[Entry | PositionLine]]]:
        if self.axis is None:
            return self.tensors if self.groups is None else self.groups
        return [
            PositionLine(row.step, position, norm, row.stats)
            for row in self.tensors
            for position, norm in zip(row.positions, row.along or (), strict=True)
        ]

    @property
    def columns(self) -> list[str]:
        return self.listing.columns(_COLUMNS if self.axis is None else _ALONG_COLUMNS)


@dataclass
class GradsQuestion(Arrangement, Question[Grads]):
    """Show any intermediate's gradient. Bare, list every name."""

    of: Annotated[list[str] | None, Flag("--of", "NAME", "Only this tensor, or a glob such as '*.mlp'.")] = None
    save: Save = None
    along: Annotated[int | None, Flag("--along", "AXIS", "One norm for each position of this axis.")] = None
    one_pass = True

    def __post_init__(self) -> None:
        if self.along is not None and self.depth is not None:
            raise GradtraceError("--along looks inside each tensor, and --depth puts tensors together. Choose one.")

    @property
    def sources(self) -> Sequence[str]:
        return single_names(self.of)

    def answer(self, inquiry: Inquiry) -> Grads:
        trace = inquiry.trace
        picks = self._picks(inquiry)
        found = inquiry.gradients(picks, self.save)
        aliases: dict[int, dict[str, None]] = defaultdict(dict)
        for tensor, alias in every_name(trace):
            aliases[tensor][alias] = None
        rows = []
        for name, pick in picks.items():
            tensor, is_whole = pick.selection.tensor, pick.selection.axes is None
            row = _row(trace, name, pick, found[name], self.weight_norm(inquiry, pick.selection))
            row.with_profile = self.along is not None
            row.aliases = [alias for alias in aliases[tensor] if alias != name and is_whole]
            if self.of and len(picks) < _MOST_EXPLAINED and not trace.uses[tensor] and tensor not in trace.roots:
                row.why_not = describe_absence(trace, tensor, name)
            rows.append(row)
        listing = self.arrange(inquiry, rows)
        return Grads(trace, inquiry.remarks, listing.entries, listing.groups, listing, bool(self.of), self.along)

    def _picks(self, inquiry: Inquiry) -> dict[str, Pick]:
        if not self.of:
            return self._of_many(inquiry.trace, _named(inquiry.trace))
        picks = {}
        for name in self.of:
            many = pick_many(inquiry, name)
            picks.update(self._of_many(inquiry.trace, many) if many else {name: self._of_one(inquiry, name)})
        return picks

    def _of_one(self, inquiry: Inquiry, name: str) -> Pick:
        selection = inquiry.selection(name)
        if self.along is None:
            return Pick(selection)
        # Token ids stand for their embeddings, whose last axis they lack: -1 is still the last of the ids.
        named, tensors = inquiry.resolver.selection(name), inquiry.trace.tensors
        own, shape = (part.shape(tensors[part.tensor].shape) for part in (named, selection))
        axis = checked_axis(self.along, own, name, "--along")
        if own and shape and shape[: len(own)] != own:
            other = inquiry.trace.name_of(selection.tensor)
            raise GradtraceError(f"{name} stands for {other}, whose shape is {shape} and not {own}. Ask about that.")
        return Pick(selection, axis)

    def _of_many(self, trace: Trace, tensors: dict[str, int]) -> dict[str, Pick]:
        """Some of them may lack the axis."""
        picks = {}
        for name, tensor in tensors.items():
            rank = len(trace.tensors[tensor].shape or ())
            along = self.along % rank if self.along is not None and -rank <= self.along < rank else None
            picks[name] = Pick(Selection(tensor), along)
        if self.along is not None and tensors and all(pick.along is None for pick in picks.values()):
            widest = max(tensors, key=lambda name: len(trace.tensors[tensors[name]].shape or ()))
            checked_axis(self.along, trace.tensors[tensors[widest]].shape, widest, "--along")
        return picks


def _row(trace: Trace, name: str, pick: Pick, found: Picked, weight_norm: float | None) -> NamedGrad:
    selection, tensor = pick.selection, trace.tensors[pick.selection.tensor]
    step = replace(describe_tensor(trace, selection.tensor, name), shape=selection.shape(tensor.shape))
    return NamedGrad(
        name=name,
        shape=step.shape,
        grad=found.grad,
        module=step.module,
        is_leaf=_is_learnable(trace, selection.tensor),
        weight_norm=weight_norm,
        step=step,
        aliases=[],
        along=found.along,
        positions=() if pick.along is None or not found.along else selection.positions(tensor.shape or (), pick.along),
    )


def _is_learnable(trace: Trace, index: int) -> bool:
    tensor = trace.tensors[index]
    return bool(tensor.facts and tensor.facts.parameter) if tensor.node is None else trace.nodes[tensor.node].is_leaf


def _named(trace: Trace) -> dict[str, int]:
    """Intermediates and inputs in forward order, then parameters, then what the loss does not depend on."""

    def rank(index: int) -> int:
        tensor = trace.tensors[index]
        if tensor.node is None:
            return 2
        return 1 if tensor.facts and tensor.facts.parameter else 0

    named = [index for index, tensor in enumerate(trace.tensors) if tensor.name is not None]
    return {trace.name_of(index): index for index in sorted(named, key=rank)}
