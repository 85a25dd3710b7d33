"""Follows one tensor through a run, and says in the end why its gradient is as it is."""

from __future__ import annotations

from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.findings.common import about
from gradtrace_cli.findings.rules.nonfinite import is_bad, nonfinite_finding
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.evidence import Backward, Error, ForwardValues, Misuse
from gradtrace_cli.model.resolve import Resolver
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.queries.ancestry import Descent, describe_descent
from gradtrace_cli.queries.inquiry import Inquiry

_FATAL = ("inplace", "freed_graph")


class Why:
    def __init__(self, name: str) -> None:
        self.name = name
        self._checker = Checker()  # only for its rules
        self.descent: Descent | None = None  # at the last call that gave it a sound gradient
        self.unresolved: GradtraceError | None = None
        self._names: set[str] = set()
        self._cause: Finding | None = None
        self._crashed = False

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


def explain_recorded(why: Why, inquiry: Inquiry, findings: list[Finding]) -> list[Finding]:
    """For a trace that already has its gradients and findings."""
    trace = inquiry.trace
    inquiry.resolver.tensor(why.name)  # a bad name is an error at once
    died = any(finding.kind in _FATAL for finding in findings)
    why.observe(Backward(trace, ran=not died, error=Error("died") if died else None), inquiry.resolver)
    return why.conclude(findings)
