"""What a watched run shows besides its graphs, as plain values for the findings to reason about."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradtrace_cli.model.trace import Location, Site, Trace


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


@dataclass(slots=True)
class Group:
    """One parameter group of an optimizer."""

    keys: list[int]
    own_rate: bool  # its learning rate is not that of the other groups


@dataclass(slots=True)
class OptimizerFacts:
    key: int
    site: Site
    order: int  # comparable with LeafState.order
    groups: list[Group]

    @property
    def keys(self) -> list[int]:
        return [key for group in self.groups for key in group.keys]


@dataclass(slots=True)
class OptimizerStep:
    optimizer: OptimizerFacts
    site: Site
    cleared: dict[int, Site]  # parameters whose gradient was wiped after it arrived, and where
    by_hand: set[int]  # parameters that backward missed, and whose .grad the script filled itself


@dataclass(slots=True)
class LeafState:
    """The circumstances of a leaf, which tell a fault from a choice."""

    order: int = 0  # larger if it was made later
    fingerprint: object = None  # changes when its values do
    training: bool = True  # its module is in training mode
    loaded: bool = False  # its values came from a state dict
    unregistered: bool = False  # it hangs off a module as a plain attribute, or in a plain list or dict
    frozen_by_default: bool = False  # a constructor froze it without being asked
    unfreeze_attempt: Site | None = None  # `module.requires_grad = True`, which does nothing
    written_at: Site | None = None  # the user's last in-place write to it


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


@dataclass(slots=True)
class Overwrite:
    """A tensor that backward needs and that was changed in place."""

    node: int | None
    tensor: int | None
    how: str | None
    site: Site


@dataclass(slots=True)
class Failure:
    """An error that PyTorch raised about a tensor's place in the graph."""

    kind: str  # no_history, not_leaf or leaf_inplace
    operation: str
    tensor: int
    site: Site


@dataclass
class Observation:
    """One backward call, or with `ran` false and no roots, the state in which the script died."""

    trace: Trace
    ran: bool = False
    error: str | None = None
    asked: list[int] | None = None  # the inputs of autograd.grad or backward(inputs=...)
    scaled: bool = False
    states: dict[int, LeafState] = field(default_factory=dict)  # by tensor
    optimizers: list[OptimizerFacts] = field(default_factory=list)
    poison: dict[int, NonFinite] = field(default_factory=dict)  # by node
    root_nonfinite: NonFinite | None = None
    singular: dict[int, str] = field(default_factory=dict)  # by node: its saved value where the derivative blew up
    backward_returns: dict[int, Location] = field(default_factory=dict)  # by edge: a custom backward's `return`
    carried: list[Carried] = field(default_factory=list)
    accumulators: list[Accumulator] = field(default_factory=list)
    overwrite: Overwrite | None = None
    failure: Failure | None = None
    grad_reads: list[tuple[int, Site]] = field(default_factory=list)  # non-leaves whose .grad the user read
    root_is_zero: bool = False
    built_at: dict[int, Site] = field(default_factory=dict)  # by call, for torch's own layers
    stuck_at: int | None = None  # the node at which backward raised, if it has no derivative
    never_stepped: set[int] = field(default_factory=set)  # optimizers that nothing in the source could step
