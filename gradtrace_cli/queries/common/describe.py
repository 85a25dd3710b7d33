"""Describes a tensor or a use of one in the user's terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from gradtrace_cli.model.trace import Location, Shape, Trace
from gradtrace_cli.names.indexing import INDEXED_ROOTS
from gradtrace_cli.queries.printing import Flat, Joined


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What users are told of a tensor: its name, and the operation and line that made it. The docs call it a step."""

    op: str | None
    name: str | None
    module: str | None
    location: Flat[Location | None]
    id: str | None
    label: str  # the name, or failing that the source or the id; it can be typed back in
    shape: Annotated[Shape | None, Joined("x")]
    library: Location | None  # the line of a library that the user's line called

    @property
    def file(self) -> str | None:
        return self.location.file if self.location else None

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    @property
    def description(self) -> str:
        """The label, and where that is only a node id, what the node is."""
        if self.name or self.label.partition(".")[0] != self.id:
            return self.label
        return f"{self.label} ({self.op} in {self.module})" if self.module else f"{self.label} ({self.op})"


def describe_tensor(trace: Trace, tensor: int, name: str | None = None) -> TensorInfo:
    found, site = trace.tensors[tensor], trace.site_of(tensor)
    name = name or found.name
    library = site.library if site.frames else None
    owner = found.facts.module if found.facts else None
    if found.node is None:
        return TensorInfo(None, name, owner, site.location, None, name or trace.name_of(tensor), found.shape, library)
    node = trace.nodes[found.node]
    module = owner if node.is_leaf else trace.module_of(found.node)
    label = name or label_of(trace, tensor)
    return TensorInfo(node.op, name, module, site.location, node.id, label, found.shape, library)


def label_of(trace: Trace, tensor: int) -> str:
    found = trace.tensors[tensor]
    if found.name is None and found.node is not None:
        expression = trace.nodes[found.node].site.expression
        if expression and trace.expression_results.get(expression) == [tensor]:
            return expression
    return trace.name_of(tensor)


def describe_use(trace: Trace, edge: int) -> TensorInfo:
    """The operation that used a tensor, under the name of what it went on to make."""
    consumer = trace.edges[edge].consumer
    first = tensor = next((t for t in trace.outputs[consumer] if trace.uses[t]), trace.outputs[consumer][0])
    step, site = describe_tensor(trace, first), trace.nodes[consumer].site
    last_of_call = first
    # A Linear transposes its weight before it multiplies, and `(2 * x).tanh()` has a nameless product.
    while trace.tensors[tensor].name is None and len(trace.uses[tensor]) == 1:
        following = trace.edges[trace.uses[tensor][0]].consumer
        same_call = trace.nodes[following].site is site and trace.nodes[following].call == trace.nodes[consumer].call
        if len(trace.outputs[following]) != 1 or not (same_call or len(trace.inputs[following]) == 1):
            break
        tensor = trace.outputs[following][0]
        last_of_call = tensor if same_call else last_of_call
    name = trace.tensors[tensor].name
    label = name or label_of(trace, last_of_call)
    return TensorInfo(step.op, name, step.module, step.location, step.id, label, step.shape, step.library)


def names_of_roots(trace: Trace) -> str:
    return trace.about.get(INDEXED_ROOTS) or ", ".join(label_of(trace, root) for root in trace.roots)


def some_of(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
