"""Finds the terms that were added up to make the roots, and what the script calls them.

The search goes back from the roots through sums and constant factors. The first sum is always opened. After that, a
value that the script has named is one term, unless it is a sum of scalars that all have names too. So
`d_real + d_fake` gives two terms, while a KL divergence and a weight decay over 100 parameters stay one each.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradtrace_cli.model import operations
from gradtrace_cli.model.corridor import in_history, upstream
from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.model.trace import NOWHERE, Trace
from gradtrace_cli.names.library_names import numbered_library_names
from gradtrace_cli.names.naming import local_stems
from gradtrace_cli.queries.common.describe import label_of

_JOINS = ("stack", "cat")
_SCALED_DIVISIONS = ("DivBackward0", "DivBackward1")  # the others round
_MOST_APART = 12  # terms from one expression; each costs a pass and a copy of the gradient


@dataclass
class Term:
    """One of the values that were added up to make the loss."""

    label: str
    tensors: list[int]  # several where a loop made them


def find_terms(trace: Trace) -> list[Term]:
    """In the order in which they were computed. A loss that is no sum is its own one term."""
    return LossSum(trace).terms()


class LossSum:
    """The sums and constant factors at the end of the graph, which make the loss out of its terms."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._roots = [root for root in trace.roots if trace.tensors[root].node is not None]
        self.operands: dict[int, list[int]] = {}  # by tensor; none if it is not a linear function of others
        pending = list(self._roots)
        while pending:
            tensor = pending.pop()
            if tensor not in self.operands:
                self.operands[tensor] = self._linear_operands(tensor)
                pending += self.operands[tensor]
        self._has_sum: set[int] = set()  # it is a sum, or lies after one
        self._scalars: set[int] = set()  # it is a scalar, or a stack of them
        self._named_parts: set[int] = set()  # every way back from it meets a name
        self._named_scalar_parts: set[int] = set()  # and meets only scalars on the way
        for tensor in sorted(self.operands):
            self._classify(tensor)

    def terms(self) -> list[Term]:
        found: set[int] = set()
        seen: set[tuple[int, bool]] = set()
        pending = [(root, len(self._roots) == 1) for root in self._roots]
        while pending:
            tensor, before_first_sum = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            operands = self.operands[tensor]
            if self._leads_to_terms(tensor) if before_first_sum else self._opens(tensor):
                pending += [(operand, before_first_sum and len(operands) == 1) for operand in operands]
            else:
                found.add(tensor)
        return [Term(self._label(tensors), tensors) for tensors in sorted(self._grouped(sorted(found)))]

    def reductions(self) -> list[int]:
        """The scalars that the loss is a weighted sum of, however the script names or groups them."""
        ends = {tensor for tensor in self._scalars if not self._is_of_scalars(tensor)}
        stops = {self._trace.tensors[tensor].node for tensor in ends}
        roots = [root for root in self._roots if root in self._scalars]
        return sorted(ends & upstream(self._trace, roots, lambda edge: edge.consumer not in stops))

    def unscaled(self, within: Collection[int]) -> int | None:
        """The part of the loss that lies within some tensors, before any factor on the whole of that, as for
        accumulation. None unless there is one scalar root."""
        if len(self._roots) != 1 or self._size(tensor := self._roots[0]) != 1:
            return None
        while True:
            operands = [operand for operand in self.operands[tensor] if operand in within]
            if len(operands) != 1 or self._size(operands[0]) != 1:
                return tensor
            tensor = operands[0]

    def _is_of_scalars(self, tensor: int) -> bool:
        return bool(self.operands[tensor]) and self._scalars.issuperset(self.operands[tensor])

    def _grouped(self, found: list[int]) -> Iterator[list[int]]:
        """What one expression made in a loop is one term if it is a weight decay, or if there are too many."""
        by_site: dict[object, list[int]] = defaultdict(list)
        for tensor in found:
            site = self._trace.site_of(tensor)
            by_site[tensor if tensor in self._names or site == NOWHERE else site].append(tensor)
        for alike in by_site.values():
            if len(alike) == 1 or len(alike) > _MOST_APART or self._have_a_leaf_each(alike):
                yield alike
            else:
                yield from ([tensor] for tensor in alike)

    def _have_a_leaf_each(self, tensors: list[int]) -> bool:
        leaves = set(self._trace.leaves)
        behind = [leaves & upstream(self._trace, [tensor]) for tensor in tensors]
        return all(len(own) == 1 for own in behind) and len(set().union(*behind)) == len(tensors)

    def _leads_to_terms(self, tensor: int) -> bool:
        """Even with no sum, `loss / 4` is the term `loss` with a weight."""
        return tensor in self._has_sum or (tensor not in self._names and tensor in self._named_scalar_parts)

    def _opens(self, tensor: int) -> bool:
        if not self.operands[tensor]:
            return False
        if tensor in self._names:
            return tensor in self._has_sum and tensor in self._named_scalar_parts
        if tensor in self._scalars and not self._scalars.issuperset(self.operands[tensor]):
            return tensor in self._has_sum and tensor in self._named_parts  # as in (recon + kl).mean()
        return True

    def _classify(self, tensor: int) -> None:
        operands, size = self.operands[tensor], self._size(tensor)
        if len(operands) > 1 or not self._has_sum.isdisjoint(operands):
            self._has_sum.add(tensor)
        of_scalars = self._is_of_scalars(tensor)
        if size == 1 or (of_scalars and (self._op(tensor) in _JOINS or size == self._size(operands[0]))):
            self._scalars.add(tensor)
        unnamed = [operand for operand in operands if operand not in self._names]
        if operands and self._named_parts.issuperset(unnamed):
            self._named_parts.add(tensor)
        if of_scalars and self._named_scalar_parts.issuperset(unnamed):
            self._named_scalar_parts.add(tensor)

    def _linear_operands(self, tensor: int) -> list[int]:
        trace = self._trace
        index = trace.tensors[tensor].node or 0
        node, edges = trace.nodes[index], [trace.edges[edge] for edge in trace.inputs[index]]
        scales = node.op in ("mul", "dot") or (node.grad_fn in _SCALED_DIVISIONS and edges[0].slot == 0)
        if node.custom or not (node.op in operations.SUMS or (scales and len(edges) == 1)):
            return []
        operands = list(dict.fromkeys(edge.tensor for edge in edges))
        return [] if len(operands) > 1 and not self._is_sum_of_losses(tensor, operands) else operands

    def _is_sum_of_losses(self, tensor: int, operands: list[int]) -> bool:
        """Not if it is a residual connection, or lies inside one of torch's functions, as label smoothing does."""
        site = self._trace.site_of(tensor)
        if site is not NOWHERE and all(self._trace.site_of(operand) is site for operand in operands):
            return False
        if all(self._size(operand) == 1 for operand in operands):
            return True
        # A model may well return losses with one value for each sample.
        features = [operand for operand in operands if len(self._trace.tensors[operand].shape or ()) > 1]
        return not (site.library and site.library.in_torch) and self._activations.isdisjoint(features)

    @cached_property
    def _activations(self) -> set[int]:
        return activations(self._trace)

    @cached_property
    def _names(self) -> dict[int, str]:
        """The names that belong to one value. A loop's variable has many, and so names none of them."""
        trace = self._trace
        assigned: dict[int, str] = {}
        passed: dict[int, str] = {}
        passing: set[tuple[str, int]] = set()
        for local, stem in zip(trace.names.locals, local_stems(trace), strict=True):
            values = [value for value in dict.fromkeys(local.values) if in_history(trace, value)]
            if not values or values[-1] not in self.operands:
                continue
            last = values[-1]
            if len(values) > 1 and not self._is_built_on(last, values[-2]):
                passing.add((local.name, last))
            else:
                number = f"#{local.values.index(last) + 1}" if len(local.values) > 1 else ""
                (passed if local.argument else assigned).setdefault(last, stem + number)
        variables = [(name, t) for name, t in trace.names.variables.items() if (name, t) not in passing and name != "_"]
        names = {**passed, **self._module_results(), **assigned}
        for name, tensor in reversed(variables):
            if name.isidentifier() or "#" in assigned.get(tensor, "#"):
                names[tensor] = name
        return names

    def _is_built_on(self, value: int, earlier: int) -> bool:
        """As a running total is on its earlier values."""
        return earlier in upstream(self._trace, [value], lambda edge: edge.tensor >= earlier)

    def _module_results(self) -> dict[int, str]:
        trace = self._trace
        outputs = (call.output for call in trace.calls if call.module and call.output is not None)
        names = ((output, trace.name_of(output)) for output in outputs if output in self.operands)
        return {output: name for output, name in names if name in trace.names.modules}

    def _label(self, tensors: Sequence[int]) -> str:
        trace, first = self._trace, tensors[0]
        if first in self._names:
            return self._names[first]
        expression = trace.site_of(first).expression or ""
        results = trace.expression_results.get(expression, [])
        if len(tensors) > 1:
            return f"{expression}#*" if results == tensors else f"{len(tensors):,} like {self._label([first])}"
        if results == [first]:
            return expression
        if first in results and trace.tensors[first].name is None:
            return f"{expression}#{results.index(first) + 1}"
        in_library = None if trace.tensors[first].name else self._library_names.get(first)
        return self._numbered_name(first) or in_library or label_of(trace, first)

    @cached_property
    def _library_names(self) -> dict[int, str]:
        return numbered_library_names(self._trace)

    def _numbered_name(self, tensor: int) -> str | None:
        """A loop's last value goes by `step_loss#3` here, like the others, although the variable still holds it."""
        locals_ = zip(self._trace.names.locals, local_stems(self._trace), strict=True)
        holders = ((local, stem) for local, stem in locals_ if len(local.values) > 1 and tensor in local.values)
        return next((f"{stem}#{local.values.index(tensor) + 1}" for local, stem in holders), None)

    def _size(self, tensor: int) -> int | None:
        shape = self._trace.tensors[tensor].shape
        return None if shape is None else math.prod(shape)

    def _op(self, tensor: int) -> str:
        return self._trace.nodes[self._trace.tensors[tensor].node or 0].op


