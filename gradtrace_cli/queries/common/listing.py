"""Lists of tensors with their gradients: sorted, summed by module, and measured against their weights."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar, get_args

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Grad, Shape
from gradtrace_cli.names.indexing import Selection
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.printing import Flat, Hidden, Printed, Renamed, UnlessNone
from gradtrace_cli.queries.question import Flag

Sort = Literal["norm", "rms", "ratio", "size", "name"]


class Stats(NamedTuple):
    """The numbers that --stats adds to a row."""

    rms: float | None
    weight_norm: float | None
    ratio: float | None


@dataclass(kw_only=True)
class Entry:
    """One tensor of a list."""

    name: str
    grad: Grad | None
    shape: Hidden[Shape | None]
    module: Hidden[str | None] = None
    is_leaf: Hidden[bool] = True
    weight_norm: Hidden[float | None] = None  # of a leaf's own values, with --stats; a saved trace does not keep it
    with_stats: Hidden[bool] = False

    @property
    def stats(self) -> UnlessNone[Flat[Stats | None]]:
        return Stats(self.rms, self.weight_norm, self.ratio) if self.with_stats else None

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def rms(self) -> float | None:
        """Unlike a norm, it can be compared between tensors of different sizes."""
        return self.grad.norm / math.sqrt(self.size) if self.grad and self.size else None

    @property
    def ratio(self) -> float | None:
        """The fraction by which plain SGD with a learning rate of 1 would change the weight."""
        return self.grad.norm / self.weight_norm if self.grad and self.weight_norm else None


@dataclass(kw_only=True)
class ModuleGroup(Entry):
    """The leaves of one module, or its intermediates, laid end to end as one vector."""

    name: str
    module: str | None
    is_leaf: Annotated[bool, Renamed("leaves")]
    members: Hidden[Sequence[Entry]]

    @property
    def count(self) -> Printed[int]:
        return len(self.members)

    @property
    def elements(self) -> Printed[int | None]:
        return self.size


E = TypeVar("E", bound=Entry)


@dataclass
class Listing(Generic[E]):
    """A list of tensors in the order that was asked for, and with --depth also summed by module."""

    entries: list[E]
    groups: list[ModuleGroup] | None = None
    is_sorted: bool = False
    with_stats: bool = False

    def columns(self, of_entries: Sequence[str]) -> list[str]:
        """Those of the CSV, whose rows are the groups if there are any."""
        own = of_entries if self.groups is None else ("name", "module", "leaves", "count", "elements", "norm")
        return [*own, *(Stats._fields if self.with_stats else ())]


@dataclass(kw_only=True)
class Arrangement:
    """The flags of a question that lists tensors."""

    sort: Annotated[Sort | None, Flag("--sort", None, "Put the largest first, or sort by name.")] = None
    reverse: Annotated[bool, Flag("--reverse", None, "Reverse the order, to put the smallest first.")] = False
    depth: Annotated[int | None, Flag("--depth", "N", "One row for each module with N parts in its path.", least=1)] = (
        None
    )
    stats: Annotated[bool, Flag("--stats", None, "Add the gradient's RMS and its ratio to the weight.")] = False

    @property
    def with_stats(self) -> bool:
        return self.stats or self.sort in ("rms", "ratio")

    def weight_norm(self, inquiry: Inquiry, selection: Selection) -> float | None:
        """Reading every weight takes time, so it is done only on request."""
        return inquiry.weight_norm(selection) if self.with_stats else None

    def arrange(self, inquiry: Inquiry, entries: Sequence[E]) -> Listing[E]:
        if self.sort not in (None, *get_args(Sort)):
            raise GradtraceError(f"A list is sorted by one of {', '.join(get_args(Sort))}, and not by {self.sort!r}.")
        if self.sort == "ratio" and not inquiry.live:
            raise inquiry.needs_graph("--sort ratio")
        if self.with_stats and not inquiry.live:
            inquiry.remarks.add("A saved trace does not keep the weights, so there are no ratios to them.")
        groups = None if self.depth is None else self._in_order(_by_module(entries, self.depth))
        if self.with_stats:
            for entry in (*entries, *(groups or ())):
                entry.with_stats = True
        return Listing(self._in_order(entries), groups, self.sort is not None, self.with_stats)

    def _in_order(self, entries: Sequence[E]) -> list[E]:
        if self.sort is None:
            return list(entries[::-1] if self.reverse else entries)
        if self.sort == "name":
            return sorted(entries, key=lambda entry: _as_people_count(entry.name), reverse=self.reverse)
        value_of = _VALUES[self.sort]
        known = [entry for entry in entries if value_of(entry) is not None]
        known.sort(key=lambda entry: _nan_as_largest(value_of(entry)), reverse=not self.reverse)
        return known + [entry for entry in entries if value_of(entry) is None]


_VALUES: dict[str, Callable[[Entry], float | None]] = {
    "norm": lambda entry: entry.grad.norm if entry.grad else None,
    "rms": lambda entry: entry.rms,
    "ratio": lambda entry: entry.ratio,
    "size": lambda entry: entry.size,
}


def _nan_as_largest(value: float | None) -> float:
    return math.inf if value is None or math.isnan(value) else value


def _as_people_count(name: str) -> list[str]:
    """h.2 comes before h.10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _by_module(entries: Sequence[Entry], depth: int) -> list[ModuleGroup]:
    """A tensor that is in no module, such as an input, is a group by itself."""
    members: dict[tuple[str, str | None, bool], list[Entry]] = {}
    for entry in entries:
        module = ".".join(entry.module.split(".")[:depth]) if entry.module else None
        members.setdefault((module or entry.name, module, entry.is_leaf), []).append(entry)
    return [_together(name, module, found) for (name, module, _), found in members.items()]


def _together(name: str, module: str | None, members: list[Entry]) -> ModuleGroup:
    sizes = [member.size for member in members if member.size is not None]
    weights = [member.weight_norm for member in members if member.weight_norm is not None]
    return ModuleGroup(
        name=name,
        shape=(sum(sizes),) if len(sizes) == len(members) else None,
        grad=_end_to_end([member.grad for member in members if member.grad], sum(sizes)),
        module=module,
        is_leaf=members[0].is_leaf,
        weight_norm=math.hypot(*weights) if len(weights) == len(members) else None,
        members=members,
    )


def _end_to_end(grads: list[Grad], size: int) -> Grad | None:
    if not grads:
        return None
    nans, infs = sum(grad.nans for grad in grads), sum(grad.infs for grad in grads)
    norm = math.nan if nans else math.hypot(*(grad.norm for grad in grads))
    return Grad(norm, (size,), nans, infs)
