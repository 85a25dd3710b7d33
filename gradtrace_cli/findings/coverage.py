"""Works out which leaves the optimizers cover, and which of those that go without a gradient were meant to learn."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from gradtrace_cli.findings.timeline import LeafHistory, Miss, Timeline
from gradtrace_cli.model.evidence import OptimizerFacts


class Coverage:
    """How a run's optimizers cover its leaves: which are trained, which are left out, and which were meant to learn."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.optimizers = list(timeline.optimizers.values())
        members = [leaf for optimizer in self.optimizers for leaf in timeline.members(optimizer)]
        self.trained = [leaf for leaf in members if leaf.live_calls]
        self.trained_models = {leaf.facts.model for leaf in self.trained}
        self.left_out = _left_out(timeline, members) if self.optimizers else []
        self.idle = next((o for o in self.optimizers if timeline.is_judged(o) and self._is_idle(o)), None)

    def starved(self, rule: str) -> Iterator[tuple[LeafHistory, Miss]]:
        """The leaves that one rule has found to go without a gradient. With optimizers, only theirs count."""
        timeline = self._timeline
        leaves = [leaf for leaf in timeline.leaves.values() if leaf.name is not None]
        if self.optimizers:
            judged = [o for o in self.optimizers if timeline.is_judged(o) and o is not self.idle]
            leaves = [leaf for optimizer in judged for leaf in timeline.members(optimizer)]
        return ((leaf, miss) for leaf in leaves if (miss := leaf.starved_by) and miss.rule == rule)

    @cached_property
    def models_with_gradients(self) -> set[str | None]:
        reached = self._timeline.leaves.values()
        return {
            leaf.facts.model
            for leaf in reached
            if leaf.live_calls or (leaf.last_miss and leaf.last_miss.rule == "zero")
        }

    def should_learn(self, leaf: LeafHistory) -> bool:
        """What is in an optimizer is meant to. With none, so is whatever belongs with something that does learn."""
        if self.optimizers or leaf.asked_for:
            return True
        return leaf.facts.model is not None and leaf.facts.model in self.models_with_gradients

    def optimizer_for(self, leaf: LeafHistory) -> OptimizerFacts:
        return self.idle or self._first_optimizers.get(leaf.facts.model, self.optimizers[-1])

    @cached_property
    def _first_optimizers(self) -> dict[str | None, OptimizerFacts]:
        """By model, the first that has any of its parameters."""
        members = self._timeline.members
        return {leaf.facts.model: optimizer for optimizer in reversed(self.optimizers) for leaf in members(optimizer)}

    @cached_property
    def first_trained_use(self) -> int:
        """The first node to use a leaf that is trained."""
        return min(leaf.uses[0] for leaf in self.trained)

    def came_late(self, leaf: LeafHistory) -> bool:
        """Whether a parameter was added to a model after its optimizer was built."""
        made_later = leaf.facts.key > self.optimizer_for(leaf).key
        return made_later and leaf.facts.parameter and leaf.facts.model in self.trained_models

    def _is_idle(self, optimizer: OptimizerFacts) -> bool:
        """It holds nothing that the loss uses, while a model that the loss does use is in no optimizer."""
        members = self._timeline.members(optimizer)
        if not members or not all(map(_is_replaced, members)):
            return False
        used = [leaf for leaf in self.left_out if leaf.facts.model and not is_passing_copy(leaf)]
        if all(leaf.facts.requires_grad for leaf in members):
            return bool(used)
        # What is frozen gives way only to what came later, as LoRA's weights do.
        return any(leaf.facts.key > optimizer.key for leaf in used)


def _left_out(timeline: Timeline, members: list[LeafHistory]) -> list[LeafHistory]:
    """The leaves that get gradients, and that neither an optimizer nor the script updates."""
    # With master weights, the optimizer steps on gradients that the script hands it, and copies the result back.
    if any(leaf.good_steps and not leaf.live_calls for leaf in members):
        return []
    held = {leaf.facts.key for leaf in members}
    outside = [leaf for key, leaf in timeline.leaves.items() if key not in held]
    # Whoever writes to one of a module's parameters by hand is looking after that module.
    tended = {(leaf.facts.model, leaf.facts.module) for leaf in outside if _is_written_to(leaf) and leaf.facts.model}
    return [leaf for leaf in outside if _wastes_gradient(leaf) and (leaf.facts.model, leaf.facts.module) not in tended]


def _wastes_gradient(leaf: LeafHistory) -> bool:
    return bool(leaf.live_calls) and not (leaf.changed or leaf.asked_for)


def is_passing_copy(leaf: LeafHistory) -> bool:
    return leaf.rewrapped and leaf.live_calls < 2


def _is_written_to(leaf: LeafHistory) -> bool:
    return leaf.changed or (bool(leaf.facts.cuts) and not leaf.rewrapped)


def _is_replaced(leaf: LeafHistory) -> bool:
    miss = leaf.last_miss
    return not leaf.live_calls and miss is not None and (miss.rule in ("unused", "frozen") or miss.copied)
