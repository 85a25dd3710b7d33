"""The words on boxes and links, as plain text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradtrace_cli.model.trace import Grad, Shape
from gradtrace_cli.pictures.alarms import Badge, badge_of
from gradtrace_cli.pictures.folding.groups import NodeGroup, members_of, result_of
from gradtrace_cli.pictures.folding.marks import Mark
from gradtrace_cli.pictures.folding.scene import Box, Link, Scene, summed_gradient
from gradtrace_cli.pictures.names import Namer
from gradtrace_cli.pictures.style import ink_of
from gradtrace_cli.queries.common.absence import blamed_line, explain_absence, likelihood
from gradtrace_cli.queries.fanin import cancellation
from gradtrace_cli.report.text import Trouble, grad_text, number, percent, plural, shape_text, trouble_of

_MOST_LISTED = 4
_NOTABLE_CANCELLING = 0.35  # two unrelated branches of equal size already cancel 29%
_TROUBLE_WORDS: dict[Trouble, str] = {"nonfinite": "NaN or inf", "zero": "zero"}  # the worst first

Line = tuple[str, str]  # the text, and the name of its colour


@dataclass
class BoxCaption:
    """The words on one box, and how the box looks."""

    title: str
    look: str  # operation, module, repeat, leaf, outside, cut, harmless_cut or absent
    lines: list[Line] = field(default_factory=list)
    series: list[Grad | None] = field(default_factory=list)  # of a repeat: the gradient at the result of each turn
    badges: list[Badge] = field(default_factory=list)  # the findings that lie here
    keys: set[str] = field(default_factory=set)  # the legend's entries for its percentages
    junction: bool = False
    root: bool = False

    @property
    def alarm(self) -> str | None:
        """The colour of its gravest fault."""
        return next((badge.ink for badge in self.badges if badge.ink != "faint"), None)


@dataclass
class LinkCaption:
    """The words on one link, and how its line looks."""

    look: str  # a key of style.LINES
    lines: list[str] = field(default_factory=list)
    size: float | None = None  # what the width shows
    inexact: bool = False
    is_branch: bool = False  # it gives its share of a junction's sum


class Captions:
    """The writer of the captions for one scene's boxes and links."""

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
        self._source = scene.selection.source_name
        self._edited = {edit.edge for edit in self._trace.edits}
        self._faulted = {tensor for mark in scene.selection.marks if mark.is_fault for tensor in mark.affected}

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
        for tensor in self._junctions.get(box, [])[:2]:
            self._add_junction(caption, box, tensor)
        caption.badges = [self._badge(box, mark) for mark in box.marks[:_MOST_LISTED]]
        return caption

    def _badge(self, box: Box, mark: Mark) -> Badge:
        """A box of many layers says in which of them the gradient falls below the threshold."""
        badge, trace = badge_of(mark), self._trace
        if mark.threshold is None or not mark.is_fault:
            return badge
        call = trace.nodes[mark.threshold].call
        if box.group is None or box.group.layer or len(box.group.nodes) == 1:
            return badge._replace(words=f"{badge.words} here")
        is_layers = call is not None and trace.calls[call].output in trace.outputs[mark.threshold]
        name = self._namer.call(call or 0) if is_layers else self._namer.tensor(trace.outputs[mark.threshold][0])
        return badge._replace(words=f"{badge.words} at {name}")

    def _group(self, box: Box, group: NodeGroup) -> BoxCaption:
        trace, namer = self._trace, self._namer
        title = namer.title(group)
        if group.kind in ("call", "turn") and (variable := namer.variable(result_of(trace, group))):
            title = f"{variable} = {title}" if group.kind == "call" else variable
        look = "operation" if group.is_plain_code else "repeat" if group.kind == "repeat" else "module"
        caption = BoxCaption(title, look, [(self._facts(group, title), "faint")])
        if group.kind == "line" and (source := namer.source(group)):
            caption.lines.insert(0, (source, "ink"))
        caption.series = [trace.tensors[result_of(trace, turn)].grad for turn in members_of(trace, group)]
        if box.parameters:
            self._add_parameters(caption, box, group)
        if look != "operation" and (share := self._scene.selection.share_through(group.nodes)) is not None:
            caption.lines.append((f"share of {self._source}: {percent(share)}", "ink"))
        inner_cuts = dict.fromkeys(f"{cut.how} inside, at {blamed_line(cut) or '?'}" for cut in box.cuts)
        caption.lines.extend((words, "faint") for words in list(inner_cuts)[:2])
        for trouble, words in _TROUBLE_WORDS.items():
            if count := box.troubles[trouble]:
                caption.lines.append((f"{words} on {plural(count, 'edge')} inside", ink_of(trouble)))
        return caption

    def _ink(self, tensors: Sequence[int]) -> str:
        """Words about gradients are coloured only if a fault is behind their zero or NaN."""
        alarms = self._scene.selection.alarms
        troubled = [tensor for tensor in tensors if trouble_of(self._trace.tensors[tensor].grad)]
        troubles = {alarms.get(edge) for tensor in troubled for edge in self._trace.uses[tensor]}
        return ink_of(next((trouble for trouble in _TROUBLE_WORDS if trouble in troubles), None))

    def _facts(self, group: NodeGroup, title: str) -> str:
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

    def _users_line(self, group: NodeGroup) -> str | None:
        """Inside a library's model, every operation has the same user line, so the library's line says more."""
        node = self._trace.nodes[group.nodes[-1]]
        outer = 0 if node.call is None else len(self._trace.calls[node.call].site.frames)
        location = node.site.location if len(node.site.frames) > outer else node.site.library
        return None if location is None or location.in_torch else str(location)

    def _add_parameters(self, caption: BoxCaption, box: Box, group: NodeGroup) -> None:
        trace, members = self._trace, set(group.nodes)
        grads = [trace.tensors[tensor].grad for tensor in box.parameters]
        if len(grads) <= 2 and group.call is not None:
            names = (trace.name_of(tensor).rpartition(".")[2] for tensor in box.parameters)
            text = ", ".join(f"{name} {grad_text(grad)}" for name, grad in zip(names, grads, strict=True))
        else:
            text = f"{plural(len(grads), 'parameter')} {_joint_text(grads)}"
        shared = any(trace.edges[e].consumer not in members for tensor in box.parameters for e in trace.uses[tensor])
        if shared:
            text += " (all calls)"
        self._add_gradients(caption, text, box.parameters)

    def _add_gradients(self, caption: BoxCaption, text: str, tensors: Sequence[int]) -> None:
        selection = self._scene.selection
        if selection.source is None and (share := selection.parameter_share(tensors)) is not None:
            text += f" · {'<0.1%' if 0 < share < 0.001 else percent(share)} of all"
            caption.keys.add("parameter_share")
        caption.lines.append((text, self._ink(tensors)))

    def _start(self, box: Box) -> BoxCaption:
        trace, first = self._trace, self._trace.tensors[box.tensors[0]]
        grads = [trace.tensors[tensor].grad for tensor in box.tensors]
        is_leaf = all(trace.nodes[trace.tensors[tensor].node or 0].is_leaf for tensor in box.tensors)
        look = "leaf" if is_leaf or box.tensors == [self._scene.selection.source] else "outside"
        caption = BoxCaption(self._namer.tensor(box.tensors[0]), look)
        if len(grads) > 1:
            caption.title += f" … {self._namer.tensor(box.tensors[-1])}"
            text = f"{plural(len(grads), 'leaf' if is_leaf else 'tensor')} · grad {_joint_text(grads)}"
        else:
            text = _shape(first.shape) + ("" if box in self._junctions else f" · grad {grad_text(first.grad)}")
        self._add_gradients(caption, text, box.tensors)
        return caption

    def _absent(self, box: Box) -> BoxCaption:
        trace, names = self._trace, [self._namer.tensor(tensor) for tensor in box.tensors]
        caption = BoxCaption(names[0], "absent")
        if len(names) > 1:
            caption = BoxCaption(f"{len(names):,} tensors", "absent", [(name, "ink") for name in names[:_MOST_LISTED]])
        if len(names) > _MOST_LISTED:
            caption.lines[-1] = (f"and {len(names) - _MOST_LISTED + 1:,} more", "ink")
        ink = "faint" if self._faulted.isdisjoint(box.tensors) else "alarm"
        if box.tensors[0] in trace.roots:
            caption.lines.append(("does not require grad, so no gradient starts", ink))
        elif any(link.source is box for link in self._scene.links):
            caption.lines.append(("no gradient arrives", ink))
        else:
            kinds = sorted({explain_absence(trace, tensor).kind for tensor in box.tensors})
            caption.lines.append((f"no gradient: {' or '.join(kinds)}", ink))
        return caption

    def _cut(self, box: Box) -> BoxCaption:
        look = self._look_of_cuts(box)
        ranked = sorted(box.cuts, key=likelihood)  # of those on one line, the last is named
        by_line = {blamed_line(cut): cut for cut in (*box.cuts, *ranked)}
        places = [f"{cut.how} at {line or '?'}" for line, cut in by_line.items()]
        if len(places) > 1:
            lines = [(place, "ink") for place in places[: 3 * _MOST_LISTED]]
            rest = [("and others: --full draws all", "faint")] if len(places) > len(lines) else []
            return BoxCaption(f"{len(places):,} more cuts", look, lines + rest)
        location = blamed_line(ranked[-1])
        lines = [(text, "ink") for text in (str(location), location.text) if text] if location else []
        return BoxCaption(f"cut by {ranked[-1].how}", look, lines)

    def _look_of_cuts(self, box: Box) -> str:
        return "cut" if any(map(self._scene.selection.is_faulty, box.cuts)) else "harmless_cut"

    def _add_junction(self, caption: BoxCaption, box: Box, tensor: int) -> None:
        trace, links, found = self._trace, self._branches[tensor], self._trace.tensors[tensor]
        uses = len(trace.uses[tensor])
        is_result = box.tensors == [tensor] or (box.group is not None and tensor == result_of(trace, box.group))
        is_result = is_result and len(self._results[box]) == 1
        text = f"Σ {plural(uses, 'branch')}" + ("" if is_result else f" of {self._namer.tensor(tensor)}")
        if found.summed is not None:
            text += f" = {grad_text(found.summed)}, hooked to {grad_text(found.grad)}"
        elif tensor in trace.roots:
            text += f" and the root's own = {grad_text(found.grad)}"
        else:
            text += f" = {grad_text(found.grad)}"
            cancels = cancellation(trace, tensor) if len(links) == uses else None
            if cancels and cancels > _NOTABLE_CANCELLING:
                text += f", which cancel by {cancels:.0%}"
                caption.keys.add("cancelling")
        caption.lines.append((text, self._ink([tensor])))

    def link(self, link: Link) -> LinkCaption:
        if not link.edges:
            lines = {"bridge": ["via hidden"], "cut": ["stops"]}.get(link.kind, [])
            return LinkCaption(self._look_of_cuts(link.source) if link.kind == "cut" else "absent", lines)
        caption = self._gradient_on(link)
        self._add_share(caption, link)
        if name := self._name_on(link):
            caption.lines.insert(0, name)
        self._add_top_paths(caption, link)
        if not self._edited.isdisjoint(link.edges):
            caption.lines.append("edited")
        if link.kind == "bridge":
            caption.lines.append("via hidden")
        return caption

    def _gradient_on(self, link: Link) -> LinkCaption:
        grad, exact = summed_gradient(self._trace, link.edges)
        text = grad_text(grad) if exact else f"{len(link.edges):,} edges, largest {grad_text(grad)}"
        look: str = trouble_of(grad) or "plain"
        if look != "plain" and not any(edge in self._scene.selection.alarms for edge in link.edges):
            look = f"harmless_{look}"
        return LinkCaption(look, [text], grad.norm if grad else None, not exact)

    def _add_share(self, caption: LinkCaption, link: Link) -> None:
        """With --from, its share of the source's gradient. Otherwise its share of the sum that it joins, if any."""
        shares = self._scene.selection.shares
        share = sum(shares[edge] for edge in link.edges) if shares else self._share_at_junction(link)
        if share is None:
            return
        if shares:
            caption.size = abs(share)
        if caption.look != "plain":
            return
        (gradient,) = caption.lines
        parts = [percent(share), gradient] if shares else [gradient, f"{percent(share)} of Σ"]
        caption.lines = parts if caption.inexact else [" · ".join(parts)]  # "N edges, largest" needs a line to itself
        caption.is_branch = not shares
        caption.look = "negative" if share < 0 else "plain"

    def _add_top_paths(self, caption: LinkCaption, link: Link) -> None:
        ranks = [rank for rank, edges in enumerate(self._top_paths, 1) if not edges.isdisjoint(link.edges)]
        if ranks and caption.look == "plain":
            caption.look = "path"
        if ranks and len(ranks) < len(self._top_paths):
            caption.lines.append(f"path {', '.join(map(str, ranks))}")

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


def _joint_text(grads: Sequence[Grad | None]) -> str:
    """The norm of several tensors' gradients laid end to end, as gradient clipping takes it."""
    if broken := sum(trouble_of(grad) == "nonfinite" for grad in grads):
        return f"({broken:,} not finite)"
    norm = math.hypot(*(grad.norm for grad in grads if grad))
    return f"‖{number(norm)}‖" if norm else "0"
