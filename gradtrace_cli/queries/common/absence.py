"""Says why a tensor is not in the graph behind the roots."""

from __future__ import annotations

from dataclasses import dataclass

from gradtrace_cli.model.trace import Cut, Location, Trace
from gradtrace_cli.names.naming import local_stems
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.printing import Flat, Hidden

# Comparisons and grad mode are all over healthy code, so another cut on the same route is the likelier fault.
_LIKELIHOOD = {"discrete": 0, "copy": 1, "derivative": 2, "grad_mode": 2}


@dataclass(frozen=True)
class Absence:
    """The reason why a tensor is not in the graph, with the line to blame."""

    reason: str
    kind: str  # cut, frozen or unused
    location: Flat[Location | None]
    cut: Hidden[Cut | None] = None


def likelihood(cut: Cut) -> tuple[int, int]:
    return _LIKELIHOOD.get(cut.kind, 3), cut.order


def likeliest(cuts: list[Cut]) -> Cut | None:
    return max(cuts, key=likelihood, default=None)


def is_bad_update(cut: Cut) -> bool:
    """`w = w - lr * w.grad` is the fault, and not the no_grad around it."""
    return cut.replaced and cut.kind == "grad_mode"


def blamed_line(cut: Cut) -> Location | None:
    return (cut.op_site if is_bad_update(cut) else cut.site).location


def cuts_behind(trace: Trace, tensor: int) -> list[Cut]:
    """The cuts that a value without history came through."""
    facts = trace.tensors[tensor].facts
    return [trace.cuts[index] for index in facts.cuts] if facts else []


def cuts_after(trace: Trace, tensor: int, feeding_root: bool = True) -> list[Cut]:
    """The cuts that a tensor's value went through."""
    return [
        trace.cuts[index]
        for index in trace.cuts_of_value.get(tensor, ())
        if trace.cuts[index].feeds_root == feeding_root and not _is_copy_of_learning_model(trace, index)
    ]


def _is_copy_of_learning_model(trace: Trace, index: int) -> bool:
    """A copy of a whole model, as for a moving average, says nothing of the one part that it never uses."""
    cut = trace.cuts[index]
    source = trace.tensors[cut.source].facts if cut.source is not None else None
    if cut.kind not in ("copy", "data") or source is None or not source.parameter:
        return False
    copies = (trace.tensors[tensor].facts for tensor in trace.results_of_cut.get(index, ()))
    is_in_parameters = any(facts and facts.parameter for facts in copies)  # and not straight in an operation
    return is_in_parameters and any(trace.tensors[leaf].node is not None for leaf in cut.upstream)


def explain_absence(trace: Trace, tensor: int) -> Absence:
    facts = trace.tensors[tensor].facts
    location = trace.site_of(tensor).location
    # A parameter that is frozen gets no gradient, whatever became of its values before that.
    is_frozen = facts is not None and facts.parameter and not facts.requires_grad
    cut = None if is_frozen else likeliest(cuts_after(trace, tensor))
    if cut is None and facts is not None and not facts.requires_grad and not facts.parameter:
        cut = likeliest(cuts_behind(trace, tensor))
    if cut is not None:
        return Absence(f"cut off by {cut.how}", "cut", blamed_line(cut), cut)
    if facts is not None and not facts.requires_grad:
        frozen = facts.frozen_at.location if facts.frozen_at else location
        return Absence("frozen: requires_grad is False", "frozen", frozen)
    return Absence(f"unused: {names_of_roots(trace)} does not depend on it", "unused", location)


def describe_absence(trace: Trace, tensor: int, name: str) -> str:
    absence = explain_absence(trace, tensor)
    text = f"{name} is {absence.reason}" + (f" ({absence.location})." if absence.location else ".")
    for local, stem in zip(trace.names.locals, local_stems(trace), strict=True):
        earlier = [count for count, value in enumerate(local.values, 1) if trace.tensors[value].node is not None]
        if local.name == name and earlier:
            picked = f"{stem}#{earlier[-1]}" if len(local.values) > 1 else stem
            return f"{text} Another value of that name is in the graph: {picked}."
    return text
