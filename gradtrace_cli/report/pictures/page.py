"""The interactive page: one drawing for each module, laid out here, and the data to move between them."""

from __future__ import annotations

import html
import json
import re
from collections import deque
from collections.abc import Sequence
from importlib import resources
from typing import Any

from gradtrace_cli.model.spelling import consecutive_runs
from gradtrace_cli.queries.common.absence import blamed_line
from gradtrace_cli.report.pictures import panels
from gradtrace_cli.report.pictures.details import box_details, link_details
from gradtrace_cli.report.pictures.dot import Drawing
from gradtrace_cli.report.pictures.folding.fold import Folding
from gradtrace_cli.report.pictures.folding.groups import Group, walk
from gradtrace_cli.report.pictures.folding.scene import Box
from gradtrace_cli.report.pictures.layout import lay_out
from gradtrace_cli.report.pictures.legend import entries
from gradtrace_cli.report.pictures.measuring import Measured
from gradtrace_cli.report.pictures.names import Namer
from gradtrace_cli.report.pictures.options import PictureOptions
from gradtrace_cli.report.pictures.style import FONT, PALETTE

MOST_BOXES = 1100  # over all drawings; it bounds both the file and the time to lay it out

_SCRIPTS = ("stage.js", "plot.js", "page.js")
_ASSETS = {
    name: (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
    for name in ("page.html", "page.css", *_SCRIPTS)
}


class Page:
    def __init__(
        self, measured: Measured, folding: Folding, namer: Namer, overview: Drawing, options: PictureOptions
    ) -> None:
        self._measured, self._folding, self._namer, self._options = measured, folding, namer, options
        self._trace = measured.selection.trace
        self._parents = {child: group for group in walk(folding.tree) for child in group.children}
        self._drawings = {folding.tree: overview}
        self.remarks: list[str] = []
        self._draw_insides()
        self._numbers = {group: number for number, group in enumerate(self._drawings)}

    def _draw_insides(self) -> None:
        """From the top down, but first towards a NaN, a zero, a cut, and the first and last turns of a loop."""
        pending = deque(self._folding.tree.children)
        boxes = 0
        while pending and boxes < MOST_BOXES:
            group = pending.popleft()
            if len(group.nodes) > 1:
                drawing = Drawing(self._folding.inside(group), self._namer, self._measured.highlighted)
                self._drawings[group] = drawing
                boxes += len(drawing.boxes)
                for child in group.children:
                    is_end = group.kind == "repeat" and child in (group.children[0], group.children[-1])
                    if child.marks or (is_end and self._is_outermost_end(child)):
                        pending.appendleft(child)
                    else:
                        pending.append(child)
        if left := sum(len(inner.nodes) > 1 for group in pending for inner in walk(group)):
            self.remarks.append(
                f"To keep the page small, {left:,} inner parts cannot be opened in it. --focus NAME draws any of them."
            )

    def _is_outermost_end(self, group: Group) -> bool:
        """Whether it holds the very first or last turn of a loop."""
        repeat = self._parents[group]
        while self._parents[repeat].kind == "repeat":
            repeat = self._parents[repeat]
        return group.nodes[0] == repeat.nodes[0] or group.nodes[-1] == repeat.nodes[-1]

    def html(self, heading: Sequence[str], remarks: Sequence[str]) -> str:
        drawings = self._drawings
        images = lay_out([drawing.bare_dot() for drawing in drawings.values()], "svg", self._options)
        looks = {look for drawing in drawings.values() for look in drawing.looks}
        data = {
            "heading": heading,
            "remarks": remarks,
            "legend": entries(looks, self._options.source or ""),
            "drawings": [self._describe(*pair, image) for pair, image in zip(drawings.items(), images, strict=True)],
            **panels.panels(self._measured, self._namer),
        }
        packed = json.dumps(data, separators=(",", ":"), allow_nan=False)
        parts = {
            "title": html.escape(heading[0]),
            "style": _theme() + _ASSETS["page.css"],
            # Inside a script element, only </ and <! mean anything to the HTML parser.
            "data": packed.replace("</", "<\\/").replace("<!", "\\u003c!"),
            "script": "\n".join(_ASSETS[name] for name in _SCRIPTS),
        }
        return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], _ASSETS["page.html"])

    def _describe(self, group: Group, drawing: Drawing, image: bytes) -> dict[str, Any]:
        scene = drawing.scene
        items: dict[str, Any] = {}
        for index, (box, caption) in enumerate(zip(scene.boxes, drawing.boxes, strict=True)):
            shown = scene.unfolding.stands_for.get(box.group, box.group) if box.group else None
            items[f"b{index}"] = {
                "title": caption.title,
                "details": box_details(scene, box),
                "tensors": consecutive_runs(self._tensors_in(box)),
                "outside": caption.look == "outside",
                "opens": self._numbers.get(shown) if shown else None,
                "places": [str(blamed_line(cut)) for cut in box.cuts],
                "folded": bool(shown and len(shown.nodes) > 1),
            }
        titles = {box: caption.title for box, caption in zip(scene.boxes, drawing.boxes, strict=True)}
        for index, link in enumerate(scene.links):
            items[f"l{index}"] = {
                "title": f"{titles[link.source]} ← {titles[link.consumer]}",
                "details": link_details(scene, link),
                "edges": consecutive_runs(sorted(link.edges)),
            }
        for index, frame in enumerate(drawing.frames):
            items[f"f{index}"] = {
                "title": self._namer.title(frame),
                "details": box_details(scene, Box("group", frame)),
                "opens": self._numbers.get(frame),
            }
        parent = self._parents.get(group)
        return {
            "title": self._namer.title(group),
            "path": None if group.call is None else self._trace.calls[group.call].module,
            "parent": None if parent is None else self._numbers[parent],
            "svg": _slim(image.decode()),
            "items": items,
        }

    def _tensors_in(self, box: Box) -> list[int]:
        nodes = [*box.group.nodes, *box.views] if box.group else []
        made = [tensor for node in nodes for tensor in self._trace.outputs[node]]
        return sorted({*made, *box.tensors, *box.parameters})


def _slim(svg: str) -> str:
    """Drops what the page sets once for all. The user's text has no raw < or ", so it cannot match."""
    svg = re.sub(r"<!--.*?-->|<title>.*?</title>|\n", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r' (font-family|xlink:title)="[^"]*"| xml:space="preserve"| text-anchor="start"', "", svg)
    return re.sub(r"<[^>]*>", lambda tag: tag[0].replace('"', "'"), svg)


def _theme() -> str:
    light = "".join(f"--{name}:{colour.light};" for name, colour in PALETTE.items())
    dark = "".join(f"--{name}:{colour.dark};" for name, colour in PALETTE.items())
    rules = "".join(
        f'#stage [{part}="{colour.light}"]{{{part}:var(--{name})}}'
        for name, colour in PALETTE.items()
        for part in ("fill", "stroke")
    )
    return f":root{{{light}--font:{FONT};color-scheme:light}}:root[data-theme=dark]{{{dark}color-scheme:dark}}{rules}\n"
