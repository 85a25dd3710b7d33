"""Follows one tensor through a run, and says in the end why its gradient is as it is."""

from __future__ import annotations

from gradtrace_cli.findings.common import about
from gradtrace_cli.findings.cuts import without_history
from gradtrace_cli.findings.lost import absent_finding, frozen_finding
from gradtrace_cli.findings.nonfinite import is_bad, nonfinite_finding
from gradtrace_cli.findings.zeros import find_zero_origins, zero_finding
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.evidence import Observation
from gradtrace_cli.model.resolve import Resolver
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.queries.ancestry import Descent, describe_descent
from gradtrace_cli.queries.common.absence import cuts_after
from gradtrace_cli.queries.subject import Subject

_FATAL = ("inplace", "freed_graph")


class Why:
    def __init__(self, name: str) -> None:
        self.name = name
        self.descent: Descent | None = None  # at the last call that gave it a sound gradient
        self.unresolved: GradtraceError | None = None
        self._names: set[str] = set()
        self._cause: Finding | None = None
        self._crashed = False

    @property
    def was_found(self) -> bool:
        return bool(self._names)

    def observe(self, seen: Observation, resolver: Resolver) -> None:
        trace = seen.trace
        self._crashed |= seen.error is not None and bool(trace.roots or seen.failure)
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
        elif (
            cause is not None
            and (self._cause is None or cause.kind != "unused")
            and (self._cause is None or self._cause.kind != "nonfinite")
        ):
            self._cause = cause

    def _explain(self, seen: Observation, tensor: int) -> Finding | None:
        trace = seen.trace
        found, facts = trace.tensors[tensor], trace.tensors[tensor].facts
        if found.node is None:
            if facts is None or facts.requires_grad:
                return absent_finding(trace, tensor) if trace.roots else None
            cut = None if facts.parameter else without_history(trace, tensor, ())
            if cut is None and cuts_after(trace, tensor):
                return absent_finding(trace, tensor)
            return cut or frozen_finding(trace, tensor, seen.states.get(tensor))
        if is_bad(found.grad) or seen.root_nonfinite is not None:
            finding = nonfinite_finding(seen, [tensor])
            return finding if finding and finding.severity != "note" else None
        if not trace.uses[tensor] and tensor not in trace.roots:
            return absent_finding(trace, tensor)
        origin = find_zero_origins(trace, [tensor]).get(tensor) if seen.ran and seen.asked is None else None
        return None if origin is None else zero_finding(seen, origin)

    def conclude(self, findings: list[Finding]) -> list[Finding]:
        """`findings` are those of the whole run, which knows more: it has seen the optimizer's steps."""
        own = [finding for finding in findings if not self._names.isdisjoint(finding.tensors)]
        faults = [finding for finding in own if finding.severity != "note"]
        cause = self._cause
        if not faults and self._crashed:
            faults = [f for f in findings if f.kind in _FATAL or (cause is None and f.severity == "error")]
        if not faults and cause is not None and (self.descent is None or cause.kind == "nonfinite"):
            same = [finding for finding in findings if finding.kind == cause.kind == "nonfinite"]
            # However deliberate it looks, it is the answer to the question.
            return [
                about((same or [cause])[0], self.name, severity="warning" if own or cause.severity == "note" else None)
            ]
        return faults or own


def explain_recorded(why: Why, subject: Subject) -> list[Finding]:
    """For a trace that already has its gradients and findings."""
    trace = subject.trace
    subject.resolver.tensor(why.name)  # a bad name is an error at once
    died = any(finding.kind in _FATAL for finding in trace.findings)
    why.observe(Observation(trace, ran=not died, error="died" if died else None), subject.resolver)
    return why.conclude(trace.findings)
