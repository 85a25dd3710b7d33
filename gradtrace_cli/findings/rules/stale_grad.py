"""stale_grad: a step uses gradient that an earlier step used, or that another objective left behind.

loss.backward()    # with no zero_grad(), this adds to the last step's gradient
optimizer.step()
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtrace_cli.findings.common import related
from gradtrace_cli.findings.ledger import Account, Deposit, LedgerStep
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline, no_step_seen
from gradtrace_cli.model.corridor import downstream, layer_outputs
from gradtrace_cli.model.evidence import Backward, LeafState, OptimizerFacts
from gradtrace_cli.model.trace import Finding, Site
from gradtrace_cli.model.updates import GradEvent

_NEGLIGIBLE = 1e-3  # of the step's gradient; GradScaler shrinks what is left over far below that
_FIX = "Clear these gradients before this backward call, at every step: optimizer.zero_grad()."


class StaleGrad(Rule):
    """The rule for a step that uses gradient left over from another."""

    kind = "stale_grad"
    needs = (GradEvent, LeafState)
    follows_training = True

    def __init__(self) -> None:
        # By backward call and optimizer: the leaves that its parameters' gradient passes on the way from the loss.
        self._passed_through: dict[tuple[Site, int], set[int]] = {}
        self._updates_by_hand = False

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        if not seen.ran or seen.asked is not None:
            return
        optimizers = seen.all(OptimizerFacts)
        for optimizer in optimizers if len(optimizers) > 1 else ():
            if (seen.trace.site, optimizer.key) not in self._passed_through:
                self._passed_through[seen.trace.site, optimizer.key] = _leaves_after(seen, optimizer)
        optimized = {key for optimizer in optimizers for key in optimizer.keys}
        for index, state in seen.leaves.items():
            earlier, account = timeline.leaves.get(state.facts.key), timeline.ledger.accounts.get(state.facts.key)
            if state.facts.key in optimized or earlier is None or earlier.state.fingerprint == state.fingerprint:
                continue
            self._updates_by_hand = True
            if account and account.read_at and account.deposits and seen.trace.tensors[index].grad:
                message = "The gradients are not cleared between updates, so this backward call adds to the old ones."
                fix = "Clear them after the update: `w.grad = None`, or model.zero_grad()."
                evidence = [f"A gradient of norm {account.norm:.3g} is left over."]
                lines = related(("used here", account.read_at.location), besides=seen.trace.site.location)
                names = [seen.trace.name_of(index)]
                yield Finding(self.kind, "error", message, seen.trace.site.location, names, fix, evidence, lines)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        first_lines: dict[int, set[Site]] = {}  # by optimizer: the backward calls in its first step
        for step in timeline.ledger.steps:
            deposits = list(dict.fromkeys(d for account in step.accounts.values() for d in account.deposits))
            first_lines.setdefault(step.optimizer.key, {deposit.site for deposit in deposits})
            found = _used_twice(timeline, step) or self._left_by_another(timeline, step, deposits, first_lines)
            if found is not None:
                yield found

    def unchecked(self, timeline: Timeline) -> str | None:
        if self._updates_by_hand or max(timeline.stepped.values(), default=0) > 1:
            return None
        return no_step_seen(timeline) or "only one optimizer step was seen"

    def _left_by_another(
        self, timeline: Timeline, step: LedgerStep, deposits: list[Deposit], first_lines: dict[int, set[Site]]
    ) -> Finding | None:
        """A trunk rightly gathers the gradients of several heads. A critic has an objective of its own, and only lies
        on the way of the generator's."""
        own = [deposit for deposit in deposits if deposit.used_by == {step.optimizer.key}]
        foreign = [d for d in deposits if own and d.site != own[-1].site and d.used_by != {step.optimizer.key}]
        for deposit in foreign:
            keys = [key for key, account in step.accounts.items() if deposit in account.deposits]
            others = deposit.used_by - {step.optimizer.key}
            on_the_way = any(
                self._passed_through.get((deposit.site, other), set()).issuperset(keys) for other in others
            )
            shared = [key for key in keys if own[-1] in step.accounts[key].deposits]
            if not shared or deposits.index(deposit) > deposits.index(own[0]):
                continue
            is_fault = on_the_way or deposit.site not in first_lines[step.optimizer.key]
            return Finding(
                self.kind,
                "error" if is_fault else "note",
                "This backward call leaves gradients in the parameters of another optimizer, "
                "whose next step applies them.",
                deposit.site.location,
                [timeline.name_of(key) for key in shared],
                "Call that optimizer's zero_grad() right before its own backward call.",
                [
                    f"The step's gradient, of norm {_norm(step, shared):.3g}, "
                    f"is the sum of {len(deposits)} backward calls."
                ],
                related(("its own backward call", own[0].site.location), ("the step", step.site.location)),
            )
        return None


def _leaves_after(seen: Backward, optimizer: OptimizerFacts) -> set[int]:
    trace, keys = seen.trace, set(optimizer.keys)
    later = downstream(trace, [index for index, state in seen.leaves.items() if state.facts.key in keys])
    return {
        state.facts.key for index, state in seen.leaves.items() if not later.isdisjoint(layer_outputs(trace, index))
    }


def _norm(step: LedgerStep, keys: list[int]) -> float:
    return math.hypot(*(step.accounts[key].norm for key in keys))


def _used_twice(timeline: Timeline, step: LedgerStep) -> Finding | None:
    def is_stale(account: Account) -> bool:
        earlier = account.left_by
        if earlier is None or not 0 < account.left_over < math.inf:
            return False
        # Two steps in a row on one gradient, or by two optimizers, leave nothing behind by accident.
        return bool(account.deposits) or (
            earlier.optimizer.key == step.optimizer.key and earlier.calls_before < step.calls_before
        )

    keys = [key for key, account in step.accounts.items() if is_stale(account)]
    if not keys:
        return None
    left_over, whole = math.hypot(*(step.accounts[key].left_over for key in keys)), _norm(step, keys)
    deposit = next((step.accounts[key].deposits[0] for key in keys if step.accounts[key].deposits), None)
    called = (deposit.site if deposit else step.site).location
    location, fix = called, _FIX
    message = "The gradients are not cleared between steps, so this backward call adds to the old ones."
    cleared = deposit.cleared_before.location if deposit and deposit.cleared_before else None
    if cleared and called and cleared.function == called.function and called.line - cleared.line > 0:
        location, message = (
            cleared,
            "This clears the gradients of other parameters, so those that are stepped keep their old ones.",
        )
        fix = "Call zero_grad() on the optimizer that steps."
    return Finding(
        StaleGrad.kind,
        "note" if left_over < _NEGLIGIBLE * whole else "error",
        message,
        location,
        [timeline.name_of(key) for key in keys],
        fix,
        [
            f"The step used a gradient of norm {whole:.3g}. "
            f"The part left over from earlier steps has norm {left_over:.3g}."
        ],
        related(("added to here", called), ("the step", step.site.location), besides=location),
    )
