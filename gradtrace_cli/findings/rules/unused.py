"""unused: the loss does not depend on a parameter.

self.norm(h)    # the result is dropped
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradtrace_cli.findings.common import about, related, unreached_inputs
from gradtrace_cli.findings.coverage import Coverage
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import CALLS_TO_BE_SURE, USUAL_CALLS, Miss, Timeline
from gradtrace_cli.model.corridor import in_history
from gradtrace_cli.model.evidence import Backward, Derivative, LeafState, ModuleSites
from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.queries.common.absence import blamed_line, cuts_after, likeliest
from gradtrace_cli.queries.common.describe import names_of_roots


class Unused(Rule):
    """The rule for a parameter that the loss does not depend on."""

    kind = "unused"
    needs = (LeafState, ModuleSites, Derivative)

    def explain_miss(self, seen: Backward, tensor: int) -> Miss | None:
        if in_history(seen.trace, tensor) or not seen.trace.roots:
            return None
        finding = _dropped_by_derivative(seen, tensor) or _finding(seen, tensor)
        return Miss(self.kind, finding, takes_turns=True, idle=_has_running_twin(seen, tensor))

    def explain_crash(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for tensor in unreached_inputs(seen):
            if not cuts_after(seen.trace, tensor):
                yield about(_finding(seen, tensor), seen.trace.name_of(tensor), severity="error")

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        coverage = Coverage(timeline)
        has_replacement = any(coverage.came_late(leaf) for leaf in coverage.left_out)
        for leaf, miss in coverage.starved(self.kind):
            if has_replacement and leaf.facts.model not in coverage.trained_models:
                continue  # the old half of a replacement, which not_optimized reports
            if not coverage.should_learn(leaf) and not (leaf.facts.model is None and leaf.facts.parameter):
                continue
            finding = leaf.reported(miss)
            if miss.idle and timeline.calls < CALLS_TO_BE_SURE:
                message = f"{finding.message} Other modules in the same container did run, so a later batch may use it."
                finding = replace(finding, severity="note", message=message)
            yield finding

    def is_too_early(self, timeline: Timeline) -> bool:
        """A later call may use it, or the script may set its gradient by hand."""
        return timeline.calls < USUAL_CALLS


def _idle_module(seen: Backward, tensor: int) -> str | None:
    """The outermost module around a parameter in which nothing ran."""
    facts, ran = seen.trace.tensors[tensor].facts, seen.modules.ran
    owner = facts.module if facts and facts.parameter else None
    return next((path for path in path_prefixes(owner) if path not in ran), None) if owner else None


def _has_running_twin(seen: Backward, tensor: int) -> bool:
    """Dropped layers and experts are members of a list or dict, beside others of their class."""
    idle, classes = _idle_module(seen, tensor), seen.trace.names.modules
    parent = (idle or "").rpartition(".")[0]
    if idle is None or classes.get(parent) not in ("ModuleList", "ModuleDict", "Sequential"):
        return False
    return (parent, classes.get(idle)) in seen.modules.kinds_run_in


def _dropped_by_derivative(seen: Backward, tensor: int) -> Finding | None:
    """The value depends on the parameter, and only its derivative is in the loss. The last bias of an energy or a
    potential always goes that way. A whole layer that does was probably meant to meet the input."""
    found = seen.trace.tensors[tensor]
    key = found.facts.key if found.facts else None
    derivative = next((taken for taken in seen.all(Derivative) if key in taken.behind), None)
    if derivative is None:
        return None
    message = (
        "This parameter only adds a constant to a value, "
        f"and {names_of_roots(seen.trace)} uses just that value's derivative."
    )
    fix = "Combine it with the input before an activation, or let the loss use the value too."
    severity = "note" if len(found.shape or ()) <= 1 else "warning"
    made = seen.trace.site_of(tensor).location
    lines = related(("the derivative is taken here", derivative.site.location), besides=made)
    return Finding(Unused.kind, severity, message, made, [], fix, [], lines)


def _finding(seen: Backward, tensor: int) -> Finding:
    trace, sites = seen.trace, seen.first(ModuleSites)
    facts, made, roots = trace.tensors[tensor].facts, trace.site_of(tensor).location, names_of_roots(trace)
    owner = facts.module if facts and facts.parameter else None
    call = seen.modules.last_calls.get(owner or "")
    idle = _idle_module(seen, tensor)
    location, message = made, f"This tensor is not used to compute {roots}, so it gets no gradient."
    fix = "Use it in the forward pass, or remove it."
    if call is not None and call.output is not None and trace.tensors[call.output].node is None:
        location, message = call.site.location, f"{owner} runs here, but {roots} does not depend on its result."
        fix = "Assign the result and use it, or add its term to the loss."
    elif idle is not None and trace.names.modules.get(idle) not in ("ParameterList", "ParameterDict"):
        message = f"{idle} is never called in the forward pass of {roots}, so it gets no gradient."
        is_used_uncalled = idle in seen.modules.with_reached_parameter  # by one of its methods, or for its weights
        if sites is not None and idle in sites.built_at and not is_used_uncalled:
            location = sites.built_at[idle].location  # the instance, since other instances share its class's lines
    lines = [("made here", made)]
    dropped = likeliest(cuts_after(trace, tensor, feeding_root=False))
    if dropped is not None:
        lines.append((f"its value leaves the graph here, by {dropped.how}", blamed_line(dropped)))
    return Finding(Unused.kind, "warning", message, location, [], fix, [], related(*lines, besides=location))
