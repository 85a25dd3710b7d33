"""--focus and --hide."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.modules import calls_within
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.library_names import library_variables
from gradtrace_cli.names.spelling import occurrences
from gradtrace_cli.pictures.folding.scene import Box, Link, Scene


@dataclass
class Matches:
    calls: set[int] = field(default_factory=set)  # the module calls that match, less those inside another match
    inside: set[int] = field(default_factory=set)  # the nodes of those calls
    named: set[int] = field(default_factory=set)  # nodes that match by their result's name or their operation

    @property
    def nodes(self) -> set[int]:
        return self.inside | self.named


def match(trace: Trace, globs: Sequence[str], flag: str) -> Matches:
    found = Matches()
    for glob in globs:
        calls = _matching_calls(trace, glob)
        within = calls_within(trace, calls)
        inside = {index for index, node in enumerate(trace.nodes) if node.call in within}
        named = {
            tensor.node
            for tensor in trace.tensors
            if tensor.node is not None
            and (glob in (trace.nodes[tensor.node].op, trace.nodes[tensor.node].id) or _fits(tensor.name, glob))
        }
        named |= _named_by_a_library(trace, glob)
        if not (inside or named):
            known = [path for path in trace.names.modules if path]
            known += [tensor.name for tensor in trace.tensors if tensor.name and tensor.node is not None]
            near = difflib.get_close_matches(glob, list(dict.fromkeys(known)), 4) or known[:4]
            hint = f" Some names: {', '.join(near)}." if near else ""
            raise GradtraceError(f"{flag} '{glob}' matches no module, tensor or operation in the graph.{hint}")
        found.calls |= {call for call in calls if trace.calls[call].parent not in within}
        found.inside |= inside
        # A module's last operation is named after the module, which must not make it a match of its own.
        found.named |= named - inside
    return found


def _named_by_a_library(trace: Trace, glob: str) -> set[int]:
    return {
        trace.tensors[tensor].node or 0
        for name, values in library_variables(trace).items()
        for number, tensor in enumerate(values, 1)
        if _fits(f"{name}#{number}", glob)
    }


def _fits(name: str | None, glob: str) -> bool:
    """Pictures shorten long paths from the left, and `h[0]` is more likely a name than a pattern."""
    if not name:
        return False
    return glob in (name, name.partition("#")[0]) or fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def _matching_calls(trace: Trace, glob: str) -> set[int]:
    variable, bracket, rest = glob.partition("[")
    is_indexed = bool(bracket) and trace.names.module_variables.get(variable) == ""  # model[3].up, as pictures have it
    whole_path = re.sub(r"\[(\d+)\]", r".\1", bracket + rest).removeprefix(".")

    def fits(path: str, number: int) -> bool:
        if is_indexed:
            return fnmatchcase(path, whole_path) or f"{path}#{number}" == whole_path
        if "#" in glob and _fits(f"{path}#{number}", glob):
            return True
        return _fits(path, glob) or _fits(path, f"{glob}.*")  # a ModuleList is never called, but its members are

    numbers = occurrences(call.module for call in trace.calls)
    return {index for index, call in enumerate(trace.calls) if call.module and fits(call.module, numbers[index])}


def hide(scene: Scene, nodes: set[int]) -> tuple[int, int]:
    """Takes out the boxes of some nodes and bridges the gaps. Gives how many went, and how many had to stay."""
    trace = scene.trace
    needed = {
        box
        for link in scene.links
        if link.kind != "gradient" or any(edge in scene.selection.alarms for edge in link.edges)
        for box in (link.source, link.consumer)
    }
    needed.update(box for box in scene.boxes if box.troubles or any(mark.is_fault for mark in box.marks))
    ends = [tensor for tensor in (*trace.roots, scene.selection.source) if tensor is not None]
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
    scene.boxes = [box for box in scene.boxes if box not in gone]
    scene.links = links
    return len(gone), len(matching & needed)


def _beyond(first: Box, gone: set[Box], leaving: dict[Box, list[Link]]) -> list[Box]:
    """The boxes that stay, and that a hidden box leads to through other hidden boxes."""
    reached, pending = {first: None}, [first]
    while pending:
        for link in leaving[pending.pop()]:
            if link.consumer in gone and link.consumer not in reached:
                pending.append(link.consumer)
            reached[link.consumer] = None
    return [box for box in reached if box not in gone]
