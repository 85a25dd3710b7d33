"""What probes report beside the graph, as plain values for the rules to judge."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from gradtrace_cli.model.corridor import layer_outputs
from gradtrace_cli.model.modules import ModuleUse
from gradtrace_cli.model.trace import Location, Site, TensorFacts, Trace

T = TypeVar("T")


@dataclass
class Backward:
    """One backward call. With `ran` false and no roots, it is the state in which the script ended or died."""

    trace: Trace
    ran: bool = False
    error: Error | None = None
    asked: list[int] | None = None  # the inputs of autograd.grad or backward(inputs=...)
    scale: float = 1.0  # GradScaler's factor
    evidence: list[object] = field(default_factory=list)  # only ever added to
    _by_kind: dict[tuple[type, int], list[Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def all(self, kind: type[T]) -> list[T]:
        key = (kind, len(self.evidence))  # rules ask again for each leaf, and there is evidence for each leaf
        if key not in self._by_kind:
            self._by_kind[key] = [value for value in self.evidence if isinstance(value, kind)]
        return list(self._by_kind[key])

    def first(self, kind: type[T]) -> T | None:
        return next(iter(self.all(kind)), None)

    def raised(self, cause: str) -> bool:
        return self.error is not None and self.error.cause == cause

    @cached_property
    def leaves(self) -> dict[int, LeafState]:
        return {state.tensor: state for state in self.all(LeafState)}

    @cached_property
    def weight_outputs(self) -> dict[int, list[int]]:
        """For each weight matrix or kernel, what its uses made."""
        tensors = self.trace.tensors
        parameters = sorted(index for index, state in self.leaves.items() if state.facts.parameter)
        return {leaf: layer_outputs(self.trace, leaf) for leaf in parameters if len(tensors[leaf].shape or ()) > 1}

    @cached_property
    def modules(self) -> ModuleUse:
        return ModuleUse(self.trace)

    @cached_property
    def learning(self) -> set[int]:
        """The leaves that are meant to learn: those in an optimizer, or with none, all that are no copies."""
        optimized = {key for optimizer in self.all(OptimizerFacts) for key in optimizer.keys}
        if optimized:
            return {index for index, state in self.leaves.items() if state.facts.key in optimized}
        return {index for index, state in self.leaves.items() if not state.facts.cuts}


@dataclass(frozen=True, slots=True)
class Error:
    """An exception that the script raised or ran into."""

    text: str
    cause: str | None = None  # one of those in torch_compat/errors.py


@dataclass(slots=True)
class LeafState:
    """The circumstances of a leaf, which tell a fault from a choice."""

    tensor: int
    facts: TensorFacts
    fingerprint: object = None  # changes when its values do
    all_zero: bool = False
    training: bool = True  # its module is in training mode
    loaded: bool = False  # its values came from elsewhere, and were not drawn here
    unregistered: bool = False  # it hangs off a module as a plain attribute, or in a plain list or dict
    made_in_forward: bool = False
    freezing_default: tuple[str, str] | None = None  # the function that froze it unasked, and the flag that decides
    unfreeze_attempt: Site | None = None  # `module.requires_grad = True`, which does nothing
    ever_unfrozen: bool = False  # it was frozen, and then set to require grad again
    written_at: Site | None = None  # the last in-place write to it, other than an optimizer's


@dataclass(slots=True)
class ModuleSites:
    """Where each module was built, by its path."""

    built_at: dict[str, Site]
    layers: dict[int, Site]  # the same by call, for torch's own layers


@dataclass(slots=True)
class Group:
    """One parameter group of an optimizer."""

    keys: list[int]
    own_rate: bool = False  # its learning rate is not that of the other groups


@dataclass(slots=True)
class OptimizerFacts:
    """One optimizer: where it was made, and which leaves it holds."""

    key: int  # like those of tensors, it is larger if it was made later
    site: Site
    groups: list[Group]

    @property
    def keys(self) -> list[int]:
        return [key for group in self.groups for key in group.keys]


@dataclass(frozen=True, slots=True)
class NonFinite:
    """The first operation to make a NaN or inf in the forward pass."""

    op: str
    site: Site
    nans: int
    infs: int
    size: int
    value: str  # "nan", "inf" or "-inf"
    dtype: str
    operands: tuple[str, ...] = ()  # the inputs at the first bad element
    # "made" by the operation, written on purpose as a "mask", or already there in the "data" or after a "step"
    source: str = "made"
    masked_at: Site | None = None  # where an inf among its inputs was put in on purpose
    module: str | None = None


@dataclass(slots=True)
class ForwardValues:
    """Where the forward pass was not finite."""

    nodes: dict[int, NonFinite] = field(default_factory=dict)
    root: NonFinite | None = None
    root_is_zero: bool = False


@dataclass(slots=True)
class SingularValue:
    """What a node had saved, at an element where its derivative was not finite."""

    node: int
    operand: str
    value: float


@dataclass(slots=True)
class BackwardReturn:
    """The line of a custom backward that gave an edge its gradient."""

    edge: int
    location: Location


@dataclass(slots=True)
class LossSeen:
    """Says that the probes saw a loss function, sum or mean of this backward call's graph being computed."""


@dataclass(slots=True)
class Derivative:
    """A derivative that was taken in the forward pass, and that the loss depends on."""

    site: Site
    behind: set[int]  # the keys of the leaves that the differentiated value depends on


@dataclass(slots=True)
class Carried:
    """A tensor whose history an earlier backward call has been through."""

    tensor: int
    earlier_call: Site
    earlier_use: Site | None  # how that call's loss used it
    same_line: bool  # both calls are the same line of a loop
    made_once: bool  # it was computed before the first step, outside the loop


@dataclass(slots=True)
class Accumulator:
    """A variable that keeps the graphs of several backward calls alive."""

    name: str
    calls: int
    certain: bool  # False while it might be a mere comparison of two steps
    location: Location | None
    is_container: bool = False  # a list or dict of results, and not a running total
    oldest: int = 0  # the number of backward calls that came before its oldest entry


@dataclass(slots=True)
class Overwrite:
    """A tensor that backward needs and that was changed in place."""

    node: int | None
    tensor: int | None
    how: str | None
    site: Site
    by_optimizer: bool = False


@dataclass(slots=True)
class Misuse:
    """A tensor that was taken for what it is not. Its `.grad` was read, or torch raised an error about it."""

    operation: str  # "grad" for a read, "optimizer", or the name of the operation that raised
    tensor: int
    site: Site
    updated_by_gradient: bool = False  # it was computed from a `.grad`, as in `w = w - lr * w.grad`
