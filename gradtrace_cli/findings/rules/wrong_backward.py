"""wrong_backward: a custom backward or a checkpoint gives a wrong gradient, or damages what others need.

def backward(ctx, grad):
    return ctx.slope    # and not grad * ctx.slope
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import at_nodes, parameters_behind, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.backward_trials import BackwardTrial, Damage, Mismatch, Parting, TwinTrial, Untested
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.trace import Finding, Site, Trace

_APPROXIMATE = 0.1  # a backward that works on compressed values is about this far off
_AN_APPROXIMATION = "an approximation"
_KEEP_THE_DRAWS = "Leave preserve_rng_state at True, and draw from the default generator, which that restores."
_ON_MPS = (
    "torch's checkpoint does not restore the generator of MPS, even with preserve_rng_state=True. Draw the random "
    "numbers outside the checkpoint and pass them in, or move the dropout out of it."
)


class WrongBackward(Rule):
    """The rule for a custom backward that is not the derivative of its forward, or does damage."""

    kind = "wrong_backward"
    spoils_what_lies_before = True
    needs = (BackwardTrial, TwinTrial)

    def __init__(self) -> None:
        self._untested: list[str] = []

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        trace = seen.trace
        trials = {trial.node: trial for trial in seen.all(BackwardTrial)}
        twins = {twin.node: twin for twin in seen.all(TwinTrial) if not twin.is_checkpoint}
        self._note_untested(seen, {*trials, *twins})
        for twin in seen.all(TwinTrial):
            if twin.is_checkpoint and twin.parting is not None:
                yield _at_region(_checkpoint(twin.parting), trace, twin.node, twin.site)
        for node in sorted({*trials, *twins}):
            for finding in _about_function(trace, node, trials.get(node), twins.get(node)):
                yield _at_region(finding, trace, node, trace.nodes[node].site)

    def _note_untested(self, seen: Backward, tested: set[int]) -> None:
        """One of the two experiments is enough for a Function. The reason given is that of the first to fail."""
        told = set(tested)
        for untested in seen.all(Untested):
            if untested.is_checkpoint:
                self._untested.append(f"the checkpoint at {untested.site.location}: {untested.reason}")
            elif untested.node not in told:
                self._untested.append(untested.reason)
                told.add(untested.node)

    def unchecked(self, timeline: Timeline) -> str | None:
        return "; ".join(dict.fromkeys(self._untested)) or None


def _at_region(finding: Finding, trace: Trace, node: int, site: Site) -> Finding:
    finding.location = finding.location or site.location
    finding.tensors = parameters_behind(trace, trace.outputs[node])
    finding.related = related(*finding.related, ("applied here", site.location), besides=finding.location)
    return at_nodes(finding, trace, [node])


def _about_function(trace: Trace, node: int, trial: BackwardTrial | None, twin: TwinTrial | None) -> list[Finding]:
    """Finite differences know what a wrong backward looks like, and the twin knows whether this run is affected."""
    found = []
    if trial is not None:
        # A quantiser's learned step size has a derivative that is made up too.
        is_surrogate = any(mismatch.forward_is_flat for mismatch in trial.mismatches)
        found = [_mismatch(trace, trial, mismatch, is_surrogate, twin) for mismatch in trial.mismatches]
    if not found and twin is not None and twin.parting is not None:
        found = [_parted_function(trace.nodes[node].op, twin.parting, is_right_alone=trial is not None)]
    damage = (_damage(trace, node, damage) for damage in (trial.damage if trial else ()))
    return [*found, *filter(None, damage)]


def _confirmation(parting: Parting) -> str:
    return (
        "The same forward pass was rerun under plain autograd, with the same random numbers. The script's gradient "
        f"differs from that one by {parting.error:.0%}, and rounding explains only {parting.floor:.0e}."
    )


def _checkpoint(parting: Parting) -> Finding:
    message = "This checkpoint's recomputation does not repeat its first forward pass, so its gradient is wrong."
    if parting.looks_meant is not None:
        message = f"The gradient through this checkpoint differs from that of plain autograd: {parting.looks_meant}."
        return Finding(WrongBackward.kind, "note", message, None, [])
    evidence = [f"In the backward pass, it first differs from plain autograd's at {parting.op}."]
    lines = [("they first differ here", parting.site.location)]
    fix = (
        "Make the function depend only on its arguments and weights: nothing that it reads may change before backward."
    )
    if parting.draws is not None:
        evidence.append(f"It draws random numbers, in {parting.draws[0]}.")
        lines.append(("the random numbers are drawn here", parting.draws[1].location))
        fix = _ON_MPS if parting.draws_on == "mps" else f"{fix} {_KEEP_THE_DRAWS}"
    confirmed = _confirmation(parting)
    return Finding(WrongBackward.kind, "error", message, None, [], fix, evidence, related(*lines), confirmed=confirmed)


def _parted_function(name: str, parting: Parting, is_right_alone: bool) -> Finding:
    message = f"The backward of {name} does not give the gradient of the forward pass that ran."
    if parting.looks_meant is None and parting.draws is not None:
        evidence = f"Its forward draws random numbers, in {parting.draws[0]}."
        fix = "Give backward the same random numbers: save them, or the generator's state, in ctx."
    elif parting.looks_meant is None and is_right_alone and parting.error > _APPROXIMATE:
        evidence = (
            "It is right when backward runs straight after forward, so something that it reads has changed in between."
        )
        fix = "Keep what backward needs in ctx, through save_for_backward, where no other call can replace it."
    else:
        meant = parting.looks_meant or "it may be an approximation"
        message = (
            f"The backward of {name} differs by {parting.error:.0%} from what autograd gives for its forward: {meant}."
        )
        return Finding(WrongBackward.kind, "note", message, None, [])
    return Finding(WrongBackward.kind, "error", message, None, [], fix, [evidence], confirmed=_confirmation(parting))


def _mismatch(
    trace: Trace, trial: BackwardTrial, found: Mismatch, is_surrogate: bool, twin: TwinTrial | None
) -> Finding:
    name, parting = trial.name, twin.parting if twin else None
    is_redrawn = parting is not None and parting.draws is not None and parting.looks_meant is None
    method = "a surrogate gradient for a step function" if is_surrogate else _method(trace, trial.node, found)
    if method is not None and not (is_redrawn and method == _AN_APPROXIMATION):
        message = f"The backward of {name} is not the derivative of its forward, and looks like {method}."
        return Finding(WrongBackward.kind, "note", message, found.location, [])
    message = f"The backward of {name} is not the derivative of its forward, for {found.argument}."
    evidence = f"It differs from finite differences by {found.error:.0%}."
    fix = (
        "Correct the formula, and return the gradients in the order of forward's arguments. "
        "Test it with torch.autograd.gradcheck."
    )
    if found.ignores_incoming:
        evidence = f"{evidence} Its result stays the same when the incoming gradient is doubled."
        fix = "Multiply the result by the incoming gradient."
    elif found.factor is not None:
        evidence = f"It is {found.factor:.3g} times what finite differences give."
    elif twin is not None and parting is None:
        message = f"The backward of {name} is right for the gradient that it gets here, but not for every other."
        return Finding(WrongBackward.kind, "note", message, found.location, [])
    elif is_redrawn:
        fix = f"{fix} Its forward draws random numbers, so backward must use the same ones."
    confirmed = (
        _confirmation(parting)
        if parting
        else "Its forward was rerun on slightly changed inputs, to take finite differences."
    )
    return Finding(WrongBackward.kind, "error", message, found.location, [], fix, [evidence], confirmed=confirmed)


def _method(trace: Trace, node: int, found: Mismatch) -> str | None:
    """What the difference looks like, if it looks meant."""
    if found.ignores_incoming:
        grads = [trace.tensors[tensor].grad for tensor in trace.outputs[node]]
        gets_one = all(grad is None or grad.values == [1.0] for grad in grads)
        return "one that relies on an incoming gradient of 1, which it does get here" if gets_one else None
    if found.forward_is_identity:
        return "a reversal or another edit of the gradient"
    if found.passes_through:
        return "a straight-through estimator"
    if found.right_when_small:
        return "one that clips or guides the gradient"
    if found.has_own_input:
        return "one with feedback weights of its own"
    return _AN_APPROXIMATION if found.error < _APPROXIMATE and found.factor is None else None


def _damage(trace: Trace, node: int, found: Damage) -> Finding | None:
    """Reusing memory is a fair trick, as long as nothing else needs it."""
    name, fix = trace.nodes[node].op, "Compute a new tensor, or .clone() this one before writing to it."
    if found.argument is not None and found.also_saved_by is not None:
        other = trace.nodes[found.also_saved_by]
        message = f"The backward of {name} overwrites {found.argument}, which {other.op} has saved too."
        evidence = [f"The backward of {other.op} runs afterwards, on the new values, and torch raises no error."]
        lines = related((f"saved here, by {other.op}", other.site.location))
        return Finding(WrongBackward.kind, "error", message, found.location, [], fix, evidence, lines)
    sharer = _sharing_sum(trace, node) if found.argument is None else None
    if sharer is None:
        return None
    message = f"The backward of {name} overwrites the incoming gradient, which another branch still needs."
    evidence = ["Both operands of a sum get the same tensor as their gradient."]
    lines = related(("the sum", trace.nodes[sharer].site.location))
    return Finding(WrongBackward.kind, "error", message, found.location, [], fix, evidence, lines)


def _sharing_sum(trace: Trace, node: int) -> int | None:
    """A sum that gives the same gradient to this node and to one that backward reaches later."""
    for tensor in trace.outputs[node]:
        if len(trace.uses[tensor]) != 1:
            continue
        consumer = trace.edges[trace.uses[tensor][0]].consumer
        operands = [trace.tensors[trace.edges[edge].tensor] for edge in trace.inputs[consumer]]
        waiting = [
            other for other in operands if (other.node or 0) < node and other.shape == trace.tensors[tensor].shape
        ]
        if trace.nodes[consumer].op == "add" and waiting:
            return consumer
    return None
