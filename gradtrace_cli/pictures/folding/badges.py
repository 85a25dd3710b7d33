"""Gives each finding to the boxes that hold its place."""

from __future__ import annotations

from collections import Counter, defaultdict

from gradtrace_cli.model.corridor import layer_outputs
from gradtrace_cli.pictures.folding.scene import Box, Scene


def add_badges(scene: Scene) -> None:
    if not scene.selection.marks:
        return
    holders: dict[int, list[Box]] = defaultdict(list)  # by tensor
    for box in scene.boxes:
        for tensor in (*box.tensors, *box.parameters):
            holders[tensor].append(box)
    for mark in scene.selection.marks:
        boxes = [scene.of_node.get(node) for node in mark.nodes]
        if mark.is_gradual:  # where it is worst, and where several layers of it are folded
            layers = Counter(filter(None, boxes))
            boxes = [box for place, box in enumerate(layers) if place == 0 or layers[box] > 1]
        boxes += [box for box in scene.boxes if any(cut in mark.cuts for cut in box.cuts)]
        for tensor in mark.tensors:
            boxes += holders.get(tensor) or _nearest(scene, tensor)
        for marked in filter(None, dict.fromkeys(boxes)):
            marked.marks.append(mark)


def _nearest(scene: Scene, tensor: int) -> list[Box | None]:
    """The box that made a tensor. A parameter, which --from leaves out, goes to the boxes that use it."""
    trace = scene.trace
    node = trace.tensors[tensor].node
    if node is not None and trace.nodes[node].is_leaf:
        return [scene.of_node.get(trace.tensors[made].node or 0) for made in layer_outputs(trace, tensor)]
    return [scene.box_of(tensor)]
