"""wrong_backward: a custom Function's backward is not the derivative of its forward, or damages what others need.

def backward(ctx, grad):
    return ctx.slope    # and not grad * ctx.slope
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import at_nodes, parameters_behind, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.experiments import BackwardTrial, Damage, Mismatch
from gradtrace_cli.model.trace import Finding, Trace

_APPROXIMATE = 0.1  # a backward that works on compressed values is about this far off


class WrongBackward(Rule):
    """The rule for a custom backward that is not the derivative of its forward, or does damage."""

    kind = "wrong_backward"
    spoils_what_lies_before = True
    needs = (BackwardTrial,)

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        trace = seen.trace
        for trial in seen.all(BackwardTrial):
            # A quantiser's learned step size has a derivative that is made up too.
            is_surrogate = any(mismatch.forward_is_flat for mismatch in trial.mismatches)
            found = [_mismatch(trace, trial.node, mismatch, is_surrogate) for mismatch in trial.mismatches]
            found += filter(None, (_damage(trace, trial.node, damage) for damage in trial.damage))
            applied = trace.nodes[trial.node].site.location
            for finding in found:
                finding.location = finding.location or applied
                finding.tensors = parameters_behind(trace, trace.outputs[trial.node])
                finding.related += related(("applied here", applied), besides=finding.location)
                yield at_nodes(finding, trace, [trial.node])


def _mismatch(trace: Trace, node: int, found: Mismatch, is_surrogate: bool) -> Finding:
    name = trace.nodes[node].op
    method = "a surrogate for a forward that is flat" if is_surrogate else _method(trace, node, found)
    if method is not None:
        message = f"The backward of {name} is not the derivative of its forward, and looks like {method}."
        return Finding(WrongBackward.kind, "note", message, found.location, [])
    message = f"The backward of {name} is not the derivative of its forward, for {found.argument}."
    evidence = f"It differs from finite differences by {found.error:.0%}."
    fix = "Correct the formula, and check the order of the results. torch.autograd.gradcheck confirms it."
    if found.ignores_incoming:
        evidence = f"{evidence} Its result stays the same when the incoming gradient is doubled."
        fix = "Multiply the result by the incoming gradient."
    elif found.factor is not None:
        evidence = f"It is {found.factor:.3g} times what finite differences give."
    return Finding(WrongBackward.kind, "error", message, found.location, [], fix, [evidence])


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
    return "an approximation" if found.error < _APPROXIMATE and found.factor is None else None


def _damage(trace: Trace, node: int, found: Damage) -> Finding | None:
    """Reusing memory is a fair trick, as long as nothing else needs it."""
    name, fix = trace.nodes[node].op, "Compute a new tensor, or .clone() this one before writing to it."
    if found.argument is not None and found.also_saved_by is not None:
        other = trace.nodes[found.also_saved_by]
        message = f"The backward of {name} overwrites {found.argument}, which {other.op} has saved too."
        evidence = [f"The backward of {other.op} runs afterwards, on the new values, and torch cannot tell."]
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
