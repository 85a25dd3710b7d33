"""One forward and backward pass as plain values.

Nodes, tensors, edges, calls and cuts refer to each other by their position in the lists of `Trace`.
Nodes are in forward order: each comes after the nodes that made its inputs.
"""

from __future__ import annotations

import math
import os
from array import array
from dataclasses import dataclass, field, replace
from functools import cached_property

from gradtrace_cli.model.operations import LEAF_NODE, operation_of

MOST_VALUES = 64
SKETCH_SIZE = 16
MOST_NODES = 2_000_000  # unless --max-nodes says otherwise

Shape = tuple[int, ...]


@dataclass(slots=True)
class Grad:
    """What is kept of a gradient. `norm` is 0 only if every element is."""

    norm: float
    shape: Shape
    nans: int = 0
    infs: int = 0
    packed: bytes | None = None  # float32s or float64s; a list of floats would take several times the memory
    sketch: bytes | None = None  # of a larger one: float64 random projections, which let `diff` see a turn

    @property
    def values(self) -> list[float] | None:
        """The elements, flat, if the gradient is real and has at most MOST_VALUES of them."""
        if self.packed is None:
            return None
        return array("f" if len(self.packed) == 4 * self.size else "d", self.packed).tolist()

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Location:
    """One line of source."""

    file: str
    line: int
    function: str = ""
    text: str = ""

    @property
    def in_torch(self) -> bool:
        return "/torch/" in self.file.replace("\\", "/")

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@dataclass(frozen=True, slots=True)
class Site:
    """Where something happened: the user's frames, innermost first, and the library line below them."""

    frames: tuple[Location, ...] = ()
    library: Location | None = None
    expression: str | None = None  # the source of the innermost user expression, such as "2 * x"

    @property
    def location(self) -> Location | None:
        return self.frames[0] if self.frames else self.library


NOWHERE = Site()


@dataclass(slots=True)
class Call:
    """One call of a module. The path of a lone model is "", and None where the module has no name."""

    module: str | None
    kind: str
    parent: int | None
    site: Site = NOWHERE
    output: int | None = None


@dataclass(slots=True)
class Node:
    """One autograd node. `number` is the n17 that users see; it stays the same under --to."""

    grad_fn: str
    number: int
    site: Site = NOWHERE
    call: int | None = None
    custom: bool = False  # its backward is Python code

    @property
    def op(self) -> str:
        return self.grad_fn.removesuffix("Backward") if self.custom else operation_of(self.grad_fn)

    @property
    def id(self) -> str:
        return f"n{self.number}"

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn == LEAF_NODE


@dataclass(slots=True)
class TensorFacts:
    """What is known of a leaf, or of a tensor outside the graph, beyond what the graph says."""

    key: int = -1  # the same tensor has the same key at every backward call of a run
    requires_grad: bool = False
    is_leaf: bool = True
    parameter: bool = False
    module: str | None = None  # the path of the module that owns it
    model: str | None = None  # the name of the outermost module that owns it
    site: Site = NOWHERE
    frozen_at: Site | None = None
    cuts: tuple[int, ...] = ()  # the cuts that its value came through


@dataclass(slots=True)
class Tensor:
    """One output of a node, or with no node, a named tensor that the roots do not depend on."""

    node: int | None
    slot: int
    shape: Shape | None
    dtype: str = ""
    device: str = ""
    name: str | None = None
    grad: Grad | None = None
    facts: TensorFacts | None = None
    # Set only where a hook changed the gradient: the sum of its edges, and `grad` less that sum.
    summed: Grad | None = None
    adjustment: Grad | None = None


@dataclass(slots=True)
class Edge:
    """One use of a tensor, and the gradient that comes back from that use before it is summed."""

    tensor: int
    consumer: int
    slot: int  # position among the consumer's inputs; -1 for a use hidden inside a custom Function's backward
    grad: Grad | None = None
    cosine: float | None = None  # with the tensor's whole gradient; read it through Trace.cosine_of


