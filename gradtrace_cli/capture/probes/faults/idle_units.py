"""Counts the dead units of each ReLU, and the saturated values of each sigmoid and tanh."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradtrace_cli.capture.events import CheckedCall, OperationCall
from gradtrace_cli.capture.records import Identity
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.model import operations
from gradtrace_cli.model.experiments import IdleUnits
from gradtrace_cli.model.operations import operation_of
from gradtrace_cli.numerics.layouts import is_plain
from gradtrace_cli.numerics.transfers import fetched
from gradtrace_cli.numerics.units import CHANNELS_FIRST, highest_by_unit, unsaturated_by_unit
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.nodes import grad_fn_name

_WINDOW = 5  # calls; a unit is dead if it is silent in all of them
_MOST_USES = 128  # of one line in one forward pass
_LAYERS = operations.MATRIX_PRODUCTS | operations.NORM_LAYERS | {"add", "sub", "view"}


class UnitActivity(Probe):
    """The probe that finds the units of an activation which pass no gradient on, over the last few backward calls."""

    provides = (IdleUnits,)
    costly = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._uses: Counter[CodePosition] = Counter()
        # For each place and call: how active each unit was, and over how many samples.
        self._windows: dict[Hashable, deque[tuple[Tensor, int]]] = defaultdict(partial(deque, maxlen=_WINDOW))
        self._current: list[tuple[Hashable, Identity, str]] = []

    def after_operation(self, call: OperationCall) -> None:
        name, result, where = call.operation.name, call.result, call.origin.where
        if name not in ("relu", "sigmoid", "tanh") or not isinstance(result, Tensor) or result.grad_fn is None:
            return
        self._uses[where] += 1
        if self._uses[where] > _MOST_USES:
            return
        maker = result.grad_fn.next_functions[0][0]
        made_by = operation_of(grad_fn_name(maker)) if maker else ""
        if made_by not in _LAYERS or result.dim() < 2 or not result.numel() or not is_plain(result):
            return
        activity = _activity_of(name, result.detach(), made_by in CHANNELS_FIRST)
        place = (where, self._uses[where], len(activity))
        self._windows[place].append((activity, result.numel() // len(activity)))
        self._current.append((place, self.records.identify(result), name))

    def before_backward(self, checked: CheckedCall) -> Iterator[IdleUnits]:
        current, self._current, self._uses = self._current, [], Counter()
        found, fractions = [], []
        for place, identity, name in current:
            if (node := checked.built.node_of(identity)) is not None:
                activities, counts = zip(*self._windows[place], strict=True)
                stacked = torch.stack(activities)
                fractions.append(1 - (stacked.any(0) if name == "relu" else stacked).float().mean().reshape(1))
                found.append(IdleUnits(node, place, 0.0, stacked.shape[1], sum(counts)))
        for units, (fraction,) in zip(found, fetched(fractions), strict=True):
            yield replace(units, fraction=fraction)


def _activity_of(activation: str, output: Tensor, has_channels_first: bool) -> Tensor:
    """For each unit: whether a ReLU fired at all, or how often a sigmoid or tanh had a slope."""
    if activation == "relu":
        return highest_by_unit(output, has_channels_first) > 0
    as_tanh = output if activation == "tanh" else 2 * output - 1
    return unsaturated_by_unit(as_tanh, has_channels_first)
