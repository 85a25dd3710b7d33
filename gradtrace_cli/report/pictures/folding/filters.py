"""--focus and --hide."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.report.pictures.folding.scene import Box, Link, Scene
from gradtrace_cli.report.text import trouble_of


@dataclass
class Matches:
    calls: set[int] = field(default_factory=set)  # of modules that match inside one another, the outermost
    inside: set[int] = field(default_factory=set)  # the nodes of those calls
    named: set[int] = field(default_factory=set)  # nodes that match by their result's name or their operation


def match(trace: Trace, globs: Sequence[str], flag: str) -> Matches:
    found = Matches()
    for glob in globs:
        calls, within = _matching_calls(trace, glob)
        inside = {index for index, node in enumerate(trace.nodes) if node.call in within}
        named = {
            tensor.node
            for tensor in trace.tensors
            if tensor.node is not None
            and (glob in (trace.nodes[tensor.node].op, trace.nodes[tensor.node].id) or _fits(tensor.name, glob))
        }
        if not (inside or named):
            known = [
                *filter(None, trace.names.modules),
                *(t.name for t in trace.tensors if t.name and t.node is not None),
            ]
            near = difflib.get_close_matches(glob, list(dict.fromkeys(known)), 4) or known[:4]
            hint = f" Some names: {', '.join(near)}." if near else ""
            raise GradtraceError(f"{flag} '{glob}' matches no module, tensor or operation in the graph.{hint}")
        found.calls |= calls
        found.inside |= inside
        # A block's last addition bears the name of the block, and not the other way round.
        found.named |= named - inside
    return found


def _fits(name: str | None, glob: str) -> bool:
    """Pictures shorten long paths from the left, and `h[0]` is more likely a name than a pattern."""
    if not name:
        return False
    return glob in (name, name.partition("#")[0]) or fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def _matching_calls(trace: Trace, glob: str) -> tuple[set[int], set[int]]:
    outermost, within, counts = set[int](), set[int](), defaultdict[str | None, int](int)
    for index, call in enumerate(trace.calls):
        counts[call.module] += 1
        if call.parent in within:
            within.add(index)
        elif call.module:
            # A ModuleList is never called, so its members stand for it.
            numbered = "#" in glob and _fits(f"{call.module}#{counts[call.module]}", glob)
            if numbered or _fits(call.module, glob) or _fits(call.module, f"{glob}.*"):
                outermost.add(index)
                within.add(index)
    return outermost, within


def hide(scene: Scene, hidden: Matches) -> tuple[int, int]:
    """Takes boxes out and bridges the gaps. Gives how many went, and how many had to stay."""
    trace, nodes = scene.selection.trace, hidden.inside | hidden.named
    needed = {
        box
        for link in scene.links
        if link.kind != "gradient" or any(trouble_of(trace.edges[edge].grad) for edge in link.edges)
        for box in (link.source, link.consumer)
    }
    needed.update(box for box in scene.boxes if box.troubles)
    ends = [*trace.roots, *([] if scene.selection.source is None else [scene.selection.source])]
    needed.update(box for tensor in ends if (box := scene.box_of(tensor)))

    def matches(box: Box) -> bool:
        members = box.group.nodes if box.group else [trace.tensors[tensor].node for tensor in box.tensors]
        return bool(members) and all(node in nodes for node in members)

    matching = set(filter(matches, scene.boxes))
    gone = matching - needed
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
    scene.boxes, scene.links = [box for box in scene.boxes if box not in gone], links
    return len(gone), len(matching & needed)


def _beyond(first: Box, gone: set[Box], leaving: dict[Box, list[Link]]) -> list[Box]:
    reached, pending = {first: None}, [first]
    while pending:
        for link in leaving[pending.pop()]:
            if link.consumer not in reached:
                reached[link.consumer] = None
                pending.extend([link.consumer] if link.consumer in gone else [])
    return [box for box in reached if box not in gone]