def modules_with_parameters(trace: Trace) -> set[str]:
    return {owner for path in trace.names.parameters for owner in ("", *path_prefixes(path))}


def activations(trace: Trace) -> set[int]:
    """What the modules that have parameters returned, scalars aside."""
    owners = modules_with_parameters(trace)
    outputs = (call.output for call in trace.calls if call.module in owners and call.output is not None)
    return {output for output in outputs if math.prod(trace.tensors[output].shape or ()) > 1}


class TermsAhead:
    """A table of the terms of the loss that each use of a tensor leads to."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self.terms = trace, find_terms(trace)
        self._own = {tensor: 1 << at for at, term in enumerate(self.terms) for tensor in term.tensors}
        self._bits = [0] * len(trace.nodes)  # by node, a bit for each term that it makes or comes before
        for node in reversed(range(len(trace.nodes))):
            for tensor in trace.outputs[node]:
                self._bits[node] |= self._own.get(tensor, 0)
                for edge in trace.uses[tensor]:
                    self._bits[node] |= self._bits[trace.edges[edge].consumer]

    def of(self, edge: int) -> list[str]:
        found = self._trace.edges[edge]
        bits = self._bits[found.consumer] or self._own.get(found.tensor, 0)
        return [term.label for at, term in enumerate(self.terms) if bits >> at & 1]
