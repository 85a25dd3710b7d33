"""A script that waits at a backward call while the shell asks one question after another.

Each question takes the graph anew, as its command would have at that call, so none can see what another did.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.probes.tracing.integer_sources import IntegerSources
from gradtrace_cli.model.errors import GradtraceError, NeedsOwnRunError, UnknownNameError
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.replay.held_graph import HeldGraph
from gradtrace_cli.run.paused import PausedProgram
from gradtrace_cli.run.policies.asking import hold_for_questions
from gradtrace_cli.run.roots import Graph, graph_at_end, hold_graph
from gradtrace_cli.run.state import RunState
from gradtrace_cli.source.spellings import may_yet_be_bound
from gradtrace_cli.targets.options import RunOptions
from gradtrace_cli.torch_compat.engine import acts_on_accumulation
from gradtrace_cli.torch_compat.patches import Patches


class WaitingScript:
    """The shell's script, for as long as it stays at one call."""

    def __init__(self, paused: PausedProgram, held: HeldGraph, state: RunState) -> None:
        self._paused, self._state, self._session = paused, state, paused.session
        self.options, self.trace = state.options, held.trace
        self._look_up = held.snapshot.look_up
        self._judged: RunState | None = None  # the rules see each call once

    @property
    def has_more_calls(self) -> bool:
        """Neither a bare model nor a script that has ended has any."""
        return bool(self._paused.call.roots) and not self._paused.is_model

    @property
    def description(self) -> str:
        if self._paused.is_model:
            return "The model has run forward."
        if not self.has_more_calls:
            return "The script has ended without a backward call."
        return f"The script is waiting at backward call {self.options.step} ({self._paused.where.site.location})."

    def check_known(self, names: Sequence[str]) -> None:
        resolver = Resolver(self.trace, Remarks(), self._look_up)
        for name in names:
            if not resolver.knows(name):
                resolver.selection(name)

    def check_is_unaltered(self) -> None:
        """An input that requires grad can hide a fault, such as a checkpoint that loses its gradients without one."""
        if self._session.forward.promoted:
            raise NeedsOwnRunError("This must see the script without the gradients that --from turned on")

    @contextmanager
    def asked(self, options: RunOptions, sources: Sequence[str] = ()) -> Iterator[RunState]:
        """The state that a command would answer from. Raises NeedsOwnRunError if it would run the script otherwise."""
        own = self.options
        # These take effect after the forward pass, so each question can have its own.
        same = replace(options, to=own.to, edits=own.edits, most_nodes=own.most_nodes)
        self._check_options(same if self._paused.is_model else replace(same, reduce=own.reduce))
        graph = self._graph(options, sources)
        state = replace(self._state, options=options, checker=None, remarks=Remarks(self._state.remarks))
        with _gradients_put_back(graph.held):
            hold_for_questions(self._paused, graph, state)
            yield state

    @contextmanager
    def judged(
        self, options: RunOptions, sources: Sequence[str] = (), followed: str | None = None
    ) -> Iterator[RunState]:
        """As `asked`, with the findings of this call. `followed` is the name that `why` asks about."""
        self._check_options(options)
        graph = self._graph(options, sources)
        if followed is not None:
            _check_was_followed(graph.held, followed)
        with _gradients_put_back(graph.held):
            if self._judged is None:
                state = replace(self._state, options=options, remarks=Remarks(self._state.remarks))
                hold_for_questions(self._paused, graph, state)
                graph.held.disposable, self._judged = False, state
            assert self._judged.held is not None
            self._judged.held.snapshot.made_from_integers.update(graph.held.snapshot.made_from_integers)
            yield self._judged

    def _check_options(self, options: RunOptions) -> None:
        if options != self.options:
            raise NeedsOwnRunError("This asks about another target, call or setting than the shell's")

    def _graph(self, options: RunOptions, sources: Sequence[str]) -> Graph:
        paused = self._paused
        try:
            graph = hold_graph(paused, options.to, options) if paused.call.roots else graph_at_end(paused, options)
        except UnknownNameError as error:
            if not all(may_yet_be_bound(name, self._session.forward.positions) for name in options.to):
                raise
            raise NeedsOwnRunError(f"The script does not hold {', '.join(options.to)} at this call") from error
        for name in (*sources, *(edit.tensor for edit in options.edits)):
            self._check_is_differentiable(graph, name)
        return graph

    def _check_is_differentiable(self, graph: Graph, name: str) -> None:
        """A command would make it so while the forward pass runs, and that is now over."""
        for index in _tensors_named(graph.held, name):
            tensor = graph.held.trace.tensors[index]
            is_constant = tensor.node is None and not (tensor.facts and tensor.facts.requires_grad)
            if is_constant and not self._stands_for_another(index, graph.built):
                raise NeedsOwnRunError(
                    f"{name} did not require grad in this run (`shell --from NAME` turns that on from the start)"
                )

    def _stands_for_another(self, index: int, built: TraceBuilder) -> bool:
        """An integer tensor stands for the first differentiable one that was made from it."""
        snapshot, integers = built.snapshot, self._session.probe(IntegerSources)
        if index not in snapshot.made_from_integers and index in snapshot.objects and integers is not None:
            made = integers.first_made_from(snapshot.objects[index], built)
            if made is not None:
                snapshot.made_from_integers[index] = made
        return index in snapshot.made_from_integers


def _check_was_followed(held: HeldGraph, name: str) -> None:
    for index in _tensors_named(held, name):
        tensor = held.trace.tensors[index]
        if tensor.node is None and tensor.facts and not tensor.facts.is_leaf:
            raise NeedsOwnRunError("This intermediate must be followed through the forward pass")


def _tensors_named(held: HeldGraph, name: str) -> list[int]:
    """None for a bad name, which the question itself explains."""
    resolver = Resolver(held.trace, Remarks(), held.snapshot.look_up)
    try:
        return resolver.tensors(name) if resolver.knows(name) else [resolver.selection(name).tensor]
    except GradtraceError as error:
        if isinstance(error, UnknownNameError) and parse_name(name).line is not None:
            raise NeedsOwnRunError(f"Nothing that required grad was made at {name}") from error
        return []


@contextmanager
def _gradients_put_back(held: HeldGraph) -> Iterator[None]:
    """A custom Function may run a backward of its own. That writes `.grad`, and only then is its result whole."""
    with Patches() as undo:
        if any(node.custom for node in held.trace.nodes):
            leaves = [tensor for tensor in held.snapshot.objects.values() if tensor.is_leaf and tensor.requires_grad]
            for leaf in leaves:
                undo.callback(setattr, leaf, "grad", leaf.grad)
                if leaf.grad is not None:
                    undo.callback(torch.no_grad()(leaf.grad.copy_), leaf.grad.detach().clone())
            held.disposable = not any(map(acts_on_accumulation, leaves))
        yield
