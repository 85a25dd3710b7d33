"""freed_graph: backward goes through a graph that an earlier backward has freed.

output, hidden = rnn(chunk, hidden)    # hidden still has the last chunk's history
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from gradtrace_cli.findings.common import (
    at_nodes,
    detach_between_steps,
    is_assignable,
    likeliest_carrier,
    line_with,
    plain_names,
    related,
)
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.corridor import upstream
from gradtrace_cli.model.evidence import Backward, Carried
from gradtrace_cli.model.trace import Finding, Trace

_RETAIN = "Add the losses and call backward once, or pass retain_graph=True to the first backward call."


class FreedGraph(Rule):
    """The rule for a backward call through a graph that an earlier one has freed."""

    kind = "freed_graph"
    needs = (Carried,)

    def explain_crash(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        trace, carried = seen.trace, seen.all(Carried)
        if not trace.roots or not seen.raised("freed"):
            return
        if carried:
            yield _finding(trace, likeliest_carrier(trace, carried), timeline.stepped_since_call)
        else:
            message = "This goes through a graph that an earlier backward has freed."
            yield Finding(self.kind, "error", message, trace.site.location, [], _RETAIN)


def _finding(trace: Trace, found: Carried, stepped: Collection[int]) -> Finding:
    """`stepped` holds the keys of the parameters that were stepped since the earlier call."""
    name = plain_names(trace, found.tensor)[0]
    made = line_with(trace.site_of(found.tensor), name, assigned=True)
    earlier, this = found.earlier_call.location, trace.site.location
    behind = {facts.key for index in upstream(trace, [found.tensor]) if (facts := trace.tensors[index].facts)}
    if found.same_line and found.made_once:
        location = made
        message = f"{name} is computed once, and the first backward frees its graph."
        fix = f"Compute {name} inside the loop, or detach it if nothing before it should learn."
    elif found.same_line:
        location = made
        message = f"{name} is still attached to the previous step's graph, which that step's backward has freed."
        fix = f"{detach_between_steps(trace, found.tensor, name)}."
    elif found.tensor in trace.roots:
        location = this
        message = f"Backward runs from {name} a second time, and the first has freed the graph."
        fix = "Remove one call, or pass retain_graph=True to the first."
    elif found.earlier_use is not None and stepped and behind.isdisjoint(stepped):
        location = line_with(found.earlier_use, name)
        message = (
            f"{name} goes into this loss without being detached, "
            "so this loss's backward frees a graph that the next one needs."
        )
        fix = f"Use {name}.detach() here." if is_assignable(trace, found.tensor, name) else "Detach it here."
    else:
        location = earlier
        message = f"This backward frees the graph behind {name}, which a later one needs too."
        fix = _RETAIN
    lines = [(f"{name} is made here", made), ("freed by this backward", earlier)]
    if not found.same_line:
        lines.append(("needed again here", this))
    finding = Finding(FreedGraph.kind, "error", message, location, [name], fix, [], related(*lines, besides=location))
    return at_nodes(finding, trace, [trace.tensors[found.tensor].node])
