"""Which term of the loss drives each module, and which terms fight."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from gradtrace_cli.model.corridor import in_history, upstream
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.model.trace import Grad, Location, Trace
from gradtrace_cli.queries.causes import Products, TermGradients
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import TensorInfo, describe_tensor
from gradtrace_cli.queries.common.picking import pick_many
from gradtrace_cli.queries.common.targets import pick_targets, remark_if_no_shares
from gradtrace_cli.queries.common.terms import LossSum, Term
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.printing import CsvOnly, Flat, Hidden, Renamed, Rows, UnlessNone
from gradtrace_cli.queries.question import Answer

REST = "(the rest)"
_DROWNED_RATIO = 50
_CONFLICT_COSINE = -0.1  # as in `fanin`: unrelated gradients are nearly orthogonal


@dataclass
class TermPart:
    """One term of the loss, with the gradient that it gives."""

    step: UnlessNone[Flat[TensorInfo | None]]  # None for the rest
    label: str
    weight: float | None
    value: float | None
    share: float | None
    grad: Grad | None
    tensors: Hidden[list[int]]


@dataclass
class ModuleTerms:
    """How the terms share the gradient of a module's parameters, with those of the modules inside it."""

    module: str
    shares: list[float | None]
    norm: float
    norms: list[float]
    cosines: list[list[float | None]]


@dataclass
class Drowned:
    """A term whose gradient is so much smaller than another's that it has no say."""

    term: str
    by: str
    ratio: float  # of the two norms, over the parameters that both terms reach
    module: str | None  # the innermost that holds all of those


@dataclass
class Conflict:
    """The two terms whose gradients are most opposed, and where."""

    terms: tuple[str, str]
    module: str | None  # None where the gradient has no modules
    cosine: float


class ConstantTerm(NamedTuple):
    """A value that was cut from the graph and then added to the loss, to which it gives no gradient."""

    how: str
    location: Flat[Location | None]


class TermLine(NamedTuple):
    """A line of the CSV: a term, a term within one module, or a pair of terms."""

    row: str
    label: str
    module: str | None = None
    other: str | None = None
    value: float | None = None
    weight: float | None = None
    norm: float | None = None
    share: float | None = None
    cosine: float | None = None
    location: Flat[Location | None] = None


@dataclass(kw_only=True)
class TermSplit(Answer):
    """The answer of `split --by term`."""

    by: str = "term"
    total: Grad | None
    parts: list[TermPart]
    cosines: list[list[float | None]]
    modules_in_depth: Annotated[list[ModuleTerms], Renamed("modules")]
    drowned: list[Drowned]
    conflict: Conflict | None
    constants: list[ConstantTerm]
    of: Hidden[str]
    modules: Hidden[list[ModuleTerms]]  # also those that --depth leaves out; each after the module that holds it
    depth: Hidden[int | None]

    @property
    def rows(self) -> CsvOnly[Rows[list[TermLine]]]:
        lines = []
        for part in self.parts:
            norm, location = part.grad.norm if part.grad else None, part.step.location if part.step else None
            lines.append(
                TermLine(
                    "term",
                    part.label,
                    value=part.value,
                    weight=part.weight,
                    norm=norm,
                    share=part.share,
                    location=location,
                )
            )
        for row in self.modules_in_depth:
            for part, share, norm in zip(self.parts, row.shares, row.norms, strict=True):
                lines.append(TermLine("module", part.label, row.module, norm=norm, share=share))
        for (first, one), (second, other) in itertools.combinations(enumerate(self.parts), 2):
            lines.append(TermLine("pair", one.label, other=other.label, cosine=self.cosines[first][second]))
        return lines


def within_depth(modules: Sequence[ModuleTerms], depth: int | None) -> list[ModuleTerms]:
    return [row for row in modules if depth is None or row.module.count(".") < depth]


def split_by_term(
    inquiry: Inquiry, names: Sequence[str] = (), of: Sequence[str] = (), depth: int | None = None
) -> TermSplit:
    trace, loss = inquiry.trace, LossSum(inquiry.trace)
    targets, whose = pick_targets(inquiry, of)
    terms = _named_terms(inquiry, names) if names else loss.terms()
    found = inquiry.term_gradients([term.tensors for term in terms], targets)
    remark_if_no_shares(inquiry, found.total)
    whole = _summary("", found.products_within(targets))
    parts = []
    for term, part, share in zip([*terms, Term(REST, [])], found.parts, whole.shares, strict=False):
        step = describe_tensor(trace, term.tensors[0]) if term.tensors else None
        parts.append(TermPart(step, term.label, part.weight, part.value, share, part.grad, term.tensors))
    labels, members = [part.label for part in parts], _members(trace, targets)
    modules = [_summary(module, found.products_within(inside)) for module, inside in members.items()]
    innermost = [_owner(trace, target) for target in targets]
    return TermSplit(
        trace,
        inquiry.remarks,
        total=found.total,
        parts=parts,
        cosines=whole.cosines,
        modules_in_depth=within_depth(modules, depth),
        drowned=list(_drowned(labels, found, members)),
        conflict=_worst_conflict(labels, [row for row in modules if row.module in innermost] or [whole]),
        constants=_constant_terms(trace, loss, terms),
        of=whose,
        modules=modules,
        depth=depth,
    )


