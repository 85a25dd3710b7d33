"""The boxes of one drawing, and the links between them."""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Cut, Grad, Shape, Trace, size_of
from gradtrace_cli.pictures.folding.groups import NodeGroup
from gradtrace_cli.pictures.folding.marks import Mark
from gradtrace_cli.pictures.folding.opening import Unfolding
from gradtrace_cli.pictures.folding.selection import PictureSelection
from gradtrace_cli.report.text import Trouble, trouble_of

_MOST_PARALLEL_LINKS = 3
_MOST_LEAVES_ALIKE = 4
_MOST_LEAF_BOXES = 30

# "start": leaves, the source, or what comes from outside the module drawn. "onward": all that lies after that module.
# "absent": tensors that are not in the graph.
BoxKind = Literal["group", "start", "onward", "cut", "absent"]


@dataclass(eq=False)
class Box:
    """One box of a drawing: a group of operations, some tensors, or a cut."""

    kind: BoxKind
    group: NodeGroup | None = None
    tensors: list[int] = field(default_factory=list)  # unless it is a group
    cuts: list[Cut] = field(default_factory=list)  # of a group: the harmless ones inside it
    marks: list[Mark] = field(default_factory=list)  # the findings that lie here
    parameters: list[int] = field(default_factory=list)  # drawn inside it
    views: list[int] = field(default_factory=list)  # nodes after the group that only reshape its result
    troubles: Counter[Trouble] = field(default_factory=Counter)  # of the edges inside it that belong to a fault


@dataclass(eq=False)
class Link:
    """Some edges between two boxes. `source` is the earlier in the forward pass."""

    source: Box
    consumer: Box
    edges: list[int] = field(default_factory=list)
    kind: Literal["gradient", "bridge", "cut", "absent"] = "gradient"  # a bridge passes through what --hide took out


@dataclass
class Scene:
    """The boxes of one drawing and the links between them, with no words or layout yet."""

    selection: PictureSelection
    unfolding: Unfolding
    boxes: list[Box] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    of_node: dict[int, Box] = field(default_factory=dict)
    of_start: dict[int, Box] = field(default_factory=dict)  # by tensor

    @property
    def trace(self) -> Trace:
        return self.selection.trace

    def add(self, box: Box) -> Box:
        self.boxes.append(box)
        return box

    def box_of(self, tensor: int) -> Box | None:
        node = self.trace.tensors[tensor].node
        return self.of_start.get(tensor) or (None if node is None else self.of_node.get(node))


def build_scene(selection: PictureSelection, unfolding: Unfolding, *, bundle: bool, merge_views: bool) -> Scene:
    """Without `bundle`, every leaf that is not inside its layer has a box, however many there are."""
    trace = selection.trace
    scene = Scene(selection, unfolding)
    for group in unfolding.closed():
        host = _host_of_views(scene, group) if merge_views else None
        if host is not None:
            host.views.extend(group.nodes)
        scene.of_node.update(dict.fromkeys(group.nodes, host or scene.add(Box("group", group))))
    entering: dict[int, list[int]] = defaultdict(list)
    between: list[int] = []
    for node, box in scene.of_node.items():
        for edge in selection.inputs(node):
            tensor = trace.edges[edge].tensor
            maker = scene.box_of(tensor)
            if maker is None:
                entering[tensor].append(edge)
            elif maker is not box:
                between.append(edge)
            else:
                _count_trouble(selection, box, edge)
    between.extend(_place_starts(scene, entering, bundle))
    pairs: dict[tuple[Box, Box], list[int]] = defaultdict(list)
    for edge in sorted(between):
        source = scene.box_of(trace.edges[edge].tensor)
        assert source is not None
        pairs[source, scene.of_node[trace.edges[edge].consumer]].append(edge)
    if unfolding.top.kind != "whole":
        _add_onward(scene, pairs)
    for (source, consumer), edges in pairs.items():
        scene.links.extend(Link(source, consumer, part) for part in _parallel(selection, consumer, edges, bundle))
    return scene


def _host_of_views(scene: Scene, group: NodeGroup) -> Box | None:
    """A nameless reshape of a result that nothing else uses changes no norm, so it joins the box before it."""
    trace = scene.trace
    if group.kind not in ("op", "views") or group.marks or group.troubles:
        return None
    for index in group.nodes:
        node, result = trace.nodes[index], trace.outputs[index][0]
        if node.op not in operations.REARRANGEMENTS or node.custom or len(trace.inputs[index]) != 1:
            return None
        name = trace.tensors[result].name
        has_own_name = name is not None and name not in trace.names.modules
        if has_own_name or trace.tensors[result].summed is not None or len(trace.uses[result]) != 1:
            return None
    reshaped = trace.edges[trace.inputs[group.nodes[0]][0]].tensor
    return scene.box_of(reshaped) if len(trace.uses[reshaped]) == 1 else None


def _count_trouble(selection: PictureSelection, box: Box, edge: int) -> None:
    if trouble := selection.alarms.get(edge):
        box.troubles[trouble] += 1


