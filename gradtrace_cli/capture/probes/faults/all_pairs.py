"""Notices two per-sample tensors that are broadcast into all pairs, and follows the result into the loss.

A loss that is meant to compare samples does something with the pairs: it masks them, or picks among them. So a result
is followed only through elementwise functions, sums and means.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.records import Identity
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model import operations
from gradtrace_cli.model.evidence import LossSeen
from gradtrace_cli.model.experiments import AllPairs
from gradtrace_cli.model.trace import Location
from gradtrace_cli.numerics.layouts import is_plain

_BINARY = frozenset({"add", "sub", "rsub", "subtract", "mul", "multiply", "div", "divide", "truediv", "where"})
_ELEMENTWISE = _BINARY | {
    *("radd", "rmul", "rdiv", "rtruediv", "neg", "abs", "pow", "square", "sqrt", "exp", "log", "log1p", "cosh"),
    *("clamp", "clamp_min", "clamp_max", "clip", "relu", "softplus", "sigmoid", "logsigmoid", "min", "max"),
    *("minimum", "maximum", "lt", "le", "gt", "ge", "detach", "float", "to", "squeeze", "view", "reshape", "flatten"),
}
_PAIRING = _BINARY | operations.DISTANCE_LOSSES | {"kl_div", "poisson_nll_loss", "gaussian_nll_loss"}
BROADCASTING = _PAIRING | _ELEMENTWISE  # all that pairs can be made by, or followed through


@dataclass
class _Pairs:
    evidence: AllPairs
    size: int  # in elements
    count: int  # of pairs


class PairBroadcasts(Probe):
    """A probe that finds a broadcast of two per-sample tensors into all pairs, which is then averaged."""

    provides = (AllPairs, LossSeen)
    costly = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._pairs: dict[int, _Pairs] = {}  # by the key of a tensor, since the last backward call
        self._reduced: list[tuple[AllPairs, Identity]] = []
        self._averages: list[Identity] = []  # with or without pairs
        self._last_widened: tuple[int, Location | None] = (0, None)  # the id of the last `a[:, None]`, and its line

    def after_operation(self, call: OperationCall) -> None:
        name, result = call.operation.name, call.result
        if not isinstance(result, Tensor) or not self._may_matter(call) or not is_plain(result):
            return
        if name in ("unsqueeze", "getitem") and result.shape[-1:] == (1,) and _adds_an_axis(call):
            self._last_widened = (id(result), call.origin.where.site.location)
        is_loss = operations.is_loss(name)
        if not (is_loss or name in _ELEMENTWISE or name in ("sum", "mean")):
            return
        if result.grad_fn is not None and (is_loss or (name in ("sum", "mean") and result.numel() == 1)):
            self._averages.append(self.records.identify(result))
        inputs = call.inputs
        carried = [pairs for tensor in inputs if (pairs := self._pairs_in(tensor))]
        pairs = carried[0] if carried else self._new_pairs(call, inputs, is_loss)
        if pairs is not None:
            self._pass_on(pairs, name, inputs, result, is_loss)

    def _may_matter(self, call: OperationCall) -> bool:
        """False for most operations: no pairs have been made, and this one makes none and is no average."""
        name = call.operation.name
        if self._pairs or name in ("unsqueeze", "getitem", "sum", "mean") or operations.is_loss(name):
            return True
        if name not in _PAIRING or len(call.inputs) < 2:
            return False
        first, second = call.inputs[:2]
        return not (first.is_nested or second.is_nested) and first.shape != second.shape

    def _pass_on(self, pairs: _Pairs, name: str, inputs: list[Tensor], result: Tensor, is_loss: bool) -> None:
        """To an operation's result, unless the operation treats the pairs as pairs."""
        if any(tensor.numel() >= pairs.size and self._pairs_in(tensor) is None for tensor in inputs):
            return  # a mask or a weight for each pair
        if is_loss or result.numel() == 1:
            if name not in ("min", "max") and result.grad_fn is not None:
                self._reduced.append((pairs.evidence, self.records.identify(result)))
        elif result.numel() >= pairs.size or name in ("sum", "mean"):
            has_every_pair = result.numel() >= pairs.count  # as after a sum over the features of each
            size = min(pairs.size, result.numel()) if has_every_pair else pairs.size
            self._pairs[self.records.of(result).key] = replace(pairs, size=size)

    def before_backward(self, checked: CheckedCall) -> Iterator[AllPairs | LossSeen]:
        averages, self._averages = self._averages, []
        if any(checked.built.node_of(identity) is not None for identity in averages):
            yield LossSeen()
        reduced, self._reduced, self._pairs = self._reduced, [], {}
        for evidence, identity in reduced:
            if (node := checked.built.node_of(identity)) is not None:
                yield replace(evidence, node=node)

    def _pairs_in(self, tensor: Tensor) -> _Pairs | None:
        record = self.records.get(tensor) if self._pairs else None
        return None if record is None else self._pairs.get(record.key)

    def _new_pairs(self, call: OperationCall, inputs: list[Tensor], is_loss: bool) -> _Pairs | None:
        name, where = call.operation.name, call.origin.where
        if len(inputs) < 2 or name not in _PAIRING:
            return None
        first, second = inputs[:2]
        # Whoever writes out both axes, as in `a[:, None] - b[None, :]`, means it.
        if (
            first.numel() != second.numel()
            or first.shape == second.shape
            or (first.dim() == second.dim() and not is_loss)
        ):
            return None
        shape = tuple(torch.broadcast_shapes(first.shape, second.shape))
        if math.prod(shape) <= first.numel() or torch.equal(
            first.detach().flatten(), second.detach().flatten().to(first)
        ):
            return None  # a tensor that is compared with itself
        spelled_out = not is_loss and self._last_widened in ((id(tensor), where.site.location) for tensor in inputs)
        evidence = AllPairs(name, where.site, (tuple(first.shape), tuple(second.shape)), shape, spelled_out=spelled_out)
        evidence.has_uniform_operand = any(bool((found == found.flatten()[0]).all()) for found in (first, second))
        return _Pairs(evidence, math.prod(shape), (math.prod(shape) // first.numel()) ** 2)


def _adds_an_axis(call: OperationCall) -> bool:
    """As `a[:, None]` and `a[:, 0, None]` do. `a[:, :1]` only keeps one."""
    index = call.args[1] if len(call.args) > 1 else None
    parts = index if isinstance(index, tuple) else (index,)
    return call.operation.name == "unsqueeze" or any(part is None for part in parts)
