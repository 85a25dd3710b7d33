"""Findings about parameters that get a gradient and that nothing updates."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from gradtrace_cli.findings.common import related
from gradtrace_cli.findings.history import History
from gradtrace_cli.model.evidence import OptimizerFacts
from gradtrace_cli.model.trace import Finding

# For each cause: what happened, the fix, and whether to blame the optimizer's line or the parameter's.
_CAUSES = {
    "idle": (
        "This optimizer holds other parameters than those that the loss depends on.",
        "Build it from the model that is run, after that model is complete.",
        True,
    ),
    "late": (
        "This optimizer is built before these parameters are added to the model.",
        "Build it after the model is complete.",
        True,
    ),
    "unregistered": (
        "The module does not register these, so its parameters() leaves them out.",
        "Use nn.Parameter for a tensor, and nn.ModuleList, nn.ModuleDict or nn.ParameterList for a list or dict.",
        False,
    ),
    "in forward": (
        "These parameters are made inside forward, so no optimizer has them.",
        "Make them in __init__.",
        False,
    ),
    "left out": (
        "No optimizer has these parameters.",
        "Give them to the optimizer, or freeze them with requires_grad_(False).",
        True,
    ),
}


class Coverage:
    def __init__(
        self, histories: Mapping[int, History], optimizers: Sequence[OptimizerFacts], judged: Collection[int]
    ) -> None:
        self._optimizers = optimizers
        self._members = {o.key: [histories[key] for key in o.keys if key in histories] for o in optimizers}
        self._trained = [history for members in self._members.values() for history in members if history.live_calls]
        self._models = {history.facts.model for history in self._trained}
        held = {key for optimizer in optimizers for key in optimizer.keys}
        # Whoever writes to one of a module's parameters by hand is looking after that module.
        tended = {
            (h.facts.model, h.facts.module)
            for key, h in histories.items()
            if key not in held and h.is_written_to and h.facts.model
        }
        by_hand = any(h.good_steps and not h.live_calls for members in self._members.values() for h in members)
        self._left_out = [
            history
            for key, history in histories.items()
            if key not in held and history.live_calls and not (history.changed or history.asked_for)
            if (history.facts.model, history.facts.module) not in tended and not by_hand
        ]
        self.idle = next((o for o in optimizers if o.key in judged and self._is_idle(o)), None)

    def _is_idle(self, optimizer: OptimizerFacts) -> bool:
        """It holds nothing that the loss uses, while a model that the loss does use is in no optimizer."""
        members = self._members[optimizer.key]
        replaced = all(not history.live_calls and history.is_absent_or_copied for history in members)
        return bool(members) and replaced and any(self._replaces(optimizer, history) for history in self._left_out)

    def _replaces(self, optimizer: OptimizerFacts, history: History) -> bool:
        """What is frozen gives way only to what came later, as LoRA's weights do."""
        frozen = any(not member.facts.requires_grad for member in self._members[optimizer.key])
        return (
            bool(history.facts.model)
            and not history.is_passing_copy
            and (not frozen or history.state.order > optimizer.order)
        )

    def explains(self, history: History) -> bool:
        """Whether an unused parameter is only the old half of a replacement that is reported here."""
        late = any(self._cause(other) == "late" for other in self._left_out)
        return late and history.facts.model not in self._models

    def findings(self) -> Iterator[Finding]:
        for history in self._left_out:
            if history.not_leaf is not None:
                yield history.not_leaf
            elif (
                history.name and (history.facts.parameter or history.state.unregistered) and not history.is_passing_copy
            ):
                cause = self._cause(history)
                message, fix, blames_optimizer = _CAUSES[cause]
                built, made = self._optimizer_for(history).site.location, history.facts.site.location
                location = built if blames_optimizer else made
                lines = related(("the optimizer is built here", built), ("they are made here", made), besides=location)
                severity = "error" if cause != "left out" else "note" if self._looks_deliberate(history) else "warning"
                evidence = ["They get gradients, and their values never change."]
                yield Finding("not_optimized", severity, message, location, [history.name], fix, evidence, lines)

    def _optimizer_for(self, history: History) -> OptimizerFacts:
        sharing = (
            o for o in self._optimizers if any(h.facts.model == history.facts.model for h in self._members[o.key])
        )
        return self.idle or next(sharing, self._optimizers[-1])

    def _cause(self, history: History) -> str:
        if self.idle is not None:
            return "idle"
        if history.state.unregistered:
            return "unregistered"
        if any(frame.function.endswith("forward") for frame in history.facts.site.frames):
            return "in forward"
        late = history.state.order > self._optimizer_for(history).order and history.facts.model in self._models
        return "late" if late and history.facts.parameter else "left out"

    def _looks_deliberate(self, history: History) -> bool:
        """A backbone, a teacher, a fixed critic, or a model whose input is what is being optimized."""
        if not history.state.training or not any(other.facts.parameter for other in self._trained):
            return True
        if history.facts.model in self._models:
            return history.last_position < min(other.first_position for other in self._trained)
        return history.state.loaded
