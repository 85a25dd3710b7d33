"""zero: a gradient reaches an operation, and only zeros leave it.

weight = torch.round(self.weight / step)    # flat everywhere
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

from gradtrace_cli.findings.common import NO_WHOLE_BACKWARD, at_nodes, line_of_node, parameters_behind, related
from gradtrace_cli.findings.coverage import Coverage
from gradtrace_cli.findings.late_zeros import Silences, after_steps
from gradtrace_cli.findings.ledger import Account, Deposit
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import CALLS_TO_BE_SURE, Miss, Timeline
from gradtrace_cli.findings.zero_causes import at_a_tensor, on_an_edge
from gradtrace_cli.model import operations
from gradtrace_cli.model.confirmations import ZeroTrial
from gradtrace_cli.model.corridor import downstream, layer_outputs, upstream
from gradtrace_cli.model.course import MeasuredStep
from gradtrace_cli.model.evidence import Backward, BackwardReturn, ForwardValues, LeafState, ModuleSites
from gradtrace_cli.model.experiments import IdleUnits
from gradtrace_cli.model.suspects.zero_factors import (
    dead_factor,
    has_learning_zero_factor,
    is_idle_offset,
    other_factors,
)
from gradtrace_cli.model.suspects.zero_origins import ZeroOrigin, find_zero_origins, is_empty
from gradtrace_cli.model.trace import Finding, Site
from gradtrace_cli.model.updates import GradEvent

_NEARLY_ALL = 0.9
_FEWEST_UNITS = 8
_FEWEST_SAMPLES = 32
_STEPS_FOR_A_ZERO_FACTOR_TO_MOVE = 3  # the first may have a learning rate of 0


class Zero(Rule):
    """The rule for an operation that gets a gradient and passes on only zeros."""

    kind = "zero"
    late_fault = "gradients that all become zero"
    needs = (LeafState, ModuleSites, ForwardValues, BackwardReturn, GradEvent)
    helped_by = (IdleUnits, ZeroTrial, MeasuredStep)

    def __init__(self) -> None:
        self._seen: Backward | None = None
        self._origins: dict[int, ZeroOrigin] = {}
        self._misses: dict[ZeroOrigin, Miss] = {}
        self._trials: dict[tuple[str, Site], ZeroTrial] = {}
        self._has_learned = False
        self._saw_whole_backward = False
        self._first_idle: dict[Hashable, float] = {}  # the fraction of each layer, when it was first seen
        self._idle_layers: dict[Hashable, tuple[Finding, bool] | None] = {}  # as each was last seen
        self._silences = Silences()

    def at_event(self, event: object, timeline: Timeline) -> None:
        if isinstance(event, MeasuredStep):
            self._silences.add(event)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterable[Finding]:
        self._has_learned = any(leaf.good_steps for leaf in timeline.leaves.values())
        self._saw_whole_backward |= seen.ran and seen.asked is None
        self._trials.update(((trial.op, trial.site), trial) for trial in seen.all(ZeroTrial))
        for units in seen.all(IdleUnits):
            at_first = self._first_idle.setdefault(units.place, units.fraction)
            self._idle_layers[units.place] = _idle_layer(seen, units, at_first)
        return ()

    def explain_miss(self, seen: Backward, tensor: int) -> Miss | None:
        trace, values = seen.trace, seen.first(ForwardValues)
        if not seen.ran or seen.asked is not None:
            return None
        if seen is not self._seen or tensor not in seen.leaves:  # all leaves are worked out together, once
            self._seen, self._misses = seen, {}
            self._origins = find_zero_origins(trace, [*trace.leaves, tensor])
        if tensor not in self._origins:
            return None
        origin = self._origins[tensor]
        if origin not in self._misses:
            self._misses[origin] = _miss(seen, origin, self._trials)
        miss = self._misses[origin]
        nothing_left_to_teach = values is not None and values.root_is_zero and self._has_learned
        if nothing_left_to_teach or is_idle_offset(trace, tensor, self._origins):
            return replace(miss, finding=replace(miss.finding, severity="note"))
        return miss

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        if timeline.cut_short:  # too few steps ran to tell a fault from a first state of zeros
            return
        for leaf, miss in Coverage(timeline).starved(self.kind):
            finding = leaf.reported(miss)
            if miss.temporary and leaf.bad_steps <= _STEPS_FOR_A_ZERO_FACTOR_TO_MOVE:
                message = (
                    "The gradient is zero for now, because it is multiplied by a parameter that starts at zero. "
                    "That parameter does learn."
                )
                finding = Finding(self.kind, "note", message, finding.location, finding.tensors, nodes=finding.nodes)
            elif miss.idle and timeline.calls < CALLS_TO_BE_SURE:
                finding.severity = "note"
            elif miss.zero_input and timeline.calls < CALLS_TO_BE_SURE and not timeline.ended:
                message = (
                    "This layer's input is all zeros in this backward call, as an initial state is. "
                    "Later inputs may differ."
                )
                finding = Finding(self.kind, "note", message, finding.location, finding.tensors, nodes=finding.nodes)
            elif leaf.good_steps and finding.severity != "note":
                finding = after_steps(finding, timeline, leaf.facts.key)
            yield finding
        if not any(Coverage(timeline).starved(self.kind)):  # the close look knows the operation
            yield from self._silences.findings(timeline)
        yield from _wiped_before_the_step(timeline)
        for finding, was_awake in filter(None, self._idle_layers.values()):
            yield after_steps(finding, timeline) if was_awake else finding

    def unchecked(self, timeline: Timeline) -> str | None:
        if timeline.cut_short:
            return "the run ended early"
        return None if self._saw_whole_backward else NO_WHOLE_BACKWARD


def _idle_layer(seen: Backward, units: IdleUnits, at_first: float) -> tuple[Finding, bool] | None:
    """A hidden layer that passes nearly nothing, and whether the steps have brought that about.

    At an output, or in a hinge loss, passing nothing is what success looks like.
    """
    trace, op = seen.trace, seen.trace.nodes[units.node].op
    if units.fraction < _NEARLY_ALL or units.units < _FEWEST_UNITS or units.samples < _FEWEST_SAMPLES:
        return None
    later = downstream(trace, trace.outputs[units.node])
    if not any(trace.nodes[trace.tensors[tensor].node or 0].op in operations.MATRIX_PRODUCTS for tensor in later):
        return None
    if op in operations.RECTIFIERS:
        message = f"{units.fraction:.0%} of the {units.units} units of this {op} are dead."
        evidence = f"They were zero for all of the last {units.samples:,} samples."
        fix = "Check the bias and the scale of its input, lower the learning rate, or use leaky_relu or gelu."
    else:
        message = f"This {op} is saturated for {units.fraction:.0%} of its values."
        evidence = (
            f"Over the last {units.samples:,} samples, its derivative at those values was under 1% of its maximum."
        )
        fix = "Normalise its input, or initialise the layer before it with smaller weights."
    was_awake = (1 - at_first) ** 2 > 1 - units.fraction and at_first < _NEARLY_ALL  # most of the fall came since
    if was_awake:
        evidence += f" At the first backward call it was {at_first:.0%}."
        fix = "This came about in training. Lower the learning rate, or normalise its input."
    behind = upstream(trace, trace.outputs[units.node]).intersection(seen.leaves)
    # Trained networks are sparse, and a few batches do not wake every unit.
    severity = "note" if any(seen.leaves[leaf].loaded for leaf in behind) else "warning"
    names = parameters_behind(trace, trace.outputs[units.node])
    finding = Finding(Zero.kind, severity, message, line_of_node(seen, units.node), names, fix, [evidence])
    return at_nodes(finding, trace, [units.node]), was_awake


def _wiped_before_the_step(timeline: Timeline) -> Iterator[Finding]:
    steps = timeline.ledger.steps
    fed = {key for step in steps for key, account in step.accounts.items() if account.norm}
    for step in steps:
        kept = {deposit for account in step.accounts.values() for deposit in account.deposits}
        for key, account in step.accounts.items():
            is_starved = key not in fed and key in timeline.leaves and timeline.leaves[key].live_calls
            if is_starved and _lost_its_own(account, kept):
                message = (
                    "This clears the gradients between backward and optimizer.step(), so the step has none to use."
                )
                fix = "Clear them before backward, or after the step."
                location, lines = account.discarded[-1][1].location, related(("the step", step.site.location))
                yield Finding(Zero.kind, "error", message, location, [timeline.name_of(key)], fix, [], lines)


def _lost_its_own(account: Account, kept: Collection[Deposit]) -> bool:
    """Whether what was cleared was meant for this step, which used the calls in `kept`. A critic rightly drops what
    the generator's loss left in it."""
    if not account.discarded or account.deposits:  # a later call came, and if that gave zeros, it is the cause
        return False
    last = account.discarded[-1][0]
    return not (last.used_by and kept and last not in kept)


