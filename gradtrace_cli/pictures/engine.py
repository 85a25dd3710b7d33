"""The layout process, run as a script: DOT texts in, drawings out, both marshalled.

Graphviz ignores Ctrl-C and can take all of a machine's memory, so it never runs in the user's process.
"""

from __future__ import annotations

import itertools
import marshal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_POINTS_PER_INCH = 72
_CLEARANCE = 7  # points between a title and a line or its frame
_MOST_LAYOUTS = 5
_MOST_BOXES_TO_REPEAT = 150  # a larger graph is laid out only once
_PIECES_OF_CURVE = 16


class _Area(NamedTuple):
    left: float
    right: float
    bottom: float
    top: float

    def holds(self, point: complex) -> bool:
        return self.left < point.real < self.right and self.bottom < point.imag < self.top


def _limit(seconds: int, megabytes: int) -> None:
    """The limit on processor time ends this process even if its parent was killed."""
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: megabytes << 20}
        for kind, value in limits.items():
            with suppress(ValueError, OSError):  # a lower limit is in force, or the system has no such limit
                resource.setrlimit(kind, (value, value))


def _lay_out(source: str, suffix: str) -> bytes:
    """Graphviz routes lines straight through the titles of frames. So each title is then slid along its frame to a
    gap between the lines, and if there is none, the frame is widened and the layout is done again."""
    import pygraphviz  # only now is its folder on the path

    graph = pygraphviz.AGraph(string=source)
    titles = {frame.name: frame.graph_attr["label"] for frame in _frames(graph)}
    if not titles and "key" not in graph:
        return bytes(graph.draw(format=suffix, prog="dot"))
    moved = _place(graph, {}, set())
    if not titles:
        return bytes(graph.draw(format=suffix))
    widths = {frame.name: float(frame.graph_attr["lwidth"]) * _POINTS_PER_INCH for frame in _frames(graph)}
    widened: dict[str, float] = {}
    sideways: set[str] = set()
    for attempt in range(1, _MOST_LAYOUTS if len(graph) <= _MOST_BOXES_TO_REPEAT else 0):
        striking = _lines_through(graph, moved) - sideways
        sideways |= striking
        lines, is_crowded = _lines(graph), bool(striking)
        for frame in _frames(graph):
            shortfall = widths[frame.name] - max(end - start for start, end in _gaps(frame, lines))
            if shortfall > 0:
                left, _, right, _ = _numbers(frame.graph_attr["bb"])
                # The new room may not all come in one place.
                widened[frame.name], is_crowded = right - left + attempt * shortfall, True
        if not is_crowded:
            break
        graph = pygraphviz.AGraph(string=source)
        moved = _place(graph, widened, sideways)
    lines = _lines(graph)
    for frame in _frames(graph):
        width, attributes = widths[frame.name], frame.graph_attr
        gaps = _gaps(frame, lines)
        start = next((start for start, end in gaps if end - start >= width), gaps[0][0])
        attributes["label"] = f"<{titles[frame.name]}>"
        attributes["lp"] = f"{start + width / 2},{_numbers(attributes['lp'])[1]}"
    return bytes(graph.draw(format=suffix))


def _place(graph: Any, least_widths: dict[str, float], sideways: set[str]) -> list[_Area]:
    """Writes the positions into the graph, ready to be drawn as they are. The lines with the ids in `sideways` end at
    the right sides of their boxes. Gives where labels were moved to, which the other lines know nothing of."""
    for edge in graph.edges():
        if edge.attr["id"] in sideways:
            edge.attr.update(tailport="e", headport="e")
    for frame in _frames(graph):
        if frame.name in least_widths:
            cell = f'<TD WIDTH="{round(least_widths[frame.name])}">{frame.graph_attr["label"]}</TD>'
            frame.graph_attr["label"] = f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0"><TR>{cell}</TR></TABLE>>'
    graph.layout("dot")
    moved = _straighten(graph)
    for node in graph.nodes():
        if node == "key":  # lined up with the heading; it has its row to itself
            left, (_, y) = _numbers(graph.graph_attr["bb"])[0], _numbers(node.attr["pos"])
            node.attr["pos"] = f"{left + _CLEARANCE + float(node.attr['width']) * _POINTS_PER_INCH / 2},{y}"
        if node.attr["peripheries"] == "2":  # the outer border would be added to its size a second time
            node.attr["width"] = node.attr["height"] = "0.3"
    return moved


