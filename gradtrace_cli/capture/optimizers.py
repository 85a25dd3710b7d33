"""TensorRecords which parameters each optimizer holds, and when it steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtrace_cli.capture.gradients.arithmetic import norm_of
from gradtrace_cli.capture.observer import Observer
from gradtrace_cli.capture.operations import Operation
from gradtrace_cli.capture.records import next_order, tensors_in
from gradtrace_cli.model.evidence import Group, OptimizerFacts, OptimizerStep
from gradtrace_cli.source.positions import CodePosition
from gradtrace_cli.source.scope import Scope
from gradtrace_cli.torch_compat.patches import Patches
from gradtrace_cli.torch_compat.tensors import modes_disabled


class Optimizers:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._known: weakref.WeakKeyDictionary[Optimizer, tuple[int, CodePosition]] = weakref.WeakKeyDictionary()
        self._stepping: list[tuple[CodePosition, bool]] = []  # a subclass's step may call its parent's
        self.cleared: dict[int, CodePosition] = {}  # gradients wiped since the last backward call
        self.lacks_gradient: Callable[[int], bool] = lambda key: False  # as far as backward calls have shown
        self._norms_by_hand: dict[int, float] = {}
        self._by_hand: set[int] = set()
        self.on_step: Callable[[OptimizerStep], None] | None = None

    def install(self, patches: Patches) -> None:
        patches.wrap(Optimizer, "add_param_group", self._add_group)
        patches.wrap(Optimizer, "zero_grad", self._zero_grad)
        patches.wrap(nn.Module, "zero_grad", self._zero_grad)
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))

    def adopt(self, optimizer: Optimizer) -> None:
        """For one that was made before the watch began."""
        self._known.setdefault(optimizer, (next_order(), self._observer.positions.top))

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for optimizer in self._known for parameter in _parameters(optimizer)]

    def named_in(self, scope: Scope) -> dict[int, str]:
        """By key, the variable that holds each optimizer."""
        return {key: name for optimizer, (key, _) in self._known.items() for name in scope.names_of(optimizer)}

    def describe_all(self) -> list[OptimizerFacts]:
        return [self._describe(optimizer) for optimizer in self._known]

    def _describe(self, optimizer: Optimizer) -> OptimizerFacts:
        key, where = self._known[optimizer]
        rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups]
        groups = [
            Group([self._observer.records.of(parameter).key for parameter in group["params"]], rates.count(rate) == 1)
            for group, rate in zip(optimizer.param_groups, rates, strict=True)
        ]
        return OptimizerFacts(key, where.site, key, groups)

    def _add_group(self, original: Callable[..., None], optimizer: Optimizer, group: dict[str, Any]) -> None:
        observer = self._observer
        where = observer.here()
        self._known.setdefault(optimizer, (next_order(), where))
        with observer.aside():
            try:
                original(optimizer, group)
            except ValueError:
                for tensor in tensors_in(group):
                    if not tensor.is_leaf:
                        observer.failed = (Operation("optimizer"), tensor, where)
                raise

    def _zero_grad(self, original: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        observer = self._observer
        if not observer.listening:
            return original(owner, *args, **kwargs)
        where = observer.here()
        with observer.aside():
            if self.on_step is not None:
                for parameter in _parameters(owner) if isinstance(owner, Optimizer) else owner.parameters():
                    if parameter.is_leaf and parameter.grad is not None:
                        self.cleared[observer.records.of(parameter).key] = where
            return original(owner, *args, **kwargs)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        observer = self._observer
        where = observer.here()
        self._known.setdefault(optimizer, (next_order(), where))
        self._stepping.append((where, observer.busy))
        if observer.listening:
            observer.busy = True
            self._by_hand = self._given_by_hand(optimizer)
            args = tuple(self._observed(value) if index == 1 else value for index, value in enumerate(args))
            kwargs = {name: self._observed(value) if name == "closure" else value for name, value in kwargs.items()}
        return args, kwargs

    def _given_by_hand(self, optimizer: Optimizer) -> set[int]:
        """Master weights, A3C and Reptile fill `.grad` themselves. One that is merely left over does not change."""
        found = set()
        for parameter in _parameters(optimizer):
            key = self._observer.records.of(parameter).key
            if self.lacks_gradient(key) and parameter.is_leaf and parameter.grad is not None:
                norm = norm_of(parameter.grad)
                if norm not in (0, self._norms_by_hand.get(key)):
                    found.add(key)
                self._norms_by_hand[key] = norm
        return found

    def _observed(self, closure: Any) -> Any:
        """The step's own arithmetic is of no interest, but LBFGS and Lightning run the model inside it."""

        def observed(*args: Any, **kwargs: Any) -> Any:
            self._observer.busy = False
            result = closure(*args, **kwargs)
            self._observer.busy = True
            return result

        return observed if callable(closure) and not isinstance(closure, nn.Module) else closure

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        observer = self._observer
        where, observer.busy = self._stepping.pop()
        with modes_disabled():
            for parameter in _parameters(optimizer):
                observer.writes.record(parameter, "the optimizer's step", where)
                if observer.values is not None:
                    observer.values.last_step[observer.records.of(parameter).key] = where
            if self.on_step is not None:
                cleared = {key: at.site for key, at in self.cleared.items()}
                self.on_step(OptimizerStep(self._describe(optimizer), where.site, cleared, self._by_hand))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]
