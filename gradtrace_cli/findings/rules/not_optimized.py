"""not_optimized: parameters get gradients, and nothing updates them.

self.layers = [nn.Linear(8, 8) for _ in range(3)]    # a plain list
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import library_line, related
from gradtrace_cli.findings.coverage import Coverage, is_passing_copy
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import LeafHistory, Timeline
from gradtrace_cli.model.evidence import LeafState
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.model.updates import GradEvent

_IDLE = (
    "This optimizer holds none of the parameters that the loss depends on.",
    "Build it from the model that is run, after that model is complete.",
)
_UNREGISTERED = (
    "These tensors are not registered with their module, so model.parameters() leaves them out.",
    "Use nn.Parameter for a tensor, and nn.ModuleList, nn.ModuleDict or nn.ParameterList for a list or dict.",
)
_IN_FORWARD = ("These parameters are made inside forward, so no optimizer has them.", "Make them in __init__.")
_LATE = (
    "This optimizer is built before these parameters are added to the model.",
    "Build it after the model is complete.",
)
_LEFT_OUT = (
    "No optimizer has these parameters.",
    "Give them to the optimizer, or freeze them with requires_grad_(False).",
)
# A GAN's generator may have its gradients cleared after each of the critic's turns, which are seldom more than five.
_WIPES_TO_GIVE_UP = 8


class NotOptimized(Rule):
    """The rule for parameters that get gradients and that nothing updates."""

    kind = "not_optimized"
    needs = (LeafState, GradEvent)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        coverage = Coverage(timeline)
        for leaf in coverage.left_out:
            if leaf.name and (leaf.facts.parameter or leaf.state.unregistered) and not is_passing_copy(leaf):
                finding = _left_out(coverage, leaf)
                if finding.severity == "error" or not timeline.cut_short:
                    yield finding
        if not timeline.cut_short:
            yield from _never_stepped(timeline)

    def unchecked(self, timeline: Timeline) -> str | None:
        return None if timeline.optimizers else "no optimizer was seen"

    def is_too_early(self, timeline: Timeline) -> bool:
        """The script may update them by hand, or through master weights."""
        return not timeline.steps


def _left_out(coverage: Coverage, leaf: LeafHistory) -> Finding:
    built, made = coverage.optimizer_for(leaf).site.location, leaf.facts.site.location
    severity = "error"
    if coverage.idle is not None:
        (message, fix), location = _IDLE, built
    elif leaf.state.unregistered:
        (message, fix), location = _UNREGISTERED, made
        if not leaf.facts.parameter and library_line(leaf.facts.site)[1]:
            severity = "note"  # a library may make a constant require grad, to start a sum of losses
    elif leaf.state.made_in_forward:
        (message, fix), location = _IN_FORWARD, made
    elif coverage.came_late(leaf):
        (message, fix), location = _LATE, built
    else:
        (message, fix), location = _LEFT_OUT, built
        severity = "note" if _looks_deliberate(coverage, leaf) else "warning"
    lines = related(("the optimizer is built here", built), ("they are made here", made), besides=location)
    evidence = ["They get gradients, but their values never change."]
    return Finding(NotOptimized.kind, severity, message, location, [leaf.name or ""], fix, evidence, lines)


def _looks_deliberate(coverage: Coverage, leaf: LeafHistory) -> bool:
    """A backbone, a teacher, a fixed critic, or a model whose input is what is being optimized."""
    if not leaf.state.training or not any(other.facts.parameter for other in coverage.trained):
        return True
    if leaf.facts.model in coverage.trained_models:
        return leaf.uses[1] < coverage.first_trained_use
    return leaf.state.loaded


def _never_stepped(timeline: Timeline) -> Iterator[Finding]:
    stepped = {*timeline.stepped, *timeline.stepped_later.intersection(timeline.optimizers)}
    updated = {key for found in stepped for key in timeline.optimizers[found].keys}
    # A script can end before a GAN's generator gets its turn, or with GradScaler still skipping steps.
    none_will_step = timeline.ended and not stepped and not timeline.scaled
    for optimizer in timeline.optimizers.values():
        waiting = [leaf for leaf in timeline.members(optimizer) if leaf.facts.key not in updated and not leaf.changed]
        wipes = max((len(timeline.ledger.accounts[leaf.facts.key].discarded) for leaf in waiting), default=0)
        names = [leaf.name or "(unnamed)" for leaf in waiting if leaf.live_calls > 1]
        wasted = wipes >= _WIPES_TO_GIVE_UP and (bool(timeline.stepped) or not timeline.scaled)
        if names and (none_will_step or wasted):
            message = f"This optimizer's step() is never called in {timeline.all_calls} backward calls."
            fix = "Call optimizer.step() after backward."
            evidence = [f"Its gradients were cleared {wipes} times without being used."] if wipes else []
            yield Finding(NotOptimized.kind, "error", message, optimizer.site.location, names, fix, evidence)
