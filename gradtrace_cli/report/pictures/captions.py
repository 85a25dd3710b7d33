"""The words on boxes and links, as plain text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradtrace_cli.model.trace import Grad, Shape
from gradtrace_cli.queries.common.absence import blamed_line, explain_absence
from gradtrace_cli.queries.fanin import cancellation
from gradtrace_cli.report.pictures.folding.groups import Group, result_of
from gradtrace_cli.report.pictures.folding.scene import Box, Link, Scene, summed_gradient
from gradtrace_cli.report.pictures.names import Namer
from gradtrace_cli.report.pictures.style import ink_of
from gradtrace_cli.report.text import Trouble, grad_text, number, percent, plural, shape_text, trouble_of

_MOST_LISTED = 4
_NOTABLE_CANCELLING = 0.35  # two unrelated branches of equal size already cancel 29%
_LOOKS = {"op": "operation", "views": "operation", "repeat": "repeat"}  # any other group looks like a module
_TROUBLE_WORDS: dict[Trouble, str] = {"nonfinite": "NaN or inf", "zero": "zero"}  # the worst first

Line = tuple[str, str]  # the text, and the name of its colour


@dataclass
class BoxCaption:
    title: str
    look: str  # operation, module, repeat, leaf, outside, cut or absent
    lines: list[Line] = field(default_factory=list)
    series: list[Grad | None] = field(default_factory=list)  # of a repeat: the gradient at the result of each turn
    trouble: str | None = None
    junction: bool = False
    root: bool = False


@dataclass
class LinkCaption:
    look: str  # a key of style.LINES
    lines: list[str] = field(default_factory=list)
    size: float | None = None  # what the width shows
    inexact: bool = False


class Captions:
    def __init__(self, scene: Scene, namer: Namer, top_paths: Sequence[set[int]] = ()) -> None:
        self._scene, self._trace, self._namer, self._top_paths = scene, scene.trace, namer, top_paths
        self._branches: dict[int, list[Link]] = defaultdict(list)  # by tensor
        for link in scene.links:
            if len(tensors := {self._trace.edges[edge].tensor for edge in link.edges}) == 1:
                self._branches[tensors.pop()].append(link)
        self._junctions: dict[Box, list[int]] = defaultdict(list)
        self._results: dict[Box, list[int]] = defaultdict(list)
        for tensor, links in self._branches.items():
            self._results[links[0].source].append(tensor)
            if len(links) > 1:
                self._junctions[links[0].source].append(tensor)
        self._roots: dict[Box | None, list[int]] = defaultdict(list)
        for root in self._trace.roots:
            self._roots[scene.box_of(root)].append(root)

    def box(self, box: Box) -> BoxCaption:
        if box.group is not None:
            caption = self._group(box, box.group)
        elif box.kind == "cut":
            caption = self._cut(box)
        elif box.kind == "onward":
            caption = BoxCaption("the rest of the graph", "outside")
        elif box.kind == "absent":
            caption = self._absent(box)
        else:
            caption = self._start(box)
        caption.root = box in self._roots
        held = [self._namer.tensor(root) for root in self._roots.get(box, [])[:_MOST_LISTED]]
        if held and not set(held).issubset(caption.title.split(" = ")):
            caption.lines.append((f"backward starts at {', '.join(held)}", "ink"))
        caption.junction = box in self._junctions
        caption.lines.extend(self._junction(box, tensor) for tensor in self._junctions.get(box, [])[:2])
        return caption

    def _group(self, box: Box, group: Group) -> BoxCaption:
        trace, namer = self._trace, self._namer
        title = namer.title(group)
        if group.call is not None and (variable := namer.variable(result_of(trace, group))):
            title = f"{variable} = {title}"
        caption = BoxCaption(title, _LOOKS.get(group.kind, "module"), [(self._facts(group, title), "faint")])
        caption.series = [trace.tensors[result_of(trace, turn)].grad for turn in group.turns]
        if box.parameters:
            caption.lines.append(self._parameters(box, group))
        for trouble, words in _TROUBLE_WORDS.items():
            if count := box.troubles[trouble]:
                caption.lines.append((f"{words} on {plural(count, 'edge')} inside", ink_of(trouble)))
            if trouble in group.marks:
                caption.lines.append((f"{words} starts here", ink_of(trouble)))
            if count or trouble in group.marks:
                caption.trouble = caption.trouble or trouble
        return caption

    def _facts(self, group: Group, title: str) -> str:
        """The line under a group's title: what it holds, the shape of its result, and where it was made."""
        trace = self._trace
        facts = []
        if (contents := self._namer.contents(group)) != title:
            facts.append(contents)
        elif group.call is None:
            facts.append(trace.nodes[group.nodes[-1]].id)
        results = trace.outputs[group.nodes[0]] if group.kind == "op" else [result_of(trace, group)]
        if len(shapes := {trace.tensors[tensor].shape for tensor in results} - {None}) == 1:
            facts.append(_shape(shapes.pop()))
        if group.kind != "span" and group.first_turn.call is None and (line := self._users_line(group)):
            facts.append(line)
        return " · ".join(facts)

    def _users_line(self, group: Group) -> str | None:
        """Inside a library's model, every operation has the same user line, so the library's line says more."""
        node = self._trace.nodes[group.nodes[-1]]
        outer = 0 if node.call is None else len(self._trace.calls[node.call].site.frames)
        location = node.site.location if len(node.site.frames) > outer else node.site.library
        return None if location is None else str(location)

    def _parameters(self, box: Box, group: Group) -> Line:
        trace, members = self._trace, set(group.nodes)
        grads = [trace.tensors[tensor].grad for tensor in box.parameters]
        if len(grads) <= 2 and group.call is not None:
            names = (trace.name_of(tensor).rpartition(".")[2] for tensor in box.parameters)
            text = ", ".join(f"{name} {grad_text(grad)}" for name, grad in zip(names, grads, strict=True))
        else:
            text = f"{plural(len(grads), 'parameter')} {_joint_text(grads)}"
        shared = any(trace.edges[e].consumer not in members for tensor in box.parameters for e in trace.uses[tensor])
        return text + (" (all calls)" if shared else ""), ink_of(_worst(grads))

    def _start(self, box: Box) -> BoxCaption:
        trace, first = self._trace, self._trace.tensors[box.tensors[0]]
        grads = [trace.tensors[tensor].grad for tensor in box.tensors]
        is_leaf = all(trace.nodes[trace.tensors[tensor].node or 0].is_leaf for tensor in box.tensors)
        look = "leaf" if is_leaf or box.tensors == [self._scene.selection.source] else "outside"
        caption = BoxCaption(self._namer.tensor(box.tensors[0]), look, trouble=_worst(grads))
        if len(grads) > 1:
            caption.title += f" … {self._namer.tensor(box.tensors[-1])}"
            text = f"{plural(len(grads), 'leaf' if is_leaf else 'tensor')} · grad {_joint_text(grads)}"
        else:
            text = _shape(first.shape) + ("" if box in self._junctions else f" · grad {grad_text(first.grad)}")
        caption.lines.append((text, ink_of(caption.trouble)))
        return caption

    def _absent(self, box: Box) -> BoxCaption:
        trace, names = self._trace, [self._namer.tensor(tensor) for tensor in box.tensors]
        caption = BoxCaption(names[0], "absent")
        if len(names) > 1:
            caption = BoxCaption(f"{len(names):,} tensors", "absent", [(name, "ink") for name in names[:_MOST_LISTED]])
        if len(names) > _MOST_LISTED:
            caption.lines[-1] = (f"and {len(names) - _MOST_LISTED + 1:,} more", "ink")
        if box.tensors[0] in trace.roots:
            caption.lines.append(("has no history, so no gradient starts", "alarm"))
        elif any(link.source is box for link in self._scene.links):
            caption.lines.append(("no gradient arrives", "alarm"))
        else:
            kinds = sorted({explain_absence(trace, tensor).kind for tensor in box.tensors})
            caption.lines.append((f"no gradient: {' or '.join(kinds)}", "zero"))
        return caption

    def _cut(self, box: Box) -> BoxCaption:
        if len(box.cuts) > 1:
            lines = [(f"{cut.how} at {blamed_line(cut) or '?'}", "ink") for cut in box.cuts[: 3 * _MOST_LISTED]]
            rest = [("and others: --full draws all", "faint")] if len(box.cuts) > len(lines) else []
            return BoxCaption(f"{len(box.cuts):,} more cuts", "cut", lines + rest)
        location = blamed_line(box.cuts[0])
        lines = [(text, "ink") for text in (str(location), location.text) if text] if location else []
        return BoxCaption(f"cut by {box.cuts[0].how}", "cut", lines)

    def _junction(self, box: Box, tensor: int) -> Line:
        trace, links, found = self._trace, self._branches[tensor], self._trace.tensors[tensor]
        uses = len(trace.uses[tensor])
        is_result = box.tensors == [tensor] or (box.group is not None and tensor == result_of(trace, box.group))
        is_result = is_result and len(self._results[box]) == 1
        text = f"Σ {plural(uses, 'branch')}" + ("" if is_result else f" of {self._namer.tensor(tensor)}")
        if found.summed is not None:
            return f"{text} = {grad_text(found.summed)}, hooked to {grad_text(found.grad)}", "ink"
        if tensor in trace.roots:
            return f"{text} and the root's own = {grad_text(found.grad)}", "ink"
        cancels = cancellation(trace, tensor) if len(links) == uses else None
        ending = f", {cancels:.0%} cancels" if cancels and cancels > _NOTABLE_CANCELLING else ""
        return f"{text} = {grad_text(found.grad)}{ending}", ink_of(trouble_of(found.grad))

    def link(self, link: Link) -> LinkCaption:
        if not link.edges:
            lines = {"bridge": ["via hidden"], "cut": ["stops"]}.get(link.kind, [])
            return LinkCaption("cut" if link.kind == "cut" else "absent", lines)
        trace, shares = self._trace, self._scene.selection.shares
        grad, exact = summed_gradient(trace, link.edges)
        text = grad_text(grad) if exact else f"{len(link.edges):,} edges, largest {grad_text(grad)}"
        caption = LinkCaption(trouble_of(grad) or "plain", [text], grad.norm if grad else None, not exact)
        share = sum(shares[edge] for edge in link.edges) if shares else self._share_at_junction(link)
        if shares and share is not None:
            caption.size = abs(share)
        if share is not None and caption.look == "plain":
            caption.lines = [f"{percent(share)} · {text}" if shares else f"{text} ({percent(share)})"]
            caption.look = "negative" if share < 0 else "plain"
        if name := self._name_on(link):
            caption.lines.insert(0, name)
        on_paths = [rank for rank, edges in enumerate(self._top_paths, 1) if not edges.isdisjoint(link.edges)]
        if on_paths and caption.look == "plain":
            caption.look = "path"
        if on_paths and len(on_paths) < len(self._top_paths):
            caption.lines.append(f"path {', '.join(map(str, on_paths))}")
        if link.kind == "bridge":
            caption.lines.append("via hidden")
        return caption

    def _name_on(self, link: Link) -> str | None:
        """If a box has several results, such as q, k and v, each link says which one it carries."""
        trace, source = self._trace, link.source
        tensor = trace.edges[link.edges[0]].tensor
        is_one_of_several = len(trace.outputs[trace.tensors[tensor].node or 0]) > 1 and source.tensors != [tensor]
        alone = all(trace.edges[edge].tensor == tensor for edge in link.edges)
        return self._namer.tensor(tensor) if alone and (is_one_of_several or len(self._results[source]) > 1) else None

    def _share_at_junction(self, link: Link) -> float | None:
        if self._scene.selection.source is not None:
            return None  # with --from, any percentage would be read as a share of the source's gradient
        tensor = self._trace.edges[link.edges[0]].tensor
        branches = self._branches.get(tensor, [])
        if len(branches) < 2 or link not in branches:
            return None
        if self._trace.tensors[tensor].summed is not None:
            return None  # shares are of the gradient after the hook, and so would not add up to 100%
        shares = [self._trace.share_of(edge) for edge in link.edges]
        return None if None in shares else sum(share or 0.0 for share in shares)


def _shape(shape: Shape | None) -> str:
    """A shape with one dimension gets a word, because a bare number would be taken for a gradient."""
    return f"shape {shape[0]}" if shape is not None and len(shape) == 1 else shape_text(shape)


def _worst(grads: Sequence[Grad | None]) -> str | None:
    troubles = set(map(trouble_of, grads))
    return next((trouble for trouble in _TROUBLE_WORDS if trouble in troubles), None)


def _joint_text(grads: Sequence[Grad | None]) -> str:
    """The norm of several tensors' gradients laid end to end, as gradient clipping takes it."""
    if broken := sum(trouble_of(grad) == "nonfinite" for grad in grads):
        return f"({broken:,} not finite)"
    norm = math.hypot(*(grad.norm for grad in grads if grad))
    return f"‖{number(norm)}‖" if norm else "0"
