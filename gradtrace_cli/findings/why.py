"""Follows one tensor through a run, and says in the end why its gradient is as it is."""

from __future__ import annotations

import math
import shlex
import statistics
from dataclasses import dataclass, replace

from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.findings.common import about, parameters_behind
from gradtrace_cli.findings.rules import RULES
from gradtrace_cli.findings.rules.nonfinite import is_bad, nonfinite_finding
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.corridor import downstream, layer_outputs
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.evidence import Backward, Error, ForwardValues, Misuse
from gradtrace_cli.model.trace import Finding, Location, Trace
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.queries.ancestry import Descent, describe_descent
from gradtrace_cli.queries.inquiry import Inquiry

_FATAL = ("inplace", "freed_graph")


_ON_THE_WAY = [rule.kind for rule in RULES if rule.spoils_what_lies_before]
_NEIGHBOURS = 8
_TINY = 1e-6  # of the neighbours' gradient


@dataclass
class Comparisons:
    """How large a tensor's gradient and update are, beside its neighbours and its weight."""

    size: float | None = None  # the gradient's RMS, over the median of its neighbours'
    update: float | None = None  # the largest change in a step, over the size of the weight
    is_leaf: bool = False

    @property
    def is_complete(self) -> bool:
        return self.size is not None and (self.update is not None or not self.is_leaf)


class Why:
    """The follower of one tensor through a run, which says in the end why its gradient is as it is."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._checker = Checker()  # only for its rules
        self.descent: Descent | None = None  # at the last call that gave it a sound gradient
        self.unresolved: GradtraceError | None = None
        self._names: set[str] = set()
        self._cause: Finding | None = None
        self._crashed = False
        self.comparisons = Comparisons()
        self._key: int | None = None
        self._parameters: set[str] = set()  # those behind it
        self._made_at: Location | None = None

    @property
    def was_found(self) -> bool:
        return bool(self._names)

    def observe(self, seen: Backward, resolver: Resolver) -> None:
        trace = seen.trace
        self._crashed |= seen.error is not None and bool(trace.roots or seen.all(Misuse))
        try:
            tensor = resolver.tensor(self.name)
        except GradtraceError as error:
            self.unresolved = self.unresolved or error
            return
        first_sight = not self._names
        self._names.update((self.name, trace.name_of(tensor)))
        if not trace.roots and not (first_sight and seen.error):
            return
        cause = self._explain(seen, tensor)
        if cause is None and seen.ran and trace.tensors[tensor].grad is not None:
            self.descent = describe_descent(trace, self.name, tensor)
            facts = trace.tensors[tensor].facts
            self._key = facts.key if facts and facts.is_leaf else None
            self.comparisons = Comparisons(_relative_size(trace, tensor), is_leaf=self._key is not None)
            self._parameters, self._made_at = set(parameters_behind(trace, [tensor])), trace.site_of(tensor).location
        elif cause is not None and self._says_more(cause):
            self._cause = cause

    def _says_more(self, cause: Finding) -> bool:
        """The first NaN stands, and mere absence from one loss replaces nothing."""
        return self._cause is None or (cause.kind != "unused" and self._cause.kind != "nonfinite")

    def _explain(self, seen: Backward, tensor: int) -> Finding | None:
        found, values = seen.trace.tensors[tensor], seen.first(ForwardValues)
        if found.node is not None and (is_bad(found.grad) or (values and values.root)):
            finding = nonfinite_finding(seen, [tensor])
            return finding if finding and finding.severity != "note" else None
        miss = self._checker.explain_miss(seen, tensor)
        return None if miss is None else miss.finding

    def conclude(self, findings: list[Finding], timeline: Timeline) -> list[Finding]:
        """`findings` are those of the whole run, which knows more: it has seen the optimizer's steps."""
        if self._key is not None:
            self.comparisons.update = timeline.update_ratio(self._key)
        own = [finding for finding in findings if self._is_affected_by(finding)]
        faults = [finding for finding in own if finding.severity != "note"] or self._causes_of_crash(findings)
        if faults:
            return faults
        cause = self._cause
        if cause is not None and (self.descent is None or cause.kind == "nonfinite"):
            return [self._as_answer(cause, findings, has_notes=bool(own))]
        size = self.comparisons.size
        if size is not None and size < _TINY:
            return [self._too_small(size, own)]
        return own

    def _causes_of_crash(self, findings: list[Finding]) -> list[Finding]:
        """If the script died before the tensor got its gradient, what it died of is the answer."""
        if not self._crashed:
            return []
        return [
            found for found in findings if found.kind in _FATAL or (self._cause is None and found.severity == "error")
        ]

    def _as_answer(self, cause: Finding, findings: list[Finding], has_notes: bool) -> Finding:
        """However deliberate the cause looks, it is the answer to the question, and so no mere note."""
        severity = "warning" if has_notes or cause.severity == "note" else None
        if cause.kind == "nonfinite":  # the run's own finding says at which call it began
            cause = next((finding for finding in findings if finding.kind == "nonfinite"), cause)
        return about(cause, self.name, severity=severity)

    def _is_affected_by(self, finding: Finding) -> bool:
        lies_before = (
            finding.kind in _ON_THE_WAY and bool(self._parameters) and self._parameters <= set(finding.tensors)
        )
        return lies_before or not self._names.isdisjoint(finding.tensors)

    def _too_small(self, size: float, notes: list[Finding]) -> Finding:
        evidence = [
            f"The RMS of the gradient of {self.name} is only {size:.1g} times that of a typical gradient near the loss."
        ]
        for note in notes:
            if note.kind == "vanishing":
                return replace(note, severity="warning", evidence=[*note.evidence, *evidence])
        message = f"The gradient of {self.name} is not zero, but it is far smaller than the others."
        fix = f"Run `gradtrace paths --from {shlex.quote(self.name)}` to see which operations it passes, and "
        fix += "`gradtrace grads` to see at which of them it shrinks."
        return Finding("vanishing", "warning", message, self._made_at, [self.name], fix, evidence)


def _relative_size(trace: Trace, tensor: int) -> float | None:
    """The neighbours are the last layers on its way to the loss, or for a parameter, the other parameters of those."""

    def rms(index: int) -> float:
        grad = trace.tensors[index].grad
        return grad.norm / math.sqrt(grad.size) if grad and grad.finite and grad.size else 0.0

    later = downstream(trace, [tensor])
    neighbours = sorted(later.difference(trace.roots, [tensor]))
    if tensor in trace.leaves:
        uses = {leaf: layer_outputs(trace, leaf) for leaf in trace.leaves if leaf != tensor}
        neighbours = sorted((leaf for leaf in uses if uses[leaf]), key=lambda leaf: uses[leaf][-1]) or neighbours
    sizes = [size for size in map(rms, neighbours[-_NEIGHBOURS:]) if size]
    return rms(tensor) / statistics.median(sizes) if sizes else None


def explain_recorded(
    why: Why, inquiry: Inquiry, findings: list[Finding], timeline: Timeline | None = None
) -> list[Finding]:
    """For a trace that already has its gradients and findings."""
    trace = inquiry.trace
    inquiry.resolver.tensor(why.name)  # a bad name is an error at once
    died = any(finding.kind in _FATAL for finding in findings)
    why.observe(Backward(trace, ran=not died, error=Error("died") if died else None), inquiry.resolver)
    return why.conclude(findings, timeline or Timeline())
