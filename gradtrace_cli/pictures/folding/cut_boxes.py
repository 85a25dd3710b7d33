"""Adds what the graph itself lacks: the cuts, what lies behind them, and roots with no history."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain

from gradtrace_cli.model.trace import Cut
from gradtrace_cli.pictures.folding.scene import Box, Link, Scene
from gradtrace_cli.pictures.folding.selection import starved_leaves
from gradtrace_cli.queries.common.absence import blamed_line

MOST_CUTS = 4  # each can take three boxes; the others share one


def add_cut_boxes(scene: Scene, every_cut: bool) -> None:
    is_overview = scene.unfolding.top.kind == "whole"
    if is_overview:
        _add_lone_roots(scene)
    lines = sorted(_place_cuts(scene, is_overview), key=lambda cuts: min(_unimportance(scene, cut) for cut in cuts))
    apart = len(lines) if every_cut or len(lines) == MOST_CUTS + 1 else MOST_CUTS
    behind: dict[tuple[int, ...], Box] = {}  # the boxes of tensors outside the graph, which several cuts may share
    for cuts in lines[:apart]:
        box = _add_cut(scene, cuts)
        for cut in cuts[:MOST_CUTS]:
            _add_origin(scene, cut, box, behind)
    if lines[apart:]:
        _add_cut(scene, list(chain.from_iterable(lines[apart:])))
    if is_overview and scene.selection.source is None:
        _add_unreached(scene, set(chain.from_iterable(behind)))


def _add_lone_roots(scene: Scene) -> None:
    """A root that no operation made, such as a leaf or a loss with no history, has no box yet."""
    trace = scene.trace
    lone = [root for root in trace.roots if scene.box_of(root) is None and scene.selection.source in (None, root)]
    if lone:
        box = scene.add(Box("absent" if trace.tensors[lone[0]].node is None else "start", tensors=lone))
        scene.of_start.update(dict.fromkeys(lone, box))


def _place_cuts(scene: Scene, is_overview: bool) -> list[list[Cut]]:
    """Notes the minor cuts on the boxes that they lie in. Gives those that need a box, in one list for each line."""
    by_line: dict[object, list[Cut]] = defaultdict(list)
    for cut in scene.selection.cuts:
        consumers = [box for box in dict.fromkeys(map(scene.of_node.get, cut.consumers)) if box]
        if consumers and _is_inner_detail(scene, cut, consumers):
            for box in consumers:
                box.cuts.append(cut)
        elif consumers or is_overview:
            by_line[blamed_line(cut) or cut.how].append(cut)
    return list(by_line.values())


def _unimportance(scene: Scene, cut: Cut) -> tuple[bool, bool]:
    return not scene.selection.is_faulty(cut), not starved_leaves(scene.trace, cut)


def _is_inner_detail(scene: Scene, cut: Cut, consumers: list[Box]) -> bool:
    """A harmless cut inside a folded module, such as a spiking neuron's reset, is only mentioned on its box."""
    trace = scene.trace
    if scene.selection.is_faulty(cut) or starved_leaves(trace, cut):
        return False
    calls = {trace.nodes[node].call for node in cut.consumers}
    was_made_inside = all(
        call is not None and len(cut.site.frames) > len(trace.calls[call].site.frames) for call in calls
    )
    in_a_library = cut.site.library is not None and None not in calls
    folded = all(box.group is not None and box.group.kind in ("call", "turn", "repeat", "span") for box in consumers)
    return folded and (was_made_inside or in_a_library)


def _add_unreached(scene: Scene, shown: set[int]) -> None:
    """The parameters that are not in the graph, and whatever else a finding is about: one box for each finding."""
    trace = scene.trace
    marks = {tensor: mark for mark in reversed(scene.selection.marks) for tensor in mark.tensors}
    by_mark: dict[object, list[int]] = defaultdict(list)
    for tensor in dict.fromkeys([*trace.names.parameters.values(), *marks]):
        if trace.tensors[tensor].node is None and tensor not in shown and tensor not in scene.of_start:
            by_mark[marks.get(tensor)].append(tensor)
    parts = list(by_mark.values())
    for tensors in [*parts[:MOST_CUTS], [tensor for part in parts[MOST_CUTS:] for tensor in part]]:
        if tensors:
            scene.add(Box("absent", tensors=tensors))


def _add_cut(scene: Scene, cuts: list[Cut]) -> Box:
    trace = scene.trace
    box = scene.add(Box("cut", cuts=cuts))
    consumers: list[Box | None] = [scene.of_node.get(node) for cut in cuts for node in cut.consumers]
    if not any(consumers) and any(cut.feeds_root for cut in cuts):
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

    def link(source: Box, consumer: Box) -> None:
        if not any(known.source is source and known.consumer is consumer for known in scene.links):
            scene.links.append(Link(source, consumer, kind="absent"))

    trace = scene.trace
    starved = sorted(t for t in starved_leaves(trace, cut) if t != cut.source and trace.tensors[t].node is None)
    if cut.source is not None:
        source = scene.box_of(cut.source) or next((b for b in scene.boxes if cut.source in b.parameters), None)
        found = trace.tensors[cut.source]
        # The box of a harmless cut has its line, which says all there is to say of a nameless value.
        if source is None and found.node is None and (found.name or starved or scene.selection.is_faulty(cut)):
            source = absent(cut.source)
        if source is not None:
            link(source, box)
            if source.kind == "absent":  # the leaves then hang from this box, and not from the cut's
                box = source
    if starved:
        link(absent(*starved), box)
