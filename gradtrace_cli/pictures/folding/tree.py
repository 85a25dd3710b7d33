"""Nests a graph's operations by module call and by source, then merges views and rolls up what repeats."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict

from gradtrace_cli.model import operations
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.pictures.folding.groups import NodeGroup, gather, repeat_of, walk
from gradtrace_cli.pictures.folding.repeats import roll
from gradtrace_cli.pictures.folding.selection import PictureSelection
from gradtrace_cli.pictures.folding.statements import Statements

_MOST_CHILDREN = 26
_SPANS = 10


def build_tree(selection: PictureSelection, compact: bool) -> NodeGroup:
    """If `compact`, views are merged, repeats are rolled, and no group has more than _MOST_CHILDREN."""
    trace = selection.trace
    inside: dict[int | None, list[NodeGroup]] = defaultdict(list)
    for node in selection.nodes:
        inside[trace.nodes[node].call].append(_operation(selection, node))
    models = [index for index, call in enumerate(trace.calls) if call.module == ""]
    call_counts = Counter(call.module for call in trace.calls)

    def rolled(children: list[NodeGroup]) -> list[NodeGroup]:
        return roll(_merge_views(selection, children)) if compact else children

    def arranged(children: list[NodeGroup]) -> list[NodeGroup]:
        children.sort(key=lambda child: child.nodes[-1])
        return rolled(Statements(trace, children, rolled, compact).grouped() if len(children) > 1 else children)

    for index in reversed(range(len(trace.calls))):  # a call is listed after its parent
        call = trace.calls[index]
        children = inside.pop(index, [])
        if models == [index]:  # a frame around the whole model would say nothing
            inside[call.parent].extend(children)
        elif children:
            is_layer = all(child.kind == "op" and not _is_users_code(trace, child, index) for child in children)
            # Blocks are alike if their submodules are. Their operations may differ, as when other experts are picked.
            submodules = frozenset(child.signature for child in children if child.kind == "call")
            stem = _stem(call.module or "", is_reused=call_counts[call.module] > 1)
            group = gather("call", arranged(children), hash((call.kind, stem, submodules)))
            group.call, group.layer = index, is_layer
            inside[call.parent].append(group)
    whole = gather("whole", arranged(inside[None]))
    if compact:
        for group in walk(whole):
            _bundle_children(group)
    return whole


def _stem(path: str, is_reused: bool) -> str:
    """block1 and block2 are repeats, but fc1 and fc2 in a loop over time are two parts of one turn."""
    return re.sub(r"\b\d+\b" if is_reused else r"\d+", "", path)


def _operation(selection: PictureSelection, node: int) -> NodeGroup:
    found = selection.trace.nodes[node]
    marks = frozenset(selection.landmarks.get(node, ()))
    troubles = frozenset(selection.alarms[edge] for edge in selection.inputs(node) if edge in selection.alarms)
    signature = hash((found.grad_fn, found.site.location, found.site.library))
    return NodeGroup("op", [node], [], signature, marks, troubles, reshapes=found.op in operations.REARRANGEMENTS)


def _is_users_code(trace: Trace, operation: NodeGroup, call: int) -> bool:
    return len(trace.nodes[operation.nodes[0]].site.frames) > len(trace.calls[call].site.frames)


def _merge_views(selection: PictureSelection, groups: list[NodeGroup]) -> list[NodeGroup]:
    trace = selection.trace
    runs: list[list[NodeGroup]] = []
    for group in groups:
        if runs and _is_view(trace, group) and _is_view(trace, runs[-1][-1]):
            made = trace.outputs[runs[-1][-1].nodes[0]][0]
            consumers = [trace.edges[edge].consumer for edge in trace.uses[made]]
            if consumers == group.nodes and trace.tensors[made].name is None:
                runs[-1].append(group)
                continue
        runs.append([group])
    return [run[0] if len(run) == 1 else gather("views", run, hash(tuple(g.signature for g in run))) for run in runs]


def _is_view(trace: Trace, group: NodeGroup) -> bool:
    return group.kind == "op" and not group.marks and trace.nodes[group.nodes[0]].op in operations.VIEWS


def _bundle_children(group: NodeGroup) -> None:
    children = group.children
    if len(children) > _MOST_CHILDREN:
        size = math.ceil(len(children) / _SPANS)
        end = len(children)
        if group.kind != "repeat" and "root" in children[-1].marks:
            end -= 1  # the loss keeps its box
        parts = [children[start : min(start + size, end)] for start in range(0, end, size)]
        parts.extend([child] for child in children[end:])
        group.children = [
            repeat_of(part) if group.kind == "repeat" or len(part) == 1 else gather("span", part) for part in parts
        ]