def _place_starts(scene: Scene, entering: dict[int, list[int]], bundle: bool) -> list[int]:
    """Puts each tensor that enters the scene inside its layer or in a box. Gives the edges that leave those boxes."""
    trace = scene.trace
    users: dict[int, tuple[Box, ...]] = {}
    for tensor, edges in entering.items():
        boxes = tuple(dict.fromkeys(scene.of_node[trace.edges[edge].consumer] for edge in edges))
        if _is_inside_its_layer(scene, tensor, edges, boxes):
            for box in boxes:
                box.parameters.append(tensor)
            for edge in edges:
                _count_trouble(scene.selection, scene.of_node[trace.edges[edge].consumer], edge)
        else:
            users[tensor] = boxes
    crowded = bundle and len(users) > _MOST_LEAF_BOXES
    alike: dict[object, list[int]] = defaultdict(list)
    for tensor, boxes in users.items():
        key = boxes[0] if crowded else boxes
        alike[None if tensor == scene.selection.source else key].append(tensor)
    for tensors in alike.values():
        together = crowded or (bundle and len(tensors) > _MOST_LEAVES_ALIKE)
        parts = [tensors] if together else [[tensor] for tensor in tensors]
        for part in parts:
            scene.of_start.update(dict.fromkeys(part, scene.add(Box("start", tensors=part))))
    return [edge for tensor in users for edge in entering[tensor]]


def _is_inside_its_layer(scene: Scene, tensor: int, edges: list[int], boxes: tuple[Box, ...]) -> bool:
    """A weight that another module uses too, as a tied embedding is, stays outside: its branches are of interest."""
    trace = scene.trace
    facts = trace.tensors[tensor].facts
    if facts is None or not facts.parameter or tensor == scene.selection.source:
        return False
    if any(box.group is None or box.group.is_plain_code for box in boxes):
        return False
    if len(boxes) == 1 and len(edges) == len(trace.uses[tensor]):
        return True
    return len({trace.module_of(trace.edges[edge].consumer) for edge in edges} | {facts.module}) == 1


def _add_onward(scene: Scene, pairs: dict[tuple[Box, Box], list[int]]) -> None:
    trace = scene.trace
    onward = Box("onward")
    for node, box in scene.of_node.items():
        for tensor in trace.outputs[node]:
            for edge in scene.selection.uses(tensor):
                if trace.edges[edge].consumer not in scene.of_node:
                    pairs[box, onward].append(edge)
    if any(consumer is onward for _, consumer in pairs):
        scene.add(onward)


def _parallel(selection: PictureSelection, consumer: Box, edges: list[int], bundle: bool) -> list[list[int]]:
    """`x * x` has two links. The zero or NaN of a fault never shares one with a healthy edge."""
    trace = selection.trace
    is_operation = consumer.group is not None and consumer.group.kind == "op"
    if is_operation and (len(edges) <= _MOST_PARALLEL_LINKS or not bundle):
        return [[edge] for edge in edges]
    by_tensor = len({trace.edges[edge].tensor for edge in edges}) <= _MOST_PARALLEL_LINKS
    parts: dict[object, list[int]] = defaultdict(list)
    for edge in edges:
        parts[trace.edges[edge].tensor if by_tensor else None, selection.alarms.get(edge)].append(edge)
    return list(parts.values())


def summed_gradient(trace: Trace, edges: list[int]) -> tuple[Grad | None, bool]:
    """The gradient that some edges carry together, and whether that is exact. A trace keeps mostly norms, which do
    not add, so the answer may be only the largest of them."""
    grads = [grad for edge in edges if (grad := trace.edges[edge].grad) is not None]
    largest = max(grads, key=size_of, default=None)
    if len(edges) == 1 or largest is None or largest.norm == 0:
        return largest, True
    tensor = trace.edges[edges[0]].tensor
    if any(trace.edges[edge].tensor != tensor for edge in edges):
        return largest, False
    if _carry_whole_gradient(trace, tensor, edges):
        return trace.tensors[tensor].summed or trace.tensors[tensor].grad, True
    total = _sum_of_values(grads, largest.shape)
    return total or largest, total is not None


def _carry_whole_gradient(trace: Trace, tensor: int, edges: list[int]) -> bool:
    """A root has a gradient of its own, beside what its uses give it."""
    carrying = {edge for edge in trace.uses[tensor] if trouble_of(trace.edges[edge].grad) != "zero"}
    return carrying.issubset(edges) and tensor not in trace.roots


def _sum_of_values(grads: list[Grad], shape: Shape) -> Grad | None:
    """None unless they are small enough that the trace has their elements."""
    if not all(grad.finite and grad.packed is not None and grad.shape == shape for grad in grads):
        return None
    values = [sum(column) for column in zip(*(grad.values or () for grad in grads), strict=True)]
    return Grad(math.hypot(*values), shape, packed=array("d", values).tobytes())