@dataclass(slots=True)
class Cut:
    """A place where a value left the graph. Repeats of the same line are one cut."""

    kind: str  # findings/rules/cut.py explains each
    how: str  # as the user would spell it, such as ".detach()"
    site: Site  # the line to edit
    op_site: Site  # where the value was computed; differs from `site` when grad mode was switched elsewhere
    order: int = 0  # larger if it last happened later
    source: int | None = None  # the tensor that was cut, if the trace has it
    upstream: tuple[int, ...] = ()  # the leaves that the value depended on
    consumers: tuple[int, ...] = ()  # the nodes that then took the value as a constant
    feeds_root: bool = False
    added_at: tuple[int, ...] = ()  # those consumers that add it to something that was not its own source
    view: bool = False  # it made a view, which claims requires_grad=True
    replaced: bool = False  # an update: the result, computed from a leaf and its `.grad`, took that leaf's place


@dataclass(slots=True)
class Local:
    """The values that one local variable held, oldest first."""

    function: str
    name: str
    values: list[int]
    argument: bool = False  # it was only ever passed in, never assigned
    visible: bool = False  # its function was running at the backward call


@dataclass
class Names:
    """What the user calls the tensors and modules of a trace."""

    variables: dict[str, int] = field(default_factory=dict)  # as seen from the backward call
    module_variables: dict[str, str] = field(default_factory=dict)  # variable -> module path
    parameters: dict[str, int] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)  # every module path -> its class
    locals: list[Local] = field(default_factory=list)


@dataclass(slots=True)
class EditedEdge:
    """An edge that `--edit` changed, with its gradient before and after."""

    edit: str
    edge: int
    before: Grad | None
    after: Grad | None


@dataclass(frozen=True, slots=True)
class NodeRef:
    """A node of one backward call. A finding may outlive that call, and its other fields show if another has it too."""

    node: int
    grad_fn: str
    module: str | None


@dataclass(slots=True)
class Finding:
    """One root cause. With severity "note" it looks deliberate and fails nothing."""

    kind: str
    severity: str
    message: str
    location: Location | None
    tensors: list[str]
    fix: str = ""
    evidence: list[str] = field(default_factory=list)
    related: list[tuple[str, Location]] = field(default_factory=list)  # other lines, each with its part in it
    nodes: list[NodeRef] = field(default_factory=list)  # where it happens, if that is at some operations
    confirmed: str | None = None  # a sentence on the experiment that bore it out