def _miss(seen: Backward, origin: ZeroOrigin, trials: Mapping[tuple[str, Site], ZeroTrial]) -> Miss:
    trace = seen.trace
    if origin.edge >= 0:
        origin = dead_factor(trace, origin) or origin
    node = trace.nodes[origin.node]
    trial = trials.get((node.op, node.site))
    if origin.edge < 0:
        return Miss(Zero.kind, at_a_tensor(trace, origin.tensor, trial))
    if is_empty(trace, origin):
        message, fix = (
            "This operation's input is empty, so its gradient is zero.",
            "Check the routing, the mask or the index.",
        )
        finding = Finding(Zero.kind, "warning", message, node.site.location, [], fix)
        return Miss(Zero.kind, at_nodes(finding, trace, [origin.node]), takes_turns=True, idle=True)
    temporary = has_learning_zero_factor(seen, origin)
    # A mask or a factor that comes from the data is different at the next step.
    passed_over = node.op in operations.MASKS or (node.op in operations.PRODUCTS and not other_factors(trace, origin))
    finding = on_an_edge(seen, origin, temporary, trial)
    zero_input = passed_over and node.op in operations.MATRIX_PRODUCTS and _is_weight_of_layer(seen, origin)
    return Miss(Zero.kind, finding, takes_turns=passed_over, zero_input=zero_input, temporary=temporary)


def _is_weight_of_layer(seen: Backward, origin: ZeroOrigin) -> bool:
    trace = seen.trace
    leaves = upstream(trace, [origin.tensor]).intersection(seen.leaves)
    return any(trace.outputs[origin.node][0] in layer_outputs(trace, leaf) for leaf in leaves)
