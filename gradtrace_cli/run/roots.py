"""Starts the graph at `--to` instead of at the roots of the script's own call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.replay.passes import Passes
from gradtrace_cli.replay.paused import PausedProgram
from gradtrace_cli.replay.subject import LiveSubject
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.targets.reduction import DESCRIPTIONS, projection_generator, weights_for


def subject_for(
    paused: PausedProgram, to: Sequence[str], options: RunOptions, is_model: bool, disposable: bool
) -> LiveSubject:
    """The graph behind `to`, or behind the roots of the call. Node ids are the same either way."""
    snapshot = paused.snapshot(options.most_nodes, paused.session.observer.wanted.held if to else ())
    ends = [snapshot.resolver.tensor(name) for name in to]
    trace = snapshot.trace
    if not to:
        return paused.subject(snapshot, disposable=disposable)
    own_seeds = dict(zip(trace.roots, paused.call.seeds, strict=True))
    seeds, notes, generator = [], [], projection_generator(options.seed)
    for name, end in zip(to, ends, strict=True):
        like = snapshot.objects.get(end)
        if like is None and (trace.tensors[end].node is None or options.reduce == "square"):
            raise GradtraceError(f"The script no longer holds '{name}' at its backward call. Name it by a variable.")
        like = Passes(snapshot.graph, []).zeros(end) if like is None else like
        assert like is not None
        if end in own_seeds and not (options.reduce and like.numel() > 1):
            seeds.append(own_seeds[end])
        elif like.numel() == 1 or (not like.dtype.is_floating_point and not like.is_complex()):
            seeds.append(torch.ones_like(like) * paused.scale)
        else:
            how = options.reduce or ("random" if is_model else "sum")
            notes.append(
                f"{name} is not a scalar, so gradients are those of {DESCRIPTIONS[how]} of it (--reduce {how})."
            )
            seeds.append(weights_for(like, how, generator) * paused.scale)
    unchanged = ends == trace.roots and all(
        uses or index in ends or trace.tensors[index].node is None for index, uses in enumerate(trace.uses)
    )
    if not unchanged:
        roots = [
            snapshot.objects[end] if end in snapshot.objects else snapshot.graph.gradient_edge(end) for end in ends
        ]
        numbers = {id(live): node.number for live, node in zip(snapshot.graph.nodes, trace.nodes, strict=True)}
        snapshot = Snapshot(paused.session, roots, paused.scope, paused.frames, (), options.most_nodes, numbers)
    subject = paused.subject(snapshot, seeds, disposable)
    for name, root in zip(to, subject.trace.roots, strict=True):
        subject.trace.tensors[root].name = subject.trace.tensors[root].name or name
    if is_model and notes:
        subject.trace.remarks[:] = [note for note in subject.trace.remarks if not note.startswith("loss is ")]
    subject.trace.remarks += notes
    return subject


def final_subject(paused: PausedProgram, options: RunOptions) -> LiveSubject:
    """For a script that has ended without a backward call."""
    subject = subject_for(paused, options.to or ["loss"], options, False, disposable=True)
    subject.trace.note(f"The script ended without a backward call, so the root is {', '.join(options.to) or 'loss'}.")
    return subject