@dataclass
class Trace:
    """One forward and backward pass as plain values: nodes, tensors, edges, names, lines and gradient norms."""

    nodes: list[Node] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    names: Names = field(default_factory=Names)
    edits: list[EditedEdge] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # whatever was approximated, hidden or altered
    about: dict[str, str] = field(default_factory=dict)  # target, torch version, step, rank
    site: Site = NOWHERE  # the backward call

    @cached_property
    def uses(self) -> list[list[int]]:
        """For each tensor, the edges that leave it."""
        return _group([edge.tensor for edge in self.edges], len(self.tensors))

    @cached_property
    def inputs(self) -> list[list[int]]:
        """For each node, the edges that enter it."""
        return _group([edge.consumer for edge in self.edges], len(self.nodes))

    @cached_property
    def outputs(self) -> list[list[int]]:
        """For each node, the tensors that it made."""
        return _group([tensor.node for tensor in self.tensors], len(self.nodes))

    @cached_property
    def expression_results(self) -> dict[str, list[int]]:
        """For the source text of each expression, the tensors that it gave."""
        results: dict[str, list[int]] = {}
        for index, tensor in enumerate(self.tensors):
            expression = None if tensor.node is None else self.nodes[tensor.node].site.expression
            if expression and self._ends_its_expression(index):
                results.setdefault(expression, []).append(index)
        return results

    @cached_property
    def cuts_of_value(self) -> dict[int, list[int]]:
        """For each tensor whose value left the graph, the cuts that it went through."""
        found: dict[int, list[int]] = {}
        for index, cut in enumerate(self.cuts):
            for tensor in {*cut.upstream, *([] if cut.source is None else [cut.source])}:
                found.setdefault(tensor, []).append(index)
        return found

    @cached_property
    def results_of_cut(self) -> dict[int, list[int]]:
        """For each cut, the leaves and the tensors outside the graph whose values came through it."""
        found: dict[int, list[int]] = {}
        for index, tensor in enumerate(self.tensors):
            for cut in tensor.facts.cuts if tensor.facts else ():
                found.setdefault(cut, []).append(index)
        return found

    def results_of(self, expression: str) -> list[int]:
        """One entry of `expression_results`, without the work for the others."""
        makers = {index for index, node in enumerate(self.nodes) if node.site.expression == expression}
        made = [index for index, tensor in enumerate(self.tensors) if tensor.node in makers]
        return [index for index in made if self._ends_its_expression(index)]

    def _ends_its_expression(self, index: int) -> bool:
        tensor, nodes, edges = self.tensors[index], self.nodes, self.edges
        node = nodes[tensor.node or 0]
        if node.is_leaf:
            return False
        if tensor.name or index in self.roots:
            return True
        return any(nodes[edges[edge].consumer].site.expression != node.site.expression for edge in self.uses[index])

    @property
    def leaves(self) -> list[int]:
        return list(self._leaves)

    @cached_property
    def _leaves(self) -> list[int]:
        makers = {index for index, node in enumerate(self.nodes) if node.grad_fn == LEAF_NODE}
        return [index for index, tensor in enumerate(self.tensors) if tensor.node in makers]

    def add_tensor(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        if "uses" in self.__dict__:
            self.uses.append([])
        if tensor.node is not None:
            self.__dict__.pop("outputs", None)
            self.__dict__.pop("_leaves", None)
        self.__dict__.pop("results_of_cut", None)
        return len(self.tensors) - 1

    def forget_index(self) -> None:
        """Call after adding nodes or edges."""
        for name in ("uses", "inputs", "outputs", "expression_results", "_leaves"):
            self.__dict__.pop(name, None)

    def copy(self) -> Trace:
        """A trace to which tensors and edits can be added without changing this one. The rows are shared."""
        return replace(self, tensors=list(self.tensors), edits=list(self.edits))

    def module_of(self, node: int) -> str | None:
        """The path of the innermost named module that was running when the node was made."""
        call = self.nodes[node].call
        while call is not None and self.calls[call].module is None:
            call = self.calls[call].parent
        return None if call is None else self.calls[call].module

    def refer_to(self, node: int) -> NodeRef:
        return NodeRef(node, self.nodes[node].grad_fn, self.module_of(node))

    def name_of(self, tensor: int) -> str:
        """A name that can be typed back in: the user's if there is one, else the node's id."""
        found = self.tensors[tensor]
        if found.name is not None or found.node is None:
            return found.name or "(unnamed)"
        node_id = self.nodes[found.node].id
        return f"{node_id}.{found.slot}" if len(self.outputs[found.node]) > 1 else node_id

    def site_of(self, tensor: int) -> Site:
        found = self.tensors[tensor]
        if found.facts is not None:
            return found.facts.site
        return NOWHERE if found.node is None else self.nodes[found.node].site

    def share_of(self, edge: int) -> float | None:
        """<g, G> / <G, G> for the edge's gradient g and its tensor's gradient G."""
        found = self.edges[edge]
        return share(found.grad, self.tensors[found.tensor].grad, self.cosine_of(edge))

    def cosine_of(self, edge: int) -> float | None:
        found = self.edges[edge]
        return found.cosine if found.grad and found.grad.finite and found.grad.norm else None


def norm_or_zero(grad: Grad | None) -> float:
    return 0.0 if grad is None else grad.norm


def size_of(grad: Grad | None) -> float:
    """For sorting: what is not finite is the largest, and what never arrived the smallest."""
    if grad is None:
        return -1.0
    return grad.norm if grad.finite else math.inf


def share(part: Grad | None, whole: Grad | None, cosine: float | None) -> float | None:
    if whole is None or not whole.finite or whole.norm == 0:
        return None
    if part is None or part.norm == 0:
        return 0.0
    return None if cosine is None else cosine * part.norm / whole.norm


def _group(owners: list[int] | list[int | None], count: int) -> list[list[int]]:
    groups: list[list[int]] = [[] for _ in range(count)]
    for item, owner in enumerate(owners):
        if owner is not None:
            groups[owner].append(item)
    return groups
