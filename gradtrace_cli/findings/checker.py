"""Shows the evidence of a run to every rule, and gathers what they find."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gradtrace_cli.findings.common import merged
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.rules import RULES
from gradtrace_cli.findings.timeline import Miss, Timeline
from gradtrace_cli.model.evidence import Backward, GradEvent, OptimizerFacts
from gradtrace_cli.model.trace import Finding


class Checker:
    def __init__(self, rules: Sequence[type[Rule]] = RULES) -> None:
        self.rules = [rule() for rule in rules]
        self.timeline = Timeline()
        self.saw_nonfinite = False  # after the first NaN, everything else is its echo
        self.crash_explained = False
        self._found: list[Finding] = []

    @property
    def needs(self) -> set[type]:
        return {kind for rule in self.rules for kind in rule.needs}

    def add_backward(self, seen: Backward) -> None:
        timeline = self.timeline
        if self.saw_nonfinite:
            return
        timeline.optimizers.update((optimizer.key, optimizer) for optimizer in seen.all(OptimizerFacts))
        crashes = [finding for rule in self.rules for finding in rule.explain_crash(seen, timeline)]
        if seen.trace.roots:
            timeline.calls += 1
            timeline.stepped_since_call.clear()
        found = [finding for rule in self.rules for finding in rule.at_backward(seen, timeline)]
        self.saw_nonfinite = any(finding.kind == "nonfinite" and finding.severity != "note" for finding in found)
        self.crash_explained |= bool(crashes) or (self.saw_nonfinite and seen.error is not None)
        timeline.cut_short = self.saw_nonfinite or self.crash_explained
        if seen.ran:
            timeline.scaled = seen.scale != 1
            timeline.add_call(seen, partial(self.explain_miss, seen))
        self._found = merged([*self._found, *crashes, *found])

    def add_event(self, event: object) -> None:
        if isinstance(event, GradEvent) and not self.saw_nonfinite:
            step = self.timeline.ledger.add(event)
            if step is not None:
                self.timeline.add_step(step)

    def explain_miss(self, seen: Backward, tensor: int) -> Miss | None:
        return next(filter(None, (rule.explain_miss(seen, tensor) for rule in self.rules)), None)

    def findings(self, ended: bool = False) -> list[Finding]:
        """`ended`: the script ran to its end, so an optimizer that has not stepped never will."""
        timeline = self.timeline.concluded(ended)
        found = merged([*self._found, *(finding for rule in self.rules for finding in rule.at_end(timeline))])
        rules = {rule.kind: rule for rule in self.rules}
        faults = [finding for finding in found if finding.severity != "note"]

        def is_consequence(finding: Finding) -> bool:
            return any(rules[own.kind].accounts_for(own, finding) for own in faults if own.kind != finding.kind)

        return [finding for finding in found if not is_consequence(finding)]
