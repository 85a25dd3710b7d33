"""A script that waits at a backward call while the shell asks one question after another.

Each question takes the graph anew, as its command would have at that call, so none can see what another did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from gradtrace_cli.capture.building import TraceBuilder
from gradtrace_cli.capture.probes.tracing.integer_sources import IntegerSources
from gradtrace_cli.model.errors import GradtraceError, NeedsOwnRunError, UnknownNameError
from gradtrace_cli.model.reporting import Progress, Remarks
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.replay.held_graph import HeldGraph
from gradtrace_cli.run.plan import Plan
from gradtrace_cli.run.roots import hold_graph
from gradtrace_cli.run.target_run import TargetRun
from gradtrace_cli.source.spellings import may_yet_be_bound
from gradtrace_cli.torch_compat.engine import acts_on_accumulation
from gradtrace_cli.torch_compat.patches import Patches


class Standstill:
    def __init__(self, run: TargetRun) -> None:
        controller = run.controller
        assert controller.paused is not None and controller.held is not None
        self._run, self._controller, self._paused = run, controller, controller.paused
        self.options, self.trace = run.options, controller.held.trace
        self.options.step = max(controller.calls, 1)  # Ctrl-C may have stopped it before the call that was asked for
        self._look_up = controller.held.snapshot.look_up
        self._judged: tuple[HeldGraph, Remarks] | None = None  # the rules see each call once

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
        if self._run.session.forward.promoted:
            raise NeedsOwnRunError("This must see the script without the gradients that --from turned on")

    def answer(self, plan: Plan, respond: Callable[[TargetRun], int], progress: Progress) -> int:
        """Raises NeedsOwnRunError if the command would have run the script in another way."""
        self._check_options(plan)
        controller, is_judged = self._controller, plan.checker is not None
        checker = controller.plan.checker if is_judged else None  # the shell's, which its probes report to
        with Patches() as undo:
            undo.set(self._run.host, "progress", progress)
            undo.set(controller, "plan", replace(controller.plan, options=plan.options, checker=checker))
            undo.set(controller, "remarks", Remarks(controller.remarks))
            undo.set(controller, "held", None)
            built, held = self._graph(plan)
            self._check_names(plan, built, held)
            with _gradients_put_back(held):
                if is_judged and self._judged is not None:
                    self._judged[0].snapshot.made_from_integers.update(held.snapshot.made_from_integers)
                    controller.held, controller.remarks = self._judged
                else:
                    controller.prepare_answer(self._paused, built, held)
                if is_judged and self._judged is None:
                    held.disposable, self._judged = False, (held, controller.remarks)
                return respond(self._run)

    def _check_options(self, plan: Plan) -> None:
        if not plan.stops_before_backward:
            raise NeedsOwnRunError("This watches the script train")
        asked, own = plan.options, self.options
        if plan.checker is None:  # these take effect after the forward pass
            asked = replace(asked, to=own.to, edits=own.edits, most_nodes=own.most_nodes)
            asked = asked if self._paused.is_model else replace(asked, reduce=own.reduce)
        if asked != own:
            raise NeedsOwnRunError("This asks about another target, call or setting than the shell's")

    def _graph(self, plan: Plan) -> tuple[TraceBuilder, HeldGraph]:
        paused, options = self._paused, plan.options
        try:
            if not paused.call.roots:
                return self._controller.graph_without_backward(paused, options.to)
            return hold_graph(paused, options.to, options)
        except UnknownNameError as error:
            if not all(may_yet_be_bound(name, self._run.session.forward.positions) for name in options.to):
                raise
            raise NeedsOwnRunError(f"The script does not hold {', '.join(options.to)} at this call") from error

    def _check_names(self, plan: Plan, built: TraceBuilder, held: HeldGraph) -> None:
        """A command acts on these names while the forward pass runs, and that is now over."""
        resolver = Resolver(held.trace, Remarks(), held.snapshot.look_up)
        for name in [*plan.sources, *(edit.tensor for edit in plan.options.edits)]:
            for index in _tensors_named(resolver, name):
                tensor = held.trace.tensors[index]
                is_constant = tensor.node is None and not (tensor.facts and tensor.facts.requires_grad)
                if is_constant and not self._stands_for_another(index, built):
                    raise NeedsOwnRunError(_not_differentiable(name))
        for index in _tensors_named(resolver, plan.why.name) if plan.why else ():
            tensor = held.trace.tensors[index]
            if tensor.node is None and tensor.facts and not tensor.facts.is_leaf:
                raise NeedsOwnRunError("This intermediate must be followed through the forward pass")

    def _stands_for_another(self, index: int, built: TraceBuilder) -> bool:
        """An integer tensor stands for the first differentiable one that was made from it."""
        snapshot, integers = built.snapshot, self._run.session.probe(IntegerSources)
        if index not in snapshot.made_from_integers and index in snapshot.objects and integers is not None:
            made = integers.first_made_from(snapshot.objects[index], built)
            if made is not None:
                snapshot.made_from_integers[index] = made
        return index in snapshot.made_from_integers


def _not_differentiable(name: str) -> str:
    return f"{name} did not require grad in this run (`shell --from NAME` turns that on from the start)"


def _tensors_named(resolver: Resolver, name: str) -> list[int]:
    """None for a bad name, which the question itself explains."""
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
