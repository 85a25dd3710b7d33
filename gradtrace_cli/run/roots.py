"""Takes the graph of a paused program: behind the roots of its call, or behind `--to`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.probes.tracing.requested_names import RequestedNames
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.corridor import in_history
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.names.indexing import INDEXED_ROOTS, Selection
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.replay.elements import picked, placed
from gradtrace_cli.replay.held_graph import HeldGraph
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.targets.reduction import DESCRIPTIONS, projection_generator, weights_for


class Graph(NamedTuple):
    """The graph of one backward call: as it was turned into a trace, and as it is kept alive for more passes."""

    built: TraceBuilder
    held: HeldGraph


def graph_at_end(paused: PausedProgram, options: RunOptions) -> Graph:
    """For a script that has ended with no backward call. Raises UnknownNameError if the root names nothing."""
    to = options.to or ["loss"]
    graph = hold_graph(paused, to, options)
    graph.held.trace.remarks.append(
        f"The script ended without a backward call, so the gradients are those of {', '.join(to)}."
    )
    return graph


def hold_graph(paused: PausedProgram, to: Sequence[str], options: RunOptions) -> Graph:
    """Node ids are the same with `to` as without."""
    graph, names = LiveGraph(options.most_nodes), paused.session.probe(RequestedNames)
    graph.extend(paused.call.roots)
    graph.extend(names.held if to and names else ())
    built = paused.build(paused.call.roots, graph)
    seeds = [torch.ones(()) if seed is None else seed.detach() for seed in paused.call.seeds]
    reductions: list[str] = []
    if to:
        resolver = Resolver(built.trace, Remarks(), built.snapshot.look_up)
        ends = [(name, resolver.selection(name)) for name in to]
        own_seeds = dict(zip(built.trace.roots, seeds, strict=True))
        by_end, reductions = _seeds(paused, built.snapshot, ends, own_seeds, options)
        seeds, built = list(by_end.values()), _starting_at(paused, built, list(by_end), options)
        roots = dict(zip(by_end, built.trace.roots, strict=True))
        for name, end in ends:
            root = built.trace.tensors[roots[end.tensor]]
            if end.axes is None:
                root.name = root.name or name
            else:
                built.trace.about[INDEXED_ROOTS] = ", ".join(to)
    built.trace.remarks += reductions or filter(None, [paused.root_remark])
    return Graph(built, HeldGraph(built.snapshot, seeds, paused.scale))


def _seeds(
    paused: PausedProgram,
    snapshot: Snapshot,
    ends: list[tuple[str, Selection]],
    own_seeds: dict[int, Tensor],
    options: RunOptions,
) -> tuple[dict[int, Tensor], list[str]]:
    """By tensor, the gradient that backward starts with, and a remark for each end that is not a scalar."""
    seeds: dict[int, Tensor] = {}
    remarks, generator = [], projection_generator(options.seed)
    for name, end in ends:
        whole = snapshot.objects.get(end.tensor)
        if whole is None and snapshot.trace.tensors[end.tensor].node is not None and options.reduce != "square":
            whole = Passes(snapshot.graph, []).zeros(end.tensor)
        if whole is None:
            raise GradtraceError(f"The script no longer holds '{name}' at its backward call. Name it by a variable.")
        like = picked(whole.detach(), end)
        if end.axes is None and end.tensor in own_seeds and not (options.reduce and like.numel() > 1):
            seed = own_seeds[end.tensor]
        elif like.numel() == 1 or not (like.is_floating_point() or like.is_complex()):
            seed = torch.ones_like(like) * paused.scale
        else:
            how = options.reduce or ("random" if paused.is_model else "sum")
            remarks.append(
                f"{name} is not a scalar, so gradients are those of {DESCRIPTIONS[how]} of it (--reduce {how})."
            )
            seed = weights_for(like, how, generator) * paused.scale
        seed = placed(seed, end, whole)
        seeds[end.tensor] = seeds[end.tensor] + seed if end.tensor in seeds else seed
    return seeds, remarks


def _starting_at(paused: PausedProgram, built: TraceBuilder, ends: list[int], options: RunOptions) -> TraceBuilder:
    trace, snapshot = built.trace, built.snapshot
    in_graph = [index for index, tensor in enumerate(trace.tensors) if tensor.node is not None]
    if ends == trace.roots and all(in_history(trace, index) for index in in_graph):
        return built
    roots = [snapshot.objects[end] if end in snapshot.objects else snapshot.graph.gradient_edge(end) for end in ends]
    numbers = {id(live): node.number for live, node in zip(snapshot.graph.nodes, trace.nodes, strict=True)}
    return paused.build(roots, LiveGraph(options.most_nodes, numbers))
