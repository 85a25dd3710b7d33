"""Reads `--edit "A via B: ACTION"` and finds the edges that it means."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.resolve import Region, Resolver
from gradtrace_cli.model.trace import Edge, Trace
from gradtrace_cli.queries.common.describe import describe_use

_TAKES_AMOUNT = {"zero": False, "scale": True, "reverse": False, "clip": True, "clipnorm": True, "nan_to_num": False}
_ACTIONS = "zero, scale K, reverse, clip K, clipnorm K or nan_to_num"


@dataclass(frozen=True)
class Edit:
    text: str
    tensor: str
    via: str
    action: str
    amount: float = 0.0

    @property
    def linear(self) -> bool:
        return self.action in ("zero", "scale", "reverse")


EditPlan = dict[int, list[Edit]]  # by edge, in the order given


def parse_edit(text: str) -> Edit:
    # The last colon, because a name such as model.py:42 has one too.
    names, colon, action = text.rpartition(":")
    parts = re.split(r"\svia\s", names, maxsplit=1)
    if not colon or len(parts) != 2 or not all(part.strip() for part in parts) or not action.split():
        raise GradtraceError(f'--edit "{text}" is not of the form "A via B: ACTION", as in "x via b1: scale 0.5".')
    verb, *amounts = action.split()
    if verb not in _TAKES_AMOUNT:
        raise GradtraceError(f"--edit: there is no action '{verb}'. Use {_ACTIONS}.")
    if len(amounts) != _TAKES_AMOUNT[verb]:
        raise GradtraceError(f"--edit: '{verb}' takes {'one number' if _TAKES_AMOUNT[verb] else 'no number'}.")
    try:
        amount = float(amounts[0]) if amounts else 0.0
    except ValueError:
        amount = math.nan
    if not math.isfinite(amount) or (amount < 0 and verb != "scale"):
        kind = "a finite number" if verb == "scale" else "a finite number that is not negative"
        raise GradtraceError(f"--edit: '{verb}' needs {kind}, and got '{amounts[0]}'.")
    return Edit(text.strip(), parts[0].strip(), parts[1].strip(), verb, amount)


def plan_edits(resolver: Resolver, edits: Sequence[Edit]) -> EditPlan:
    trace = resolver.trace
    plan: EditPlan = {}
    for edit in edits:
        tensors = resolver.tensors(edit.tensor)
        uses = [edge for tensor in tensors for edge in trace.uses[tensor]]
        edges = _edges_into(trace, uses, resolver.region(edit.via))
        if not edges:
            hint = _who_uses(trace, tensors[0], uses)
            raise GradtraceError(f'--edit "{edit.text}" matches no edge: {edit.via} does not use {edit.tensor}. {hint}')
        for edge in edges:
            plan.setdefault(edge, []).append(edit)
    return plan


def _who_uses(trace: Trace, tensor: int, uses: list[int]) -> str:
    if uses:
        return f"It is used by {', '.join(dict.fromkeys(describe_use(trace, edge).label for edge in uses[:8]))}."
    if "int" in trace.tensors[tensor].dtype:
        return "It holds integers, which have no gradient. Name the tensor that is made from it."
    return "It is the root." if tensor in trace.roots else "The loss does not depend on it."


def _edges_into(trace: Trace, uses: list[int], via: Region) -> list[int]:
    def leading_to(tensors: set[int]) -> list[int]:
        return [edge for edge in uses if not tensors.isdisjoint(trace.outputs[trace.edges[edge].consumer])]

    if via.nodes:
        return [edge for edge in uses if trace.edges[edge].consumer in via.nodes]

    # In `b = 2 * x + 1`, b uses x although a nameless product lies between them.
    def nameless(edge: Edge) -> bool:
        return trace.tensors[edge.tensor].name is None

    # Failing that, the uses whose gradient all comes from B, as a head's does from its own loss term.
    def not_from_via(edge: Edge) -> bool:
        return edge.tensor not in via.tensors

    by_other_ways = leading_to(upstream(trace, set(trace.roots) - via.tensors, not_from_via))
    only_from_via = set(leading_to(upstream(trace, via.tensors))).difference(by_other_ways)
    return leading_to(upstream(trace, via.tensors, nameless)) or sorted(only_from_via)
