"""What has happened to each leaf over the backward calls and optimizer steps so far."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from gradtrace_cli.findings.common import about
from gradtrace_cli.findings.ledger import Ledger, LedgerStep
from gradtrace_cli.model.copies import RankReport
from gradtrace_cli.model.course import LateNonFinite, MeasuredStep
from gradtrace_cli.model.evidence import Backward, LeafState, OptimizerFacts
from gradtrace_cli.model.trace import Finding, TensorFacts
from gradtrace_cli.model.updates import UpdateOutcome, WeightUpdate

# A leaf can miss several losses between two steps. A zero says most about why, and mere absence least.
_INFORMATIVE = {"unused": 0, "frozen": 1, "cut": 2, "zero": 3}

USUAL_CALLS = 10  # that `check` and `why` look at closely
MOST_STEPS, MOST_SECONDS = 500, 30  # for which `check` then goes on
CALLS_TO_BE_SURE = 3  # fewer cannot tell a part that is idle from one that is never used


@dataclass(frozen=True)
class Miss:
    """Why one backward call gave a leaf no usable gradient."""

    rule: str
    finding: Finding
    takes_turns: bool = False  # it was passed over, as an expert or a dropped layer can be
    idle: bool = False  # it looks like an expert or a layer whose turn has not come
    zero_input: bool = False  # its layer was fed zeros, as a recurrent cell is by its first state
    temporary: bool = False  # a zero that training will cure
    as_target: bool = False  # a cut of the kind that makes a target
    copied: bool = False  # a copy of it is used in its place


@dataclass
class LeafHistory:
    """What has happened to one leaf so far: when it got a gradient, and why it missed one."""

    name: str | None
    state: LeafState
    first_fingerprint: object
    live_calls: int = 0
    rewrapped: bool = False  # it was made of a value that had history, which is a cut and reported as one
    asked_for: bool = False  # by autograd.grad
    uses: tuple[int, int] = (-1, -1)  # the first and last node to use it
    # Since its optimizer last stepped
    live: bool = False
    miss: Miss | None = None
    # Over its optimizer's steps
    good_steps: int = 0
    bad_steps: int = 0  # since the last good one
    recovered: bool = False
    last_miss: Miss | None = None

    @property
    def facts(self) -> TensorFacts:
        return self.state.facts

    @property
    def changed(self) -> bool:
        return self.state.fingerprint != self.first_fingerprint

    def missed(self, miss: Miss) -> None:
        if self.miss is None or _INFORMATIVE[miss.rule] >= _INFORMATIVE[self.miss.rule]:
            self.miss = miss

    def close_step(self) -> None:
        if self.live:
            self.recovered |= self.bad_steps > 0 and self.good_steps > 0
            self.good_steps += 1
            self.bad_steps, self.last_miss = 0, None
        elif self.miss is not None:
            self.bad_steps += 1
            self.last_miss = self.miss
        self.live, self.miss = False, None

    @property
    def starved_by(self) -> Miss | None:
        """A leaf that misses some steps is healthy: experts and tasks take turns. It is starved only if it never gets
        a gradient, or if its gradient stops for several steps and for a reason that will not go away."""
        miss = self.last_miss
        if miss is None or not self.good_steps:
            return miss
        if self.recovered or miss.takes_turns:
            return None
        return miss if self.bad_steps >= (3 if miss.rule == "zero" else 2) else None

    def reported(self, miss: Miss, is_fault: bool = True) -> Finding:
        finding = about(miss.finding, self.name or "(unnamed)", severity=None if is_fault else "note")
        if self.good_steps:
            finding.evidence = [*finding.evidence, f"The gradient arrived normally up to step {self.good_steps}."]
        return finding


@dataclass
class Timeline:
    """What the rules know of a run so far: its leaves, optimizers, backward calls and steps."""

    leaves: dict[int, LeafHistory] = field(default_factory=dict)  # by key
    optimizers: dict[int, OptimizerFacts] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
    calls: int = 0
    steps: int = 0
    stepped: Counter[int] = field(default_factory=Counter)  # how often each optimizer has
    updates: dict[int, deque[WeightUpdate]] = field(default_factory=lambda: defaultdict(partial(deque, maxlen=64)))
    outcomes: dict[int, deque[UpdateOutcome]] = field(default_factory=lambda: defaultdict(partial(deque, maxlen=64)))
    stepped_since_call: set[int] = field(default_factory=set)  # leaves
    scaled: bool = False
    ended: bool = False  # the script ran to its end
    cut_short: bool = False  # by a crash or a NaN
    # After the close look, which all the above is about
    is_far: bool = False
    later_calls: int = 0
    later_steps: int = 0
    stepped_later: set[int] = field(default_factory=set)  # optimizers
    late_nonfinite: LateNonFinite | None = None  # the first
    why_unnamed: str = ""  # its operation, as a sentence
    rank_report: RankReport | None = None  # of the whole run, for the other ranks

    @property
    def all_calls(self) -> int:
        return self.calls + self.later_calls

    @property
    def all_steps(self) -> int:
        return self.steps + self.later_steps

    @property
    def steps_in_vain(self) -> bool:
        """Whether optimizers have stepped with no backward call, and with no `.grad` that the script filled itself."""
        norms = (account.norm for step in self.ledger.steps for account in step.accounts.values())
        return self.steps > 0 and not self.calls and not any(norms)

    def name_of(self, key: int) -> str:
        return (self.leaves[key].name if key in self.leaves else None) or "(unnamed)"

    def update_ratio(self, key: int) -> float | None:
        """The largest change that a step made to a parameter, relative to its size."""
        return max((update.ratio for update in self.updates.get(key, ())), default=None)

    def members(self, optimizer: OptimizerFacts) -> list[LeafHistory]:
        return [self.leaves[key] for key in optimizer.keys if key in self.leaves]

    def is_fed(self, optimizer: OptimizerFacts) -> bool:
        return any(leaf.live_calls for leaf in self.members(optimizer))

    def is_judged(self, optimizer: OptimizerFacts) -> bool:
        """One that has not stepped may be waiting its turn, as a GAN's generator does. It is judged all the same if
        no optimizer gets gradients, or if it does get them and none has stepped."""
        if optimizer.key in self.stepped or not any(map(self.is_fed, self.optimizers.values())):
            return True
        return self.is_fed(optimizer) and not self.stepped

    def add_call(self, seen: Backward, explain: Callable[[int], Miss | None]) -> None:
        trace = seen.trace
        held = {key for optimizer in self.optimizers.values() for key in optimizer.keys}
        earlier, self.leaves = self.leaves, {key: leaf for key, leaf in self.leaves.items() if key in held}
        cut_lines = {cut.site.location for cut in trace.cuts}
        for index, state in seen.leaves.items():
            tensor, key = trace.tensors[index], state.facts.key
            leaf = self.leaves[key] = earlier.get(key) or LeafHistory(tensor.name, state, state.fingerprint)
            leaf.name, leaf.state = tensor.name or leaf.name, state
            if seen.asked is not None and index not in seen.asked:
                continue
            leaf.rewrapped |= state.facts.site.location in cut_lines
            leaf.asked_for |= seen.asked is not None
            if (miss := explain(index)) is not None:
                leaf.missed(miss)
            elif tensor.grad is not None:
                users = [trace.edges[edge].consumer for edge in trace.uses[index]]
                leaf.live, leaf.uses = True, (min(users, default=0), max(users, default=0))
                leaf.live_calls += 1

    def add_step(self, step: LedgerStep) -> None:
        self.steps += 1
        self.optimizers[step.optimizer.key] = step.optimizer
        self.stepped[step.optimizer.key] += 1
        self.stepped_since_call.update(step.optimizer.keys)
        for key in set(step.optimizer.keys).intersection(self.leaves):
            self.leaves[key].live |= step.accounts[key].set_by_hand
            self.leaves[key].close_step()

    def add_later_step(self, step: MeasuredStep) -> None:
        """A branch or an optimizer whose turn comes only after the close look is not starved."""
        self.stepped_later.add(step.optimizer)
        for key, norm in zip(step.keys, step.grad_norms, strict=True):
            leaf = self.leaves.get(key)
            miss = leaf and (leaf.last_miss or leaf.miss)
            if leaf and miss and norm > 0 and miss.rule != "zero":  # a gradient that counts as zero may be just tiny
                leaf.live = True
                leaf.close_step()

    def concluded(self, ended: bool) -> Timeline:
        """A copy in which the leaves that still wait for a step are judged as if it had come."""
        final = replace(self, leaves={key: replace(leaf) for key, leaf in self.leaves.items()}, ended=ended)
        waiting = [o for o in self.optimizers.values() if o.key not in self.stepped and self.is_judged(o)]
        keys = {key for optimizer in waiting for key in optimizer.keys} if self.optimizers else set(self.leaves)
        keys.update(key for key, leaf in self.leaves.items() if leaf.live)  # its turn came at the last call
        for key in keys.intersection(self.leaves):
            final.leaves[key].close_step()
        return final


def no_step_seen(timeline: Timeline) -> str | None:
    return None if timeline.steps else "no optimizer step was seen"
