"""not_leaf: the result of an operation is used as if it were a leaf, so it has no `.grad` and is never trained.

self.gain = nn.Parameter(torch.ones(8)).to(device)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradtrace_cli.findings.common import line_with, plain_names, related
from gradtrace_cli.findings.coverage import Coverage
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward, LeafState, Misuse
from gradtrace_cli.model.trace import Finding, Trace

_FIX = (
    "To train it, do the operation first and then make the leaf, "
    "as in nn.Parameter(x.to(...)) or (x * 0.1).requires_grad_(). "
    "If you only want to read its .grad, call retain_grad()."
)
_SYMPTOMS = {"grad": "its .grad stays None", "optimizer": "an optimizer cannot take it"}


class NotLeaf(Rule):
    """The rule for the result of an operation that is used as if it were a leaf."""

    kind = "not_leaf"
    needs = (Misuse, LeafState)

    def __init__(self) -> None:
        self._unregistered: dict[int, Finding] = {}  # by the key of the hidden parameter

    def explain_crash(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for misuse in seen.all(Misuse):
            if misuse.operation == "grad" or seen.raised("not_leaf"):
                finding = _finding(
                    seen.trace, misuse.tensor, _SYMPTOMS.get(misuse.operation, "its requires_grad cannot be set")
                )
                finding.related = related(("noticed here", misuse.site.location), besides=finding.location)
                if misuse.updated_by_gradient:
                    finding.fix = "Update it in place, as in `w -= lr * w.grad` under torch.no_grad()."
                facts = seen.trace.tensors[misuse.tensor].facts
                if misuse.updated_by_gradient and facts is not None and facts.is_leaf:
                    finding.message = (
                        f"This update replaces {finding.tensors[0]} with a new tensor. "
                        "Backward gave its gradient to the old one, so the new one's .grad is None."
                    )
                yield finding

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterable[Finding]:
        for leaf, state in seen.leaves.items():
            named = _named_result(seen.trace, leaf) if state.facts.parameter else None
            if named is not None and state.facts.key not in self._unregistered:
                symptom = "its module does not register it and it is never trained"
                self._unregistered[state.facts.key] = _finding(seen.trace, named, symptom)
        return ()

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        untrained = Coverage(timeline).left_out if timeline.optimizers else timeline.leaves.values()
        return (self._unregistered[leaf.facts.key] for leaf in untrained if leaf.facts.key in self._unregistered)

    def accounts_for(self, own: Finding, other: Finding) -> bool:
        """A tensor that should have been a leaf breaks in several ways, all from one line."""
        return own.location == other.location


def _named_result(trace: Trace, leaf: int) -> int | None:
    """For a parameter with no name: what its own line went on to make of it, if the user has named that."""
    tensor, line = leaf, trace.site_of(leaf).frames[:1]
    while trace.tensors[tensor].name is None and len(trace.uses[tensor]) == 1:
        consumer = trace.edges[trace.uses[tensor][0]].consumer
        if len(trace.inputs[consumer]) > 1 or trace.nodes[consumer].site.frames[:1] != line:
            break
        tensor = trace.outputs[consumer][0]
    return tensor if tensor != leaf and trace.tensors[tensor].name else None


def _finding(trace: Trace, tensor: int, symptom: str) -> Finding:
    name = plain_names(trace, tensor)[0]
    message = f"{name} is the result of an operation and not a leaf tensor, so {symptom}."
    return Finding(NotLeaf.kind, "error", message, line_with(trace.site_of(tensor), name, assigned=True), [name], _FIX)
