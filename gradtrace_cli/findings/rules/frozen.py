"""frozen: a tensor that is meant to learn does not require grad.

encoder.requires_grad_(False)
encoder.requires_grad = True    # only adds an attribute
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from gradtrace_cli.findings.common import about, in_frozen_optimizers, lacking_history, related
from gradtrace_cli.findings.coverage import Coverage
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import LeafHistory, Miss, Timeline
from gradtrace_cli.model.evidence import Backward, LeafState
from gradtrace_cli.model.trace import Finding, Site
from gradtrace_cli.queries.common.absence import cuts_after, cuts_behind
from gradtrace_cli.queries.common.describe import label_of


class Frozen(Rule):
    """The rule for a tensor that is meant to learn and does not require grad."""

    kind = "frozen"
    needs = (LeafState,)

    def explain_miss(self, seen: Backward, tensor: int) -> Miss | None:
        trace = seen.trace
        facts = trace.tensors[tensor].facts
        if facts is None or facts.requires_grad:
            return None
        is_leaf = facts.parameter or tensor in seen.leaves
        if not is_leaf and (cuts_behind(trace, tensor) or cuts_after(trace, tensor)):
            return None  # it was computed from something that does require grad
        return Miss(self.kind, _finding(seen.leaves.get(tensor) or LeafState(tensor, facts)))

    def explain_crash(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        trace = seen.trace
        for tensor, consequence in lacking_history(seen):
            blamed = in_frozen_optimizers(seen)
            if not blamed and cuts_behind(trace, tensor):
                continue
            if not blamed and tensor in trace.roots:
                blamed = [index for index, state in seen.leaves.items() if not state.facts.requires_grad]
            blamed = [index for index in blamed if seen.leaves[index].unfreeze_attempt] or blamed
            for index in blamed:
                finding = about(_finding(seen.leaves[index]), trace.name_of(index))
                yield replace(finding, related=finding.related + related(consequence, besides=finding.location))
            if not blamed:
                name = label_of(trace, tensor)
                message = f"Nothing that {name} was computed from requires grad."
                fix = "Create the tensors that should learn with requires_grad=True, or as nn.Parameter."
                yield Finding(self.kind, "error", message, consequence[1], [name], fix)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        coverage = Coverage(timeline)
        singled_out = _singled_out(timeline) | _handpicked(timeline)
        for leaf, miss in coverage.starved(self.kind):
            slip = leaf.state.freezing_default is not None or leaf.state.unfreeze_attempt is not None
            # A plain tensor in an optimizer has no other reason to be there.
            plain = bool(coverage.optimizers) and not leaf.facts.parameter
            yield leaf.reported(miss, slip or plain or leaf.facts.key in singled_out)


def _singled_out(timeline: Timeline) -> set[int]:
    """Freezing part of a model is routine. Giving the frozen part an optimizer or a learning rate of its own is not."""
    leaves = timeline.leaves

    def all_frozen(keys: list[int]) -> bool:
        misses = [leaves[key].last_miss for key in keys if key in leaves]
        return all(miss is not None and miss.rule == Frozen.kind for miss in misses)

    found: set[int] = set()
    for optimizer in timeline.optimizers.values():
        if all_frozen(optimizer.keys):
            found.update(optimizer.keys)
        for group in optimizer.groups:
            if group.own_rate and all_frozen(group.keys):
                found.update(key for key in group.keys if key in leaves and not leaves[key].good_steps)
    return found


def _handpicked(timeline: Timeline) -> set[int]:
    """One line froze a whole model, and the optimizer was then given only some of those parameters. So they were chosen
    to learn. If the script has unfrozen any, though, that shows its choice better."""
    held = {key for optimizer in timeline.optimizers.values() for key in optimizer.keys}
    found: set[int] = set()
    for leaves in _frozen_together(timeline):
        chosen = [leaf for leaf in leaves if leaf.facts.key in held]
        passed_over = [leaf for leaf in leaves if leaf.facts.key not in held]
        if _are_mingled(chosen, passed_over) and not any(leaf.state.ever_unfrozen for leaf in leaves):
            found.update(leaf.facts.key for leaf in chosen if not leaf.good_steps)
    return found


def _frozen_together(timeline: Timeline) -> list[list[LeafHistory]]:
    """The leaves that were frozen after they were made, in one list for each line that did it."""
    by_line: dict[Site, list[LeafHistory]] = defaultdict(list)
    for leaf in timeline.leaves.values():
        if leaf.facts.frozen_at is not None and leaf.facts.frozen_at != leaf.facts.site:
            by_line[leaf.facts.frozen_at].append(leaf)
    return list(by_line.values())


def _are_mingled(chosen: list[LeafHistory], passed_over: list[LeafHistory]) -> bool:
    """To hand over a whole submodule, whatever is frozen in it, is no choice of single parameters."""
    parents = {(leaf.facts.module or "").rpartition(".")[0] for leaf in chosen}
    modules = [leaf.facts.module or "" for leaf in passed_over]
    return any(not parent or f"{module}.".startswith(f"{parent}.") for module in modules for parent in parents)


def _finding(state: LeafState) -> Finding:
    facts, lines = state.facts, []
    location = (facts.frozen_at or facts.site).location
    if state.unfreeze_attempt is not None:
        message = "Setting requires_grad on a module only adds an attribute. Its parameters stay frozen."
        fix = "Call module.requires_grad_(True)."
        location, lines = state.unfreeze_attempt.location, related(("frozen here", location))
    elif state.freezing_default is not None:
        function, flag = state.freezing_default
        message = f"{function} sets requires_grad=False by default, so this weight does not learn."
        fix = f"Pass {flag}=False to train it, or {flag}=True to show that it should stay frozen."
    elif facts.frozen_at is None:
        message = "This tensor does not require grad, so it gets no gradient."
        fix = "Create it with requires_grad=True, or as an nn.Parameter."
    else:
        message = "requires_grad is switched off here, so these tensors get no gradient."
        fix = "Leave it on, or switch it back on before the forward pass."
    return Finding(Frozen.kind, "error", message, location, [], fix, [], lines)
