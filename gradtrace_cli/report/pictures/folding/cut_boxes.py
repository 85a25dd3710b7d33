"""Adds what the graph itself lacks: the cuts, what lies behind them, and roots with no history."""

from __future__ import annotations

from gradtrace_cli.model.trace import Cut
from gradtrace_cli.report.pictures.folding.scene import Box, Link, Scene
from gradtrace_cli.report.pictures.folding.selection import starved_leaves

MOST_CUTS = 4  # each can take three boxes; the others share one


def add_cut_boxes(scene: Scene, every_cut: bool) -> None:
    selection, trace = scene.selection, scene.trace
    whole = scene.unfolding.top.kind == "whole"
    if whole:
        lone = [root for root in trace.roots if scene.box_of(root) is None and selection.source in (None, root)]
        if lone:
            box = scene.add(Box("absent" if trace.tensors[lone[0]].node is None else "start", tensors=lone))
            scene.of_start.update(dict.fromkeys(lone, box))
    cuts = [cut for cut in selection.cuts if whole or any(node in scene.of_node for node in cut.consumers)]
    cuts.sort(key=lambda cut: not starved_leaves(trace, cut))
    apart = len(cuts) if every_cut or len(cuts) == MOST_CUTS + 1 else MOST_CUTS
    behind: dict[tuple[int, ...], Box] = {}  # the boxes of tensors outside the graph, which several cuts may share
    for cut in cuts[:apart]:
        _add_origin(scene, cut, _add_cut(scene, [cut]), behind)
    if cuts[apart:]:
        _add_cut(scene, cuts[apart:])
    if whole and selection.source is None:
        explained = {leaf for cut in cuts[:apart] for leaf in cut.upstream}
        unreached = [
            tensor
            for tensor in dict.fromkeys(trace.names.parameters.values())
            if trace.tensors[tensor].node is None and tensor not in explained
        ]
        if unreached:
            scene.add(Box("absent", tensors=unreached))


def _add_cut(scene: Scene, cuts: list[Cut]) -> Box:
    trace = scene.trace
    box = scene.add(Box("cut", cuts=cuts))
    consumers: list[Box | None] = [scene.of_node.get(node) for cut in cuts for node in cut.consumers]
    if not any(consumers):
        bare = [root for root in trace.roots if trace.tensors[root].node is None]
        consumers = [scene.box_of(root) for root in bare or trace.roots]
    scene.links.extend(Link(box, consumer, kind="cut") for consumer in dict.fromkeys(consumers) if consumer)
    return box


def _add_origin(scene: Scene, cut: Cut, box: Box, behind: dict[tuple[int, ...], Box]) -> None:
    """Links a cut's box to the tensor that was cut, and to the leaves that the cut leaves without a gradient."""

    def absent(*tensors: int) -> Box:
        if tensors not in behind:
            behind[tensors] = scene.add(Box("absent", tensors=list(tensors)))
        return behind[tensors]

    trace = scene.trace
    if cut.source is not None:
        source = scene.box_of(cut.source) or next((b for b in scene.boxes if cut.source in b.parameters), None)
        if source is None and trace.tensors[cut.source].node is None:
            source = absent(cut.source)
        if source is not None:
            scene.links.append(Link(source, box, kind="absent"))
            if source.kind == "absent":  # the leaves then hang from this box, and not from the cut's
                box = source
    starved = sorted(t for t in starved_leaves(trace, cut) if t != cut.source and trace.tensors[t].node is None)
    if starved and not any(link.source is behind.get(tuple(starved)) and link.consumer is box for link in scene.links):
        scene.links.append(Link(absent(*starved), box, kind="absent"))
