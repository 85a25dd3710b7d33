"""Reads a static picture back from its SVG, as a person would read it."""

import re
import xml.etree.ElementTree as ET
from dataclasses import dataclass

SVG = "{http://www.w3.org/2000/svg}"


@dataclass
class Seen:
    boxes: dict[str, list[str]]  # by id: the lines of text, title first
    lines: list[tuple[str, str, str, float]]  # the earlier box's title, the later one's, the label and the width
    text: str
    size: tuple[float, float]
    arrowheads: list[str | None]  # the colour that fills each line's
    frame_titles: list[tuple[str, complex, complex]]  # each with two corners of its text
    line_labels: list[tuple[str, complex, complex]]
    points: list[complex]  # along all the lines

    @property
    def titles(self):
        return [lines[0] for lines in self.boxes.values()]

    def box(self, title):
        (found,) = (" | ".join(lines) for lines in self.boxes.values() if lines[0] == title)
        return found

    def labels(self, earlier, later):
        return [label for *ends, label, _ in self.lines if ends == [earlier, later]]

    def struck_words(self):
        return [
            title
            for title, first, last in (*self.frame_titles, *self.line_labels)
            if any(first.real < at.real < last.real and first.imag < at.imag < last.imag for at in self.points)
        ]


def _points(path):
    """Along the Bézier curves of an SVG path."""
    controls = [complex(float(x), float(y)) for x, y in re.findall(r"([-\d.]+),([-\d.]+)", path.get("d"))]
    for at in range(0, len(controls) - 3, 3):
        a, b, c, d = controls[at : at + 4]
        for t in (step / 100 for step in range(101)):
            yield (1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d


def _placed(text):
    """An SVG does not say how wide a text is. Letters average at least 0.4 of their size."""
    size, start = float(text.get("font-size")), complex(float(text.get("x")), float(text.get("y")))
    return text.text, start - size * 0.7j, start + 0.4 * size * len(text.text)


def read(path):
    root = ET.parse(path).getroot()

    def words(group):
        return [text.text or "" for text in group.iter(f"{SVG}text")]

    groups = [(group.get("class"), group.findtext(f"{SVG}title"), group) for group in root.iter(f"{SVG}g")]
    boxes = {name: words(group) for kind, name, group in groups if kind == "node" and name != "key"}
    lines = [
        (*(boxes[end.removesuffix(":e")][0] for end in name.split("->")), " ".join(words(group)).strip(),
         float(next(group.iter(f"{SVG}path")).get("stroke-width", 1)))
        for kind, name, group in groups
        if kind == "edge"
    ]  # fmt: skip
    size = tuple(float(root.get(side).removesuffix("pt")) for side in ("width", "height"))
    edges = [group for kind, _, group in groups if kind == "edge"]
    heads = [next((head.get("fill") for head in edge.iter(f"{SVG}polygon")), None) for edge in edges]
    titles = [_placed(text) for kind, _, group in groups if kind == "cluster" for text in group.iter(f"{SVG}text")]
    labels = [_placed(text) for edge in edges for text in edge.iter(f"{SVG}text") if text.text.strip()]
    points = [point for edge in edges for path in edge.iter(f"{SVG}path") for point in _points(path)]
    return Seen(boxes, lines, "\n".join(words(root)), size, heads, titles, labels, points)


def norm_in(text):
    return float(re.search("‖(.*?)‖", text)[1])


def run_plainly(path):
    scope = {"__name__": "__main__"}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return scope
