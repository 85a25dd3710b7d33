"""Explains why one leaf got no usable gradient from one backward call."""

from __future__ import annotations

from collections.abc import Collection

from gradtrace_cli.findings.common import about, related
from gradtrace_cli.findings.cuts import cut_finding, without_history
from gradtrace_cli.model.evidence import LeafState, Observation
from gradtrace_cli.model.trace import Finding, Trace
from gradtrace_cli.queries.common.absence import blamed_line, cuts_after, likeliest
from gradtrace_cli.queries.common.describe import names_of_roots


def frozen_finding(trace: Trace, tensor: int, state: LeafState | None) -> Finding:
    facts = trace.tensors[tensor].facts
    made = trace.site_of(tensor).location
    frozen = facts.frozen_at.location if facts and facts.frozen_at else None
    if state is not None and state.unfreeze_attempt is not None:
        message = "Setting requires_grad on a module only adds an attribute. Its parameters stay frozen."
        lines = related(("frozen here", frozen))
        return Finding(
            "frozen",
            "error",
            message,
            state.unfreeze_attempt.location,
            [],
            "Call module.requires_grad_(True).",
            [],
            lines,
        )
    if state is not None and state.frozen_by_default:
        return Finding(
            "frozen",
            "error",
            "from_pretrained freezes its weight unless it is told not to.",
            frozen,
            [],
            "Pass freeze=False, or freeze=True if that is meant.",
        )
    if frozen is None:
        return Finding(
            "frozen",
            "error",
            "This tensor does not require grad, so it gets none.",
            made,
            [],
            "Make it with requires_grad=True, or as an nn.Parameter.",
        )
    return Finding(
        "frozen",
        "error",
        "requires_grad is switched off here.",
        frozen,
        [],
        "Leave it on, or switch it back on before the forward pass.",
    )


def absent_finding(trace: Trace, tensor: int) -> Finding:
    """For a tensor that requires grad and is not in the graph."""
    cuts = cuts_after(trace, tensor)
    cut = likeliest(cuts)
    if cut is not None:
        return cut_finding(trace, cut, cuts)
    facts, made, roots = trace.tensors[tensor].facts, trace.site_of(tensor).location, names_of_roots(trace)
    owner = facts.module if facts and facts.parameter else None
    ran = [call for call in trace.calls if owner and call.module == owner]
    dropped = likeliest(cuts_after(trace, tensor, feeding_root=False))
    leaves_by = [(f"its value leaves the graph here, by {dropped.how}", blamed_line(dropped))] if dropped else []
    if ran and ran[-1].output is not None and trace.tensors[ran[-1].output].node is None:
        location = ran[-1].site.location
        lines = related(("made here", made), *leaves_by, besides=location)
        message = f"{owner} runs here, but {roots} does not depend on its result."
        return Finding(
            "unused",
            "warning",
            message,
            location,
            [],
            "Assign the result and use it, or add its term to the loss.",
            [],
            lines,
        )
    what = (
        f"{owner} is never called"
        if owner and not ran and trace.names.modules.get(owner, "").find("Parameter") < 0
        else "This is never used"
    )
    message = f"{what} on the way to {roots}."
    return Finding(
        "unused",
        "warning",
        message,
        made,
        [],
        "Use it in the forward pass, or remove it.",
        [],
        related(*leaves_by, besides=made),
    )


def rootless_findings(seen: Observation, root: int, learning: Collection[int]) -> list[Finding]:
    """Why the loss itself does not require grad. `learning` holds the leaves that are meant to learn."""
    trace, roots = seen.trace, names_of_roots(seen.trace)
    frozen = {f.key: index for index in seen.states if (f := trace.tensors[index].facts) and not f.requires_grad}
    # With a whole optimizer frozen, a cut behind the loss may be innocent, as a GAN's fake.detach() is.
    blamed = [frozen[key] for o in seen.optimizers if all(key in frozen for key in o.keys) for key in o.keys]
    cut = None if blamed else without_history(trace, root, learning)
    if cut is not None:
        findings = [cut]
    else:
        blamed = blamed or list(frozen.values())
        blamed = [index for index in blamed if seen.states[index].unfreeze_attempt] or blamed
        findings = [about(frozen_finding(trace, index, seen.states[index]), trace.name_of(index)) for index in blamed]
    if not findings:
        message = f"Nothing that {roots} was computed from requires grad."
        fix = "Make the tensors to be learned with requires_grad=True, or as nn.Parameter."
        return [Finding("frozen", "error", message, trace.site.location, [trace.name_of(root)], fix)]
    for finding in findings:
        finding.related += related((f"so {roots} has no history here", trace.site.location), besides=finding.location)
    return findings
