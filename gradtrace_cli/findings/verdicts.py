"""Decides which of the leaves that went without a gradient were meant to learn."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gradtrace_cli.findings.common import about
from gradtrace_cli.findings.coverage import Coverage
from gradtrace_cli.findings.history import History
from gradtrace_cli.model.evidence import OptimizerFacts
from gradtrace_cli.model.trace import Finding

_STEPS_FOR_A_ZERO_FACTOR_TO_MOVE = 3  # the first may have a learning rate of 0


def with_optimizers(
    histories: Mapping[int, History], optimizers: Sequence[OptimizerFacts], stepped: Collection[int]
) -> Iterator[Finding]:
    """What is in an optimizer is meant to learn. `stepped` holds the keys of those that have stepped."""
    fed = {o.key for o in optimizers if any(key in histories and histories[key].live_calls for key in o.keys)}
    # One that has not stepped yet may be waiting its turn, as a GAN's generator does.
    overdue = [o for o in optimizers if o.key not in stepped and ((o.key in fed and not stepped) or not fed)]
    for key in {key for optimizer in overdue for key in optimizer.keys}.intersection(histories):
        histories[key].close_step()
    judged = {*stepped, *(optimizer.key for optimizer in overdue)}
    coverage = Coverage(histories, optimizers, judged)
    for optimizer in optimizers:
        if optimizer.key in judged and optimizer is not coverage.idle:
            for fault, history in _faults_of(optimizer, histories):
                if not (fault.kind == "unused" and coverage.explains(history)):
                    yield _reported(fault, history)
    yield from coverage.findings()


def never_stepped(
    histories: Mapping[int, History], optimizers: Sequence[OptimizerFacts], updated: Collection[int]
) -> Iterator[Finding]:
    for optimizer in optimizers:
        waiting = [histories[key] for key in optimizer.keys if key in histories and key not in updated]
        names = [history.name or "(unnamed)" for history in waiting if history.live_calls > 1]
        if names:
            message, fix = "This optimizer's step() is never called.", "Call optimizer.step() after backward."
            yield Finding("not_optimized", "error", message, optimizer.site.location, names, fix)


def without_optimizer(histories: Mapping[int, History]) -> Iterator[Finding]:
    """With no optimizer to say what should learn, that is whatever belongs with something that does."""
    trained = {h.facts.model for h in histories.values() if h.live_calls or (h.cause and h.cause.kind == "zero")}
    for history in histories.values():
        history.close_step()
        facts, fault = history.facts, history.fault
        if history.not_leaf is not None:
            yield history.not_leaf
        if fault is None or history.name is None:
            continue
        belongs = history.asked_for or (facts.model is not None and facts.model in trained)
        if fault.kind == "frozen":
            meant = history.state.frozen_by_default or history.state.unfreeze_attempt is not None
        elif fault.kind == "unused":
            meant = belongs or (facts.model is None and facts.parameter)
        else:
            meant = belongs or fault.kind == "zero" or not trained or (history.state.training and not history.as_target)
        if meant or fault.kind != "unused":
            yield _reported(fault if meant else about(fault, severity="note"), history)


def _faults_of(optimizer: OptimizerFacts, histories: Mapping[int, History]) -> Iterator[tuple[Finding, History]]:
    def all_frozen(keys: Sequence[int]) -> bool:
        verdicts = (histories[key].verdict for key in keys if key in histories)
        return all(verdict is not None and verdict.kind == "frozen" for verdict in verdicts)

    nothing_learns = all_frozen(optimizer.keys)
    for group in optimizer.groups:
        # Freezing part of a model is routine. Giving the frozen part a learning rate of its own is not.
        singled_out = group.own_rate and all_frozen(group.keys)
        for history in (histories[key] for key in group.keys if key in histories):
            fault, state = history.fault, history.state
            if fault is not None:
                slip = state.frozen_by_default or state.unfreeze_attempt or not history.facts.parameter
                meant = fault.kind != "frozen" or slip or nothing_learns or (singled_out and not history.good_steps)
                yield fault if meant else about(fault, severity="note"), history


def _reported(fault: Finding, history: History) -> Finding:
    if fault.kind == "zero" and history.passing and history.bad_steps <= _STEPS_FOR_A_ZERO_FACTOR_TO_MOVE:
        message = "The gradient is zero for now, because a trainable factor starts at zero. That factor does learn."
        fault = Finding("zero", "note", message, fault.location, [])
    elif history.good_steps:
        fault = replace(fault, evidence=[*fault.evidence, f"This began after step {history.good_steps}."])
    return about(fault, history.name or "(unnamed)")
