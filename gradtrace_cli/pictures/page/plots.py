"""The page's plots, where a vanishing or exploding gradient is a slope."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradtrace_cli.model.trace import Trace, size_of
from gradtrace_cli.names.naming import local_stems
from gradtrace_cli.pictures.folding.selection import PictureSelection
from gradtrace_cli.pictures.names import Namer
from gradtrace_cli.pictures.page.listing import Json
from gradtrace_cli.report.text import grad_text, trouble_of

_MOST_POINTS = 500
_MOST_SERIES = 8
_FEWEST_STEPS = 3
_ENOUGH_STEPS = 5  # to show a trend


@dataclass
class _Series:
    """The same thing at each step of a loop, or at each block of a stack."""

    title: str
    steps: list[tuple[str, int]]  # a name and a tensor


def plots(selection: PictureSelection, namer: Namer) -> list[Json]:
    """The most telling first: one that runs through most of the graph, with one point for each step."""
    trace = selection.trace
    drawn = {tensor for node in selection.nodes for tensor in trace.outputs[node]}
    places = {node: place for place, node in enumerate(selection.nodes)}
    distinct: dict[tuple[float, ...], _Series] = {}  # the two sides of a sum have the same gradients
    for series in (*_variables(trace), *_modules(trace, namer)):
        series.steps = [(name, tensor) for name, tensor in series.steps if tensor in drawn]
        if len(series.steps) >= _FEWEST_STEPS:
            distinct.setdefault(tuple(size_of(trace.tensors[t].grad) for _, t in series.steps), series)

    def is_telling(series: _Series) -> bool:
        first, last = (places[trace.tensors[series.steps[end][1]].node or 0] for end in (0, -1))
        return len(series.steps) >= _ENOUGH_STEPS and 2 * (last - first) >= len(places)

    def plot(series: _Series) -> Json:
        names, tensors = zip(*series.steps, strict=True)
        return {"title": series.title, **steps_of(trace, tensors, names)}

    telling = [series for series in distinct.values() if is_telling(series)][:_MOST_SERIES]
    others = [series for series in distinct.values() if not is_telling(series)][: _MOST_SERIES - len(telling)]
    return [*map(plot, telling), _by_depth(selection, namer), *map(plot, others)]


def steps_of(trace: Trace, tensors: Sequence[int], names: Sequence[str]) -> Json:
    """One point for each step. Its name holds the step's number, and the plot gives it no other."""
    band = (len(tensors) - 1) // _MOST_POINTS + 1
    bands = (range(start, min(start + band, len(tensors))) for start in range(0, len(tensors), band))
    chosen = (max(steps, key=lambda step: size_of(trace.tensors[tensors[step]].grad)) for steps in bands)
    return {
        "points": [_point(trace, tensors[step], names[step], step) for step in chosen],
        "ends": [names[0], names[-1]],
        "caption": f"The largest of each {band} steps." if band > 1 else "",
    }


def _point(trace: Trace, tensor: int, name: str, x: int) -> Json:
    grad = trace.tensors[tensor].grad
    trouble = trouble_of(grad)
    log = round(math.log10(grad.norm), 4) if grad and not trouble and math.isfinite(grad.norm) else None
    return {"x": x, "tensor": tensor, "trouble": trouble, "log": log, "label": f"{name}: {grad_text(grad)}"}


def _variables(trace: Trace) -> Iterator[_Series]:
    for local, stem in zip(trace.names.locals, local_stems(trace), strict=True):
        # One that is assigned on several lines mixes unlike things, and would give a step several points.
        steps = [(f"{stem}#{count}", tensor) for count, tensor in enumerate(local.values, 1)]
        lines = {trace.site_of(tensor).location for _, tensor in steps[1:]}
        if not local.argument and len(lines) == 1:
            yield _Series(f"at each value of {stem}", steps)


def _modules(trace: Trace, namer: Namer) -> Iterator[_Series]:
    """The members of a stack, outermost first, and then each module that is called again and again."""
    stacks: dict[str, list[tuple[str, int]]] = defaultdict(list)
    calls: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for index, call in enumerate(trace.calls):
        if call.module and call.output is not None:
            calls[call.module].append((namer.call(index), call.output))
            if call.module.rpartition(".")[2].isdecimal():
                stacks[call.kind].append(calls[call.module][-1])
    yield from (_Series(f"after each {kind}", steps) for kind, steps in stacks.items())
    yield from (_Series(f"after each call of {namer.short(path)}", steps) for path, steps in calls.items())


def _by_depth(selection: PictureSelection, namer: Namer) -> Json:
    """The largest leaf and the largest intermediate at each distance from the root."""
    trace = selection.trace
    depths = _depths(selection)
    deepest = max(depths.values(), default=0)
    band = deepest // _MOST_POINTS + 1
    bands: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for tensor, depth in depths.items():
        maker = trace.tensors[tensor].node
        if maker is not None and not _is_transposed_leaf(trace, maker):
            bands[depth // band, trace.nodes[maker].is_leaf].append(tensor)
    points = []
    for (_, is_leaf), tensors in bands.items():
        tensor = max(tensors, key=lambda tensor: size_of(trace.tensors[tensor].grad))
        points.append({**_point(trace, tensor, namer.tensor(tensor), deepest - depths[tensor]), "leaf": is_leaf})
    where = f"in each band of {band} depths" if band > 1 else "at each depth"
    return {
        "title": "by distance from the root",
        "points": sorted(points, key=lambda point: point["x"]),
        "ends": ["inputs", "root"],
        "caption": f"The largest {where}. Rings are leaves and parameters.",
    }


def _depths(selection: PictureSelection) -> dict[int, int]:
    """For each tensor, the number of operations on its longest route to a root."""
    trace = selection.trace
    depths = dict.fromkeys(trace.roots, 0)
    for node in reversed(selection.nodes):
        beyond = 1 + max(depths.get(tensor, 0) for tensor in trace.outputs[node])
        for edge in selection.inputs(node):
            tensor = trace.edges[edge].tensor
            depths[tensor] = max(depths.get(tensor, 0), beyond)
    return depths


def _is_transposed_leaf(trace: Trace, node: int) -> bool:
    """A Linear's transposed weight would put a weight's gradient among those of the activations."""
    if trace.nodes[node].op != "t" or not trace.inputs[node]:
        return False
    return trace.nodes[trace.tensors[trace.edges[trace.inputs[node][0]].tensor].node or 0].is_leaf
