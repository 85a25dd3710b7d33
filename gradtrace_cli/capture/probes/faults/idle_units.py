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
from gradtrace_cli.numerics.arithmetic import is_plain
from gradtrace_cli.numerics.transfers import fetched
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.torch_compat.nodes import grad_fn_name

_WINDOW = 5  # calls; a unit is dead if it is silent in all of them
_MOST_USES = 128  # of one line in one forward pass
_SATURATED = 0.995  # of a tanh; its slope there is a hundredth of that at 0
_WIDENS_CHANNELS = operations.BATCH_NORMS | {"convolution", "group_norm"}
_LAYERS = operations.MATRIX_PRODUCTS | operations.NORM_LAYERS | {"add", "sub", "view"}


class UnitActivity(Probe):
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
        maker = result.grad_fn.next_functions[0][0]
        made_by = operation_of(grad_fn_name(maker)) if maker else ""
        self._uses[where] += 1
        if made_by not in _LAYERS or result.dim() < 2 or not result.numel() or not is_plain(result):
            return
        if self._uses[where] > _MOST_USES:
            return
        axis = 1 if made_by in _WIDENS_CHANNELS or result.dim() > 3 else result.dim() - 1
        values, others = result.detach(), [other for other in range(result.dim()) if other != axis]
        if name == "relu":
            activity = values.amax(others) > 0
        else:
            centred = values if name == "tanh" else 2 * values - 1
            activity = (centred.abs() < _SATURATED).float().mean(others)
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