def _straighten(graph: Any) -> list[_Area]:
    """In a frame within a frame, Graphviz bends the line between two neighbours to the left by its label's width."""
    centres = {node: complex(*_numbers(node.attr["pos"])) for node in graph.nodes()}
    rows = sorted({centre.imag for centre in centres.values()})
    next_row = dict(zip(rows[1:], rows, strict=False))
    parallel = Counter((edge[0], edge[1]) for edge in graph.edges())
    moved = []
    for edge in graph.edges():
        upper, lower = centres[edge[0]], centres[edge[1]]
        curve = _curve(edge)
        are_neighbours = next_row.get(upper.imag) == lower.imag and parallel[edge[0], edge[1]] == 1
        if not (are_neighbours and curve and edge.attr["lp"] and edge.attr["pos"].startswith("s")):
            continue
        leftmost = min(point.real for point in curve)
        if leftmost > min(upper.real, lower.real) - _CLEARANCE:
            continue
        top = upper.imag - float(edge[0].attr["height"]) * _POINTS_PER_INCH / 2
        bottom = lower.imag + float(edge[1].attr["height"]) * _POINTS_PER_INCH / 2
        tip, end = (upper + (lower - upper) * (upper.imag - y) / (upper.imag - lower.imag) for y in (top - 1, bottom))
        start = tip + (end - tip) * abs(curve[1] - curve[0]) / abs(end - tip)  # the arrowhead keeps its length
        words = [f"{point.real},{point.imag}" for point in (tip, start, start, end, end)]
        edge.attr["pos"] = "s," + " ".join(words)
        x, y = _numbers(edge.attr["lp"])
        left, half_width = (tip.real + end.real) / 2, x - leftmost
        edge.attr["lp"] = f"{left + half_width},{y}"
        moved.append(_Area(left + _CLEARANCE, left + 2 * half_width, bottom + 1, top - 1))
    return moved


def _lines_through(graph: Any, areas: list[_Area]) -> set[str]:
    if not areas:
        return set()
    return {edge.attr["id"] for edge in graph.edges() for at in _curve(edge) if any(area.holds(at) for area in areas)}


def _frames(graph: Any) -> Iterator[Any]:
    pending = graph.subgraphs()
    while pending:
        frame = pending.pop()
        pending.extend(frame.subgraphs())
        if frame.name.startswith("cluster"):
            yield frame


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _curve(edge: Any) -> list[complex]:
    """Points along an edge, from the tip of its arrow. Graphviz gives that tip, and then Bézier curves."""
    words = (edge.attr["pos"] or "").split()
    controls = [complex(*_numbers(word)) for word in words if word[0] not in "se"]
    points = [complex(*_numbers(word[2:])) for word in words if word[0] == "s"]
    for at in range(0, len(controls) - 3, 3):
        a, b, c, d = controls[at : at + 4]
        steps = (step / _PIECES_OF_CURVE for step in range(_PIECES_OF_CURVE + 1))
        points += [(1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d for t in steps]
    return points


def _lines(graph: Any) -> list[_Area]:
    """Every edge, as the areas of its short pieces."""
    pieces = (piece for edge in graph.edges() for piece in itertools.pairwise(_curve(edge)))
    return [
        _Area(min(a.real, b.real), max(a.real, b.real), min(a.imag, b.imag), max(a.imag, b.imag)) for a, b in pieces
    ]


def _gaps(frame: Any, lines: list[_Area]) -> list[tuple[float, float]]:
    """The stretches of a frame's title row that no line comes near, from left to right."""
    left, _, right, _ = _numbers(frame.graph_attr["bb"])
    middle = _numbers(frame.graph_attr["lp"])[1]
    reach = float(frame.graph_attr["lheight"]) * _POINTS_PER_INCH / 2
    blocked = [(piece.left, piece.right) for piece in lines if piece.bottom - reach < middle < piece.top + reach]
    gaps, start = [], left
    for first, last in [*sorted(blocked), (right, right)]:
        gaps.append((start + _CLEARANCE, min(first, right) - _CLEARANCE))
        start = max(start, last)
    return [gap for gap in gaps if gap[0] < gap[1]] or [(left + _CLEARANCE, left + _CLEARANCE)]


def main() -> None:
    sources, suffix, seconds, megabytes, folders = marshal.load(sys.stdin.buffer)
    sys.path.extend(folders)
    _limit(seconds, megabytes)
    marshal.dump([_lay_out(source, suffix) for source in sources], sys.stdout.buffer)


if __name__ == "__main__":
    main()
