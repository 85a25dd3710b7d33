"""Shows the evidence of a run to every rule, and gathers what they find."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from gradtrace_cli.findings.common import merged
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.rules import KINDS, RULES
from gradtrace_cli.findings.timeline import Miss, Timeline
from gradtrace_cli.model.collector import collector_paused
from gradtrace_cli.model.copies import JobReport
from gradtrace_cli.model.course import LateNonFinite, MeasuredStep
from gradtrace_cli.model.evidence import Backward, OptimizerFacts
from gradtrace_cli.model.experiments import Unchecked
from gradtrace_cli.model.trace import Finding, Names, Trace
from gradtrace_cli.model.updates import GradEvent, UpdateOutcome, WeightUpdate


class Checker:
    """The judge of one run: it shows the evidence to every rule, and gathers their findings."""

    def __init__(self, rules: Sequence[type[Rule]] = RULES, is_lazy: bool = False) -> None:
        """A lazy one puts off judging a backward call until more happens, or until it is asked."""
        self._is_lazy = is_lazy
        self._unjudged: Backward | None = None
        self.rules = [rule() for rule in rules]
        self.timeline = Timeline()
        self.names = Names()  # the modules and parameters of every call so far, by which `--ignore` is read
        self.saw_nonfinite = False  # after the first NaN, everything else is its echo
        self.crash_explained = False
        self.missing: set[type] = set()  # the evidence that no probe of this run gives
        self._left_out: dict[str, str] = {}  # by kind, the reason
        self._found: list[Finding] = []
        self._obstacles: dict[str | type, list[str]] = defaultdict(list)  # by kind of finding or of evidence

    @property
    def needs(self) -> set[type]:
        return {kind for rule in self.rules for kind in (*rule.needs, *rule.helped_by)}

    def see_no_training(self) -> None:
        """The script's own calls run unseen, so the ledger lacks them, and would make healthy steps look wrong."""
        self.leave_out([rule.kind for rule in self.rules if rule.follows_training], "the training was not watched")

    def leave_out(self, kinds: Sequence[str], reason: str) -> None:
        self._left_out.update((rule.kind, reason) for rule in self.rules if rule.kind in kinds)
        self.rules = [rule for rule in self.rules if rule.kind not in kinds]

    def add_backward(self, seen: Backward) -> None:
        self._catch_up()
        self._unjudged = seen
        if not self._is_lazy or seen.error is not None:
            self._catch_up()

    @property
    def has_stepped_since_call(self) -> bool:
        return self._unjudged is None and bool(self.timeline.stepped_since_call)

    def _catch_up(self) -> None:
        if self._unjudged is not None:
            seen, self._unjudged = self._unjudged, None
            self._judge(seen)

    @collector_paused()
    def _judge(self, seen: Backward) -> None:
        timeline = self.timeline
        if self.saw_nonfinite:
            return
        if timeline.is_far:
            self._add_second_look(seen)
            return
        self._learn_names(seen.trace.names)
        timeline.optimizers.update((optimizer.key, optimizer) for optimizer in seen.all(OptimizerFacts))
        for obstacle in seen.all(Unchecked):
            self._obstacles[obstacle.kind].append(obstacle.reason)
        crashes = [finding for rule in self.rules for finding in rule.explain_crash(seen, timeline)]
        if seen.trace.roots:
            timeline.calls += 1
            timeline.stepped_since_call.clear()
        found = [finding for rule in self.rules for finding in rule.at_backward(seen, timeline)]
        self._notice_nonfinite(found, seen)
        self.crash_explained |= bool(crashes)
        timeline.cut_short = self.saw_nonfinite or self.crash_explained
        if seen.ran:
            timeline.scaled = seen.scale != 1
            timeline.add_call(seen, partial(self.explain_miss, seen))
        self._found = merged([*self._found, *crashes, *found])

    def _add_second_look(self, seen: Backward) -> None:
        """The calls before this one went unseen, so it is searched for a NaN and for nothing else."""
        late = self.timeline.late_nonfinite
        if late is not None and late.call < self.timeline.all_calls:  # this call can only show its echo
            return
        rules = [rule for rule in self.rules if rule.kind == "nonfinite"]
        found = [finding for rule in rules for finding in rule.at_backward(seen, self.timeline)]
        self._notice_nonfinite(found, seen)
        if self.saw_nonfinite:
            self.timeline.late_nonfinite = None
            self._found = merged([*self._found, *found])

    def _notice_nonfinite(self, found: list[Finding], seen: Backward) -> None:
        self.saw_nonfinite = any(finding.kind == "nonfinite" and finding.severity != "note" for finding in found)
        self.crash_explained |= self.saw_nonfinite and seen.error is not None

    def _learn_names(self, names: Names) -> None:
        self.names.modules.update(names.modules)
        self.names.module_variables.update(names.module_variables)
        self.names.parameters.update(names.parameters)

    def add_event(self, event: object) -> None:
        self._catch_up()
        if self.saw_nonfinite or self.timeline.late_nonfinite:
            return
        for rule in self.rules:
            rule.at_event(event, self.timeline)
        if isinstance(event, Unchecked):
            self._obstacles[event.kind].append(event.reason)
        elif self.timeline.is_far:
            self._add_later_event(event)
        elif isinstance(event, WeightUpdate):
            self.timeline.updates[event.key].append(event)
        elif isinstance(event, UpdateOutcome):
            self.timeline.outcomes[event.key].append(event)
        elif isinstance(event, GradEvent) and (step := self.timeline.ledger.add(event)) is not None:
            self.timeline.add_step(step)

    def add_job(self, job: JobReport) -> None:
        """What all ranks have seen. It counts after a NaN too, since it is about the steps before."""
        for rule in self.rules:
            rule.at_event(job, self.timeline)

    def _add_later_event(self, event: object) -> None:
        if isinstance(event, LateNonFinite):
            self.timeline.late_nonfinite = event
        elif isinstance(event, MeasuredStep):
            self.timeline.add_later_step(event)

    def unchecked(self) -> dict[str, str]:
        """For each kind that could not be looked for, the reason."""
        self._catch_up()
        reasons = {rule.kind: self._why_unchecked(rule) for rule in self.rules}
        reasons.update(self._left_out)
        return {kind: reason for kind, reason in reasons.items() if reason is not None}

    def _why_unchecked(self, rule: Rule) -> str | None:
        if not self.timeline.calls:
            return "no backward call was seen"
        if not self.missing.isdisjoint(rule.needs):
            return "gt.trace does not rerun the forward pass; assert_gradients_ok and `gradtrace check` do"
        obstacles = [*self._obstacles[rule.kind], *(reason for kind in rule.needs for reason in self._obstacles[kind])]
        return "; ".join(dict.fromkeys(obstacles)) or rule.unchecked(self.timeline)

    def explain_miss(self, seen: Backward, tensor: int) -> Miss | None:
        return next(filter(None, (rule.explain_miss(seen, tensor) for rule in self.rules)), None)

    def findings(self, ended: bool = False) -> list[Finding]:
        """`ended`: the script ran to its end, so an optimizer that has not stepped never will."""
        self._catch_up()
        timeline = self.timeline.concluded(ended)
        found = merged([*self._found, *(finding for rule in self.rules for finding in rule.at_end(timeline))])
        rules = {rule.kind: rule for rule in self.rules}
        faults = [finding for finding in found if finding.severity != "note"]

        def is_consequence(finding: Finding) -> bool:
            return any(rules[own.kind].accounts_for(own, finding) for own in faults if own.kind != finding.kind)

        return [finding for finding in found if not is_consequence(finding)]

    def findings_so_far(self) -> list[Finding]:
        """For a script that was stopped at a backward call. What its training may yet clear is only a note."""
        timeline = self.timeline
        early = {rule.kind for rule in self.rules if timeline.optimizers and rule.is_too_early(timeline)}
        if timeline.cut_short:  # it would not have gone on
            early.clear()
        found = [_as_doubt(finding) if finding.kind in early else finding for finding in self.findings()]
        return sorted(found, key=lambda finding: finding.severity == "note")

    def has_doubts(self) -> bool:
        """Whether more training may yet clear a finding."""
        found = self.findings()
        return any(finding not in found for finding in self.findings_so_far())


def _as_doubt(finding: Finding) -> Finding:
    if finding.severity == "note":
        return finding
    doubt = "The script was stopped too early to be sure. `gradtrace check` runs it for longer."
    return replace(finding, severity="note", message=f"{finding.message} {doubt}")


def describe_coverage(unchecked: Mapping[str, str]) -> dict[str, str]:
    """For a trace's `about`, so that a saved trace can say what was looked for when it was recorded."""
    return {"checked": " ".join(kind for kind in KINDS if kind not in unchecked)}


def recorded_unchecked(trace: Trace) -> dict[str, str]:
    """The inverse of `describe_coverage`, for a trace that was loaded."""
    checked = trace.about["checked"].split()
    return {kind: "it was not checked when the trace was recorded" for kind in KINDS if kind not in checked}
