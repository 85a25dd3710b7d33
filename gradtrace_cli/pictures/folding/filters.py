"""--focus and --hide."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.modules import calls_within
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.library_names import library_variables
from gradtrace_cli.names.matching import Matcher, calls_below
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.pictures.folding.scene import Box, Link, Scene


@dataclass
class Matches:
    """The module calls and nodes that the patterns of one flag stand for."""

    calls: set[int] = field(default_factory=set)  # the module calls that match, less those inside another match
    inside: set[int] = field(default_factory=set)  # the nodes of those calls
    named: set[int] = field(default_factory=set)  # nodes that match by their result's name or their operation

    @property
    def nodes(self) -> set[int]:
        return self.inside | self.named


def match(trace: Trace, globs: Sequence[str], flag: str) -> Matches:
    found = Matches()
    for glob in globs:
        calls = calls_below(trace, glob)
        within = calls_within(trace, calls)
        inside = {index for index, node in enumerate(trace.nodes) if node.call in within}
        named = _nodes_named(trace, glob)
        if not (inside or named):
            named = _nodes_resolved(trace, glob)
        if not (inside or named):
            raise _no_match(trace, glob, flag)
        found.calls |= {call for call in calls if trace.calls[call].parent not in within}
        found.inside |= inside
        # A module's last operation is named after the module, which must not make it a match of its own.
        found.named |= named - inside
    return found


def _nodes_named(trace: Trace, glob: str) -> set[int]:
    """By what a picture writes on them: their result's name, their operation or their id."""
    shown = [(tensor.name, tensor.node) for tensor in trace.tensors if tensor.name]
    for variable, values in library_variables(trace).items():
        shown += [(f"{variable}#{number}", trace.tensors[tensor].node) for number, tensor in enumerate(values, 1)]
    in_graph = [(name, node) for name, node in shown if node is not None]
    matches = Matcher(trace.names).select_at_any_depth(glob, [name for name, _ in in_graph])
    by_name = {node for name, node in in_graph if name in matches}
    return by_name | {index for index, node in enumerate(trace.nodes) if glob in (node.op, node.id)}


def _nodes_resolved(trace: Trace, text: str) -> set[int]:
    """By the names that only tables print, such as a tensor's other variables, its source or its line."""
    try:
        regions = Resolver(trace, Remarks()).regions(text)
    except GradtraceError:
        return set()
    makers = {trace.tensors[tensor].node for region in regions for tensor in region.tensors}
    return {node for node in makers if node is not None}.union(*(region.nodes for region in regions))


def _no_match(trace: Trace, glob: str, flag: str) -> GradtraceError:
    known = [path for path in trace.names.modules if path]
    known += [tensor.name for tensor in trace.tensors if tensor.name and tensor.node is not None]
    near = difflib.get_close_matches(glob, list(dict.fromkeys(known)), 4) or known[:4]
    hint = f" Some names: {', '.join(near)}." if near else ""
    return GradtraceError(f"{flag} '{glob}' matches no module, tensor or operation in the graph.{hint}")


def hide(scene: Scene, nodes: set[int]) -> tuple[int, int]:
    """Takes out the boxes of some nodes and bridges the gaps. Gives how many went, and how many had to stay."""
    matching = {box for box in scene.boxes if _is_made_of(scene.trace, box, nodes)}
    needed = _boxes_that_must_stay(scene)
    gone = matching - needed
    scene.links = _bridged_links(scene, gone)
    scene.boxes = [box for box in scene.boxes if box not in gone]
    return len(gone), len(matching & needed)


def _is_made_of(trace: Trace, box: Box, nodes: set[int]) -> bool:
    members = box.group.nodes if box.group else [trace.tensors[tensor].node for tensor in box.tensors]
    return bool(members) and all(node in nodes for node in members)


def _boxes_that_must_stay(scene: Scene) -> set[Box]:
    """Those of a fault, those next to a cut, and the ends of the picture."""
    needed: set[Box] = set()
    for link in scene.links:
        if link.kind != "gradient" or any(edge in scene.selection.alarms for edge in link.edges):
            needed.update((link.source, link.consumer))
    needed.update(box for box in scene.boxes if box.troubles or any(mark.is_fault for mark in box.marks))
    ends = [tensor for tensor in (*scene.trace.roots, scene.selection.source) if tensor is not None]
    return needed.union(filter(None, map(scene.box_of, ends)))


def _bridged_links(scene: Scene, gone: set[Box]) -> list[Link]:
    leaving: dict[Box, list[Link]] = defaultdict(list)
    for link in scene.links:
        leaving[link.source].append(link)
    links = []
    for link in (link for link in scene.links if link.source not in gone):
        if link.consumer not in gone:
            links.append(link)
            continue
        beyond = _beyond(link.consumer, gone, leaving)
        # Where the hidden part forks, nothing says how much of this gradient came from each side.
        links.extend(Link(link.source, box, link.edges if len(beyond) == 1 else [], "bridge") for box in beyond)
    return links


def _beyond(first: Box, gone: set[Box], leaving: dict[Box, list[Link]]) -> list[Box]:
    """The boxes that stay, and that a hidden box leads to through other hidden boxes."""
    reached, pending = {first: None}, [first]
    while pending:
        for link in leaving[pending.pop()]:
            if link.consumer in gone and link.consumer not in reached:
                pending.append(link.consumer)
            reached[link.consumer] = None
    return [box for box in reached if box not in gone]