def _named_terms(inquiry: Inquiry, names: Sequence[str]) -> list[Term]:
    trace, terms = inquiry.trace, []
    for name in names:
        many = pick_many(inquiry, name)
        tensors = [inquiry.resolver.tensor(name)] if many is None else list(dict.fromkeys(many.values()))
        reached = [tensor for tensor in tensors if in_history(trace, tensor)]
        if not reached:
            raise GradtraceError(f"--term {name} gives no gradient. {describe_absence(trace, tensors[0], name)}")
        terms.append(Term(name, reached))
    for first, second in itertools.combinations(terms, 2):
        if set(first.tensors) & set(second.tensors):
            raise GradtraceError(f"--term {first.label} and --term {second.label} name the same tensor.")
    outer = _up_to(trace, terms)
    for term in terms:
        if outer.isdisjoint(term.tensors):
            holder = next(t for t in terms if t is not term and term.tensors[0] in upstream(trace, t.tensors))
            raise GradtraceError(f"{term.label} is a part of {holder.label}, so it would count twice. Leave one out.")
    return terms


def _up_to(trace: Trace, terms: Sequence[Term]) -> set[int]:
    """The tensors between the terms and the roots, both included."""
    ends = {trace.tensors[tensor].node for term in terms for tensor in term.tensors}
    return upstream(trace, trace.roots, lambda edge: edge.consumer not in ends)


def _constant_terms(trace: Trace, loss: LossSum, terms: Sequence[Term]) -> list[ConstantTerm]:
    between = _up_to(trace, terms).difference(tensor for term in terms for tensor in term.tensors)
    sums = {trace.tensors[tensor].node for tensor in between if tensor in loss.operands}
    if len(terms) == 1:  # `mse + reg.item()` has one operand with history, and so is not opened
        sums.update(trace.tensors[tensor].node for tensor in loss.operands if trace.tensors[tensor].shape == ())
    return [ConstantTerm(cut.how, cut.site.location) for cut in trace.cuts if not sums.isdisjoint(cut.added_at)]


def _owner(trace: Trace, tensor: int) -> str | None:
    """A parameter of the model itself, such as a `log_std`, is a module of its own."""
    facts = trace.tensors[tensor].facts
    return (facts.module or trace.name_of(tensor)) if facts and facts.parameter else None


def _members(trace: Trace, targets: Sequence[int]) -> dict[str, list[int]]:
    """The targets inside each module, in the order in which the model lists its parameters."""
    listed = {tensor: at for at, tensor in enumerate(dict.fromkeys(trace.names.parameters.values()))}
    members = defaultdict(list)
    for target in sorted(targets, key=lambda target: listed.get(target, len(listed))):
        owner = _owner(trace, target)
        for module in path_prefixes(owner) if owner else ():
            if module == owner or module in trace.names.modules:
                members[module].append(target)
    return members


def _summary(module: str, products: Products) -> ModuleTerms:
    *norms, norm = [math.sqrt(row[at]) for at, row in enumerate(products)]
    positions = range(len(norms))
    shares = [_quotient(products[at][-1], products[-1][-1]) for at in positions]
    cosines = [[_cosine(products[a][b], norms[a] * norms[b]) for b in positions] for a in positions]
    return ModuleTerms(module, shares, norm, norms, cosines)


def _quotient(above: float, below: float) -> float | None:
    return above / below if 0 < below < math.inf and math.isfinite(above) else None


def _cosine(product: float, norms: float) -> float | None:
    cosine = _quotient(product, norms)
    return None if cosine is None else max(-1.0, min(1.0, cosine))


def _worst_conflict(labels: Sequence[str], modules: Sequence[ModuleTerms]) -> Conflict | None:
    """A term that is drowned cannot put up a fight, whichever way it points."""
    conflicts = []
    for row, (first, second) in itertools.product(modules, itertools.combinations(range(len(labels)), 2)):
        cosine, (small, large) = row.cosines[first][second], sorted((row.norms[first], row.norms[second]))
        if cosine is not None and cosine < _CONFLICT_COSINE and small * _DROWNED_RATIO > large:
            conflicts.append(Conflict((labels[first], labels[second]), row.module or None, cosine))
    return min(conflicts, key=lambda conflict: conflict.cosine, default=None)


def _drowned(labels: Sequence[str], found: TermGradients, members: dict[str, list[int]]) -> Iterator[Drowned]:
    """Two terms are compared only where both act: each head of a model has its own term to itself."""
    for small, label in enumerate(labels):
        rivals = []
        for large, rival in enumerate(labels):
            shared = [t for t, table in found.products.items() if table[small][small] > 0 and table[large][large] > 0]
            squares = [sum(found.products[target][at][at] for target in shared) for at in (small, large)]
            ratio = math.sqrt(_quotient(squares[1], squares[0]) or 0.0)
            if ratio >= _DROWNED_RATIO:
                holders = [module for module, inside in members.items() if set(shared) <= set(inside)]
                rivals.append(Drowned(label, rival, ratio, holders[-1] if holders else None))
        if rivals:
            yield max(rivals, key=lambda drowned: drowned.ratio)
