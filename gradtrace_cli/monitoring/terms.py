"""Finds the terms of the loss at a backward call, under the names that the script has for them.

It follows the rule of `split --by term`. The first sum is always opened. After that, a value that the script has
named is one term, unless it is a sum of scalars that all have names too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from gradtrace_cli.monitoring.additions import Additions, has_compiled
from gradtrace_cli.monitoring.naming import Naming
from gradtrace_cli.monitoring.sums import Named, SumGraph, VariableFinder, noted_on, parts_of, sum_behind
from gradtrace_cli.numerics.gauge import Gauge, Numbers
from gradtrace_cli.torch_compat.tensors import AutogradNode, grad_fn_of

MOST_TERMS = 12

_CALLS_TO_WAIT = 8  # for a sum whose terms only `Additions` can name, before that is switched off again


class TermReader:
    """Reads the value of each term of the loss, with no wait for the device."""

    def __init__(self, naming: Naming, gauge: Gauge, additions: Additions) -> None:
        self.has_several_calls = False  # in one step. Then each call's loss is a term, though it is no sum.
        self._naming, self._gauge, self._additions = naming, gauge, additions
        self._variables = VariableFinder()
        self._shapes: set[object] = set()  # of the sums so far
        self._calls = self._needed_at = 0

    def read(self, losses: Sequence[Tensor]) -> tuple[dict[str, Numbers], bool]:
        """The terms by name, and whether they are parts of a sum."""
        self._calls += 1
        roots = [node for node in map(grad_fn_of, losses) if node is not None]
        if self._additions.is_on and (self._calls - self._needed_at > _CALLS_TO_WAIT or has_compiled()):
            self._additions.stop()
        needs_names = self.has_several_calls or self._calls <= _CALLS_TO_WAIT  # even if it is no sum
        if not needs_names and len(roots) == 1 and not parts_of(roots[0]):  # the usual case, and quick to tell
            return {}, False
        graph = sum_behind(roots)
        is_sum = len(roots) > 1 or any(len(parts) > 1 for parts in graph.values())
        if not (is_sum or needs_names):
            return {}, False
        shape = self._naming.position(), tuple(map(type, graph))
        with self._naming.scope() as scope:
            in_scope = self._variables.among(graph, scope, shape)
        names = {node: named for node in graph if (named := in_scope.get(node) or noted_on(node))}
        terms = _terms_of(roots, graph, names)
        self._ask_for_names(terms, in_scope, shape)
        if not any(terms):  # the sum lies inside one of torch's functions, as with label smoothing
            return self._values([names[root] for root in roots if root in names]), False
        return self._values([term for term in terms if term]), is_sum

    def _ask_for_names(self, terms: list[Named | None], in_scope: Mapping[AutogradNode, Named], shape: object) -> None:
        is_new, visible = shape not in self._shapes, {named.name for named in in_scope.values()}
        self._shapes.add(shape)
        if is_new and None in terms and len(terms) > 1:
            self._additions.start()
            self._needed_at = self._calls
        elif any(term and term.name not in visible for term in terms):
            self._needed_at = self._calls

    def _values(self, terms: Sequence[Named]) -> dict[str, Numbers]:
        """What one expression has made in a loop is one term."""
        totals: dict[str, Tensor] = {}
        for name, value, _ in terms:
            totals[name] = totals[name] + value if name in totals else value
        return {name: self._gauge.value(value) for name, value in list(totals.items())[:MOST_TERMS]}


def _terms_of(roots: list[AutogradNode], graph: SumGraph, names: Mapping[AutogradNode, Named]) -> list[Named | None]:
    """None stands for a term that has no name."""
    nodes, last_name = roots, None
    while len(nodes) == 1:  # past the factors on the whole loss, such as GradScaler's
        last_name, nodes = names.get(nodes[0], last_name), graph[nodes[0]]
    if not nodes:
        return [last_name]
    opened: dict[AutogradNode, list[Named | None]] = {}

    def terms_at(node: AutogradNode) -> list[Named | None]:
        if node not in opened:
            inner = [term for part in graph[node] for term in terms_at(part)][: len(graph)]
            own = names.get(node)
            opened[node] = inner if inner and (own is None or _is_better_opened(own, inner)) else [own]
        return opened[node]

    return [term for node in nodes for term in terms_at(node)]


def _is_better_opened(own: Named, inner: list[Named | None]) -> bool:
    if not own.is_variable:  # `0.5 * v_loss` is the term v_loss with a weight
        return None not in inner
    return len({term.name for term in inner if term and term.is_variable}) == len(inner) > 1
