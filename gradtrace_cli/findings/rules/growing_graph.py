"""growing_graph: something keeps the graphs of all steps alive, or makes each backward go through them all.

total += loss    # and not loss.item()
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from gradtrace_cli.findings.common import (
    at_nodes,
    detach_between_steps,
    likeliest_carrier,
    line_with,
    plain_names,
    related,
)
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Accumulator, Backward, Carried
from gradtrace_cli.model.trace import Finding, Site, Trace

_CALLS_TO_SEE_GROWTH = 3


class GrowingGraph(Rule):
    """The rule for graphs that are kept alive from step to step."""

    kind = "growing_graph"
    needs = (Carried, Accumulator)

    def __init__(self) -> None:
        self._sizes: deque[int] = deque(maxlen=_CALLS_TO_SEE_GROWTH)
        self._totals: dict[str, Accumulator] = {}
        self._seen_from: dict[str, Site] = {}  # the backward call, since others may not have the variable in sight
        self._emptied: set[str] = set()

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        trace = seen.trace
        self._follow_totals(seen)
        looped = [carried for carried in seen.all(Carried) if carried.same_line and not carried.made_once]
        if looped and seen.raised("overwritten"):
            yield _carried(
                trace,
                looped,
                "Backward failed because the optimizer has since changed the weights that those steps used.",
            )
        if not seen.ran:
            return
        if not looped:
            self._sizes.clear()
        self._sizes.append(len(trace.nodes))
        if len(self._sizes) == _CALLS_TO_SEE_GROWTH and list(self._sizes) == sorted(set(self._sizes)):
            yield _carried(trace, looped, f"The graph had {', then '.join(f'{size:,}' for size in self._sizes)} nodes.")

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        message = "This keeps the graph of every step alive, so memory grows."
        fix = "Store .item() or .detach() instead, or do this under torch.no_grad()."
        for total in self._totals.values():
            if total.name in self._emptied:
                bounded = "This keeps the graphs of several steps alive, until they are removed from the container."
                yield Finding(self.kind, "note", bounded, total.location, [total.name], fix)
                continue
            evidence = [f"{total.name} holds the graphs of at least {total.calls} steps."]
            yield Finding(self.kind, "warning", message, total.location, [total.name], fix, evidence)

    def unchecked(self, timeline: Timeline) -> str | None:
        return None if timeline.calls >= _CALLS_TO_SEE_GROWTH else f"it needs {_CALLS_TO_SEE_GROWTH} backward calls"

    def _follow_totals(self, seen: Backward) -> None:
        trace, now = seen.trace, {total.name: total for total in seen.all(Accumulator)}
        for name, total in list(self._totals.items()):
            if trace.roots and trace.site == self._seen_from[name] and _has_let_go(total, now.get(name)):
                self._emptied.add(name)
            # A sum over inner steps that then goes into a backward call of its own was meant to keep its graphs.
            in_use = name in trace.names.variables and trace.tensors[trace.names.variables[name]].node is not None
            if in_use or (trace.roots and not total.certain):
                del self._totals[name]
        self._totals.update(now)
        self._seen_from.update(dict.fromkeys(now, trace.site))


def _has_let_go(before: Accumulator, now: Accumulator | None) -> bool:
    """Whether a buffer has been emptied, or has dropped its oldest entries. Then memory does not grow."""
    return before.is_container and before.certain and (now is None or now.oldest > before.oldest)


def _carried(trace: Trace, carried: list[Carried], evidence: str) -> Finding:
    tensor = likeliest_carrier(trace, carried).tensor
    name = plain_names(trace, tensor)[0]
    message = f"{name} is not detached between steps, so each backward goes through all the earlier steps."
    fix = f"{detach_between_steps(trace, tensor, name)}, and drop retain_graph=True."
    location = line_with(trace.site_of(tensor), name, assigned=True)
    lines = related(("the backward call", trace.site.location), besides=location)
    finding = Finding(GrowingGraph.kind, "warning", message, location, [name], fix, [evidence], lines)
    return at_nodes(finding, trace, [trace.tensors[tensor].node])
