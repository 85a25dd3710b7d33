"""Writes a scene as DOT. The forward pass reads from top to bottom, and the arrows show the gradient coming back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import graphviz

from gradtrace_cli.report.pictures import markup
from gradtrace_cli.report.pictures.captions import BoxCaption, Captions, LinkCaption
from gradtrace_cli.report.pictures.details import Details, box_details, link_details
from gradtrace_cli.report.pictures.folding.groups import Group
from gradtrace_cli.report.pictures.folding.scene import Box, Scene
from gradtrace_cli.report.pictures.legend import legend
from gradtrace_cli.report.pictures.names import Namer
from gradtrace_cli.report.pictures.style import FONT, LINES, colour, ink_of

MOST_LABELLED_LINKS = 160  # labels make the layout about six times slower

_LARGEST_INCHES = 41  # just under 3,000 points
_THINNEST, _WIDEST = 0.8, 4.5
_LEAST_DECADES = 1.0  # so that norms which hardly differ are drawn alike

_BOXES = {
    "operation": {"fillcolor": colour("operation")},
    "module": {"fillcolor": colour("module"), "style": "filled"},
    "repeat": {"fillcolor": colour("module"), "style": "filled", "shape": "box3d", "margin": "0.16,0.1"},
    "leaf": {"fillcolor": colour("leaf")},
    "outside": {"fillcolor": colour("paper"), "style": "filled,rounded,dashed"},
    "absent": {"fillcolor": colour("paper"), "style": "filled,rounded,dashed"},
    "cut": {"fillcolor": colour("alarm_fill"), "color": colour("alarm"), "style": "filled,diagonals", "penwidth": "2"},
}


class Drawing:
    """Boxes have the ids b0, b1, ..., links l0, l1, ... and frames f0, f1, ..., by their places in these lists."""

    def __init__(self, scene: Scene, namer: Namer, top_paths: Sequence[set[int]] = ()) -> None:
        self.scene, self._namer = scene, namer
        captions = Captions(scene, namer, top_paths)
        self.boxes = [captions.box(box) for box in scene.boxes]
        self.links = [captions.link(link) for link in scene.links]
        self.frames = [
            group
            for group, parts in scene.unfolding.opened.items()
            if group is not scene.unfolding.top and group.kind in ("call", "turn")
            if len(parts) > 1 or parts[0].kind != "call"
        ]
        self._ids = {box: f"b{index}" for index, box in enumerate(scene.boxes)}
        sizes = [math.log10(link.size) for link in self.links if link.size and link.look not in ("zero", "nonfinite")]
        self._largest = max(sizes, default=0.0)
        self._decades = max(self._largest - min(sizes, default=0.0), _LEAST_DECADES)
        self._whole_share = max([1.0, *(link.size or 0.0 for link in self.links)])

    @property
    def looks(self) -> set[str]:
        """The entries that its legend needs."""
        selection = self.scene.selection
        looks = {box.look for box in self.boxes if box.look == "repeat" or not (box.junction or box.trouble)}
        looks.update(link.look for link in self.links)
        looks.add("shares" if selection.shares else "sizes")
        if any(box.junction for box in self.boxes):
            looks.add("junction")
            if selection.source is None:
                looks.add("branch")
        return looks

    def bare_dot(self) -> str:
        """For the page, which has a legend and details of its own."""
        return str(self._graph(tooltips=False).source)

    def dot(self, heading: Sequence[str], source: str, footnotes: Sequence[str], fit: bool) -> str:
        graph = self._graph(tooltips=True)
        title = [markup.text(heading[0], size=14, bold=True, most=80)]
        title += [markup.text(line, "faint", most=90) for line in heading[1:]]
        key = markup.column([markup.text(" "), *title, legend(self.looks, source, footnotes)], "LEFT")
        # As a node packed beside the graph it would save height, but packing loses the labels of the edges.
        graph.graph_attr.update(label=f"<{key}>", labelloc="b", labeljust="l")
        if fit:
            graph.graph_attr["size"] = f"{_LARGEST_INCHES},{_LARGEST_INCHES}"
        return str(graph.source)

    def _graph(self, tooltips: bool) -> graphviz.Digraph:
        scene = self.scene
        graph = graphviz.Digraph(
            "gradtrace",
            graph_attr={
                "fontname": FONT, "bgcolor": colour("paper"), "pad": "0.2", "ranksep": "0.16", "nodesep": "0.35",
            },
            node_attr={
                "fontname": FONT, "shape": "box", "style": "filled,rounded", "color": colour("line"),
                "margin": "0.12,0.04", "height": "0.3",
            },
            edge_attr={"fontname": FONT, "dir": "back", "arrowsize": "0.5"},
        )  # fmt: skip
        for index, (box, caption) in enumerate(zip(scene.boxes, self.boxes, strict=True)):
            extra = {"tooltip": _tooltip(box_details(scene, box))} if tooltips else {}
            graph.node(f"b{index}", f"<{_box_label(caption)}>", id=f"b{index}", **_box_style(caption), **extra)
        self._add_frames(graph)
        labelled = len(self.links) <= MOST_LABELLED_LINKS
        if not labelled:
            graph.graph_attr["ranksep"] = "0.4"
        for index, (link, words) in enumerate(zip(scene.links, self.links, strict=True)):
            extra = {"tooltip": _tooltip(link_details(scene, link))} if tooltips else {}
            if words.lines and (labelled or words.look in ("zero", "nonfinite", "cut")):
                ink = ink_of(words.look)
                cells = (f'<TD WIDTH="7"></TD><TD ALIGN="LEFT">{markup.text(line, ink)}</TD>' for line in words.lines)
                extra["label"] = f"<{markup.table(cells)}>"
            elif labelled:
                extra["label"] = " "
            ends = self._ids[link.source], self._ids[link.consumer]
            graph.edge(*ends, id=f"l{index}", **{"penwidth": self._width(words), **LINES[words.look], **extra})
        return graph

    def _add_frames(self, graph: graphviz.Digraph) -> None:
        """Written line by line, as modules can nest deeper than Python can recurse."""
        unfolding = self.scene.unfolding
        numbers = {group: index for index, group in enumerate(self.frames)}
        boxes: dict[Group, Box] = {box.group: box for box in self.scene.boxes if box.group}
        pending: list[Group | None] = [unfolding.top]  # None closes a frame
        while pending:
            group = pending.pop()
            if group is None:
                graph.body.append("\t}\n")
            elif group in unfolding.opened:
                if group in numbers:
                    graph.body.append(f"\tsubgraph cluster_{numbers[group]} {{\n")
                    title = markup.text(self._namer.title(group), "faint", bold=True)
                    kind = markup.text(f"({self._namer.contents(group)})", "faint") if group.kind == "call" else ""
                    graph.attr(
                        label=f"<{title} {kind}>", id=f"f{numbers[group]}",
                        labelloc="t", labeljust="l", style="filled,rounded", color=colour("frame"),
                        fillcolor=colour("frame_fill"), margin="8", tooltip=markup.tooltip([self._namer.title(group)]),
                    )  # fmt: skip
                    pending.append(None)
                pending.extend(reversed(unfolding.opened[group]))
            elif group in boxes:
                graph.node(self._ids[boxes[group]])

    def _width(self, link: LinkCaption) -> str:
        if not link.size or not math.isfinite(link.size):
            part = 0.0
        elif self.scene.selection.shares:
            part = link.size / self._whole_share
        else:
            part = 1 - (self._largest - math.log10(link.size)) / self._decades
        return f"{_THINNEST + part * (_WIDEST - _THINNEST):.2f}"


def _tooltip(details: Details) -> str:
    return markup.tooltip(f"{key}: {value}" for key, value in details)


def _box_label(caption: BoxCaption) -> str:
    title = markup.text(caption.title, "alarm" if caption.look == "cut" else "ink", 12, bold=True, most=52)
    lines = [markup.text(words, ink, 9.5) for words, ink in caption.lines]
    return markup.column([title, *lines, *markup.bars(caption.series)])


def _box_style(caption: BoxCaption) -> dict[str, str]:
    style = dict(_BOXES[caption.look])
    if caption.junction:
        style.update(fillcolor=colour("junction"), color=colour("ink"), penwidth="1.8")
    if caption.trouble:
        ink = ink_of(caption.trouble)
        style.update(fillcolor=colour(f"{ink}_fill"), color=colour(ink), penwidth="2")
    if caption.root:
        style["peripheries"] = "2"
    return style
