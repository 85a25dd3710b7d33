"""Findings about graphs that cannot be run, or that outlive their step."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from gradtrace_cli.findings.common import about, line_with, related
from gradtrace_cli.findings.cuts import without_history
from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.evidence import Accumulator, Carried, Failure, Observation, Overwrite
from gradtrace_cli.model.naming import every_name
from gradtrace_cli.model.trace import Finding, Site, Trace
from gradtrace_cli.queries.common.describe import label_of

_SPELLED = {"add": "+=", "sub": "-=", "mul": "*=", "div": "/=", "truediv": "/=", "setitem": "assignment to an element"}


def overwrite_finding(trace: Trace, found: Overwrite) -> Finding:
    name = "a tensor" if found.tensor is None else _plain_names(trace, found.tensor)[0]
    location, how = found.site.location, _SPELLED.get(found.how or "", found.how)
    fix = "Compute a new tensor instead (`y = y + x`, inplace=False), or .clone() it before writing."
    if found.how == "the optimizer's step":
        fix = "Run every backward that uses these weights before the step, or run the forward pass again after it."
    message = f"This changes {name} in place ({how}), and backward still needs its old value."
    if found.how is None:
        message = "A tensor that backward needs was changed in place, by something that gradtrace could not see."
    saver = None if found.node is None else trace.nodes[found.node]
    lines = [(f"saved here, by {saver.op}", saver.site.location)] if saver else []
    names = [] if found.tensor is None else _plain_names(trace, found.tensor)[:1]
    return Finding("inplace", "error", message, location, names, fix, [], related(*lines))


def _plain_names(trace: Trace, tensor: int) -> list[str]:
    """Variables first, and without `#2`: the user knows the carrier as the variable, whichever value it has now."""
    variables = [
        local.name for local in trace.names.locals if tensor in local.values and not local.argument and local.visible
    ]
    others = [name.partition("#")[0] for index, name in every_name(trace) if index == tensor]
    # An attribute has a newer value by now, and only the line that assigned this one still names it.
    location = trace.site_of(tensor).location
    attribute = re.findall(r"^(?:\w+, )*(self\.\w+) =", location.text) if location else []
    kept = [name for name in others if name not in trace.names.modules]
    return list(dict.fromkeys([*variables, *kept, *attribute, *others])) or [label_of(trace, tensor)]


def carrier_of(trace: Trace, carried: list[Carried]) -> Carried:
    return max(carried, key=lambda found: (trace.tensors[found.tensor].name is not None, found.tensor))


def freed_finding(seen: Observation, stepped: Collection[int]) -> Finding:
    """`stepped` holds the keys of the parameters that were stepped since the earlier call."""
    trace, first_fix = seen.trace, "Add the losses and call backward once, or pass retain_graph=True here."
    if not seen.carried:
        return Finding(
            "freed_graph",
            "error",
            "This goes through a graph that an earlier backward has freed.",
            trace.site.location,
            [],
            first_fix,
        )
    found = carrier_of(trace, seen.carried)
    names = _plain_names(trace, found.tensor)
    name, made = names[0], line_with(trace.site_of(found.tensor), names[0], assigned=True)
    earlier, this = found.earlier_call.location, trace.site.location
    behind = {facts.key for index in upstream(trace, [found.tensor]) if (facts := trace.tensors[index].facts)}
    if found.same_line and found.made_once:
        location, message = made, f"{name} is computed once, and the first backward frees its graph."
        fix = f"Compute {name} inside the loop, or detach it if nothing before it should learn."
    elif found.same_line:
        location, message = (
            made,
            f"{name} carries the history of the previous step, which that step's backward has freed.",
        )
        fix = f"Detach it between steps: `{name} = {name}.detach()`."
    elif found.tensor in trace.roots:
        location, message, fix = (
            this,
            f"Backward runs from {name} a second time, and the first has freed the graph.",
            "Remove one call, or pass retain_graph=True to the first.",
        )
    elif found.earlier_use is not None and stepped and behind.isdisjoint(stepped):
        location = line_with(found.earlier_use, name)
        message, fix = (
            f"{name} goes into this loss with its history, so that loss's backward frees what the next one needs.",
            f"Use {name}.detach() here.",
        )
    else:
        location, message, fix = (
            earlier,
            f"This backward frees the graph behind {name}, which a later one needs too.",
            first_fix,
        )
    lines = related(
        (f"{name} is made here", made),
        ("freed by this backward", earlier),
        ("needed again here", this),
        besides=location,
    )
    return Finding(
        "freed_graph",
        "error",
        message,
        location,
        names[:1],
        fix,
        [],
        lines[:-1] if found.same_line and len(lines) > 1 else lines,
    )


def growing_finding(trace: Trace, found: Carried, evidence: str) -> Finding:
    names = _plain_names(trace, found.tensor)
    message = f"{names[0]} carries its history into the next step, so each backward goes through all the earlier steps."
    fix = f"Detach it between steps, `{names[0]} = {names[0]}.detach()`, and drop retain_graph=True."
    location = line_with(trace.site_of(found.tensor), names[0], assigned=True)
    return Finding(
        "growing_graph",
        "warning",
        message,
        location,
        names[:1],
        fix,
        [evidence],
        related(("the backward call", trace.site.location), besides=location),
    )


def accumulator_finding(found: Accumulator) -> Finding:
    message = "This keeps the graph of every step alive, so memory grows."
    evidence = [f"{found.name} holds history from {found.calls} steps or more."]
    return Finding(
        "growing_graph",
        "warning",
        message,
        found.location,
        [found.name],
        "Store .item() or .detach() instead, or do this under torch.no_grad().",
        evidence,
    )


def not_leaf_finding(trace: Trace, tensor: int, symptom: str, noticed: Site | None = None) -> Finding:
    names = _plain_names(trace, tensor)
    location = line_with(trace.site_of(tensor), names[0], assigned=True)
    fix = (
        "To train it, make it a leaf last, as in nn.Parameter(x.to(...)) or (x * 0.1).requires_grad_(). "
        "Only to read .grad, call retain_grad()."
    )
    if location is not None and ".grad" in location.text:
        fix = "Update it in place, as in `w -= lr * w.grad` under torch.no_grad()."
    message = f"{names[0]} is the result of an operation and not a leaf, so {symptom}."
    return Finding(
        "not_leaf",
        "error",
        message,
        location,
        names[:1],
        fix,
        [],
        related(("noticed here", noticed.location if noticed else None), besides=location),
    )


def failure_findings(trace: Trace, failure: Failure, learning: Collection[int]) -> Iterator[Finding]:
    name, here = label_of(trace, failure.tensor), failure.site.location
    if failure.kind == "not_leaf":
        symptom = (
            "an optimizer cannot take it" if failure.operation == "optimizer" else "its requires_grad cannot be set"
        )
        yield not_leaf_finding(trace, failure.tensor, symptom, failure.site)
    elif failure.kind == "leaf_inplace":
        message = f"This writes in place to {name}, a leaf that requires grad, while history is being recorded."
        yield Finding(
            "inplace", "error", message, here, [name], "Put the update under torch.no_grad(), or write to a clone."
        )
    else:
        finding = without_history(trace, failure.tensor, learning)
        if finding is None:
            message, fix = (
                f"{name} does not require grad, and nor does anything that it was computed from.",
                "Call requires_grad_() on the input first.",
            )
            finding = Finding("frozen", "error", message, trace.site_of(failure.tensor).location or here, [name], fix)
        finding.related += related((f"so {failure.operation} raises here", here), besides=finding.location)
        yield about(finding, *finding.tensors)
