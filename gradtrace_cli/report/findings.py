"""Findings, laid out like a compiler's errors."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from gradtrace_cli.findings.rules import KINDS_OF_LOSS, RULES
from gradtrace_cli.findings.why import Comparisons
from gradtrace_cli.model.trace import Finding, Location
from gradtrace_cli.names.rolling import families, name_of_family
from gradtrace_cli.queries.ancestry import Descent
from gradtrace_cli.report.base import Report, plain
from gradtrace_cli.report.table import Labelled
from gradtrace_cli.report.text import grad_text, plural, silenced_text
from gradtrace_cli.report.verdict import Verdict

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_ROOM_FOR_NAMES = 120


def describe_watch(calls: int, steps: int) -> str:
    if not calls:
        return "a run that reached no backward call"
    return plural(calls, "backward call") + (f" and {plural(steps, 'optimizer step')}" if steps else "")


def openable_path(file: str, root: str | None = None) -> str:
    """A path that an editor can open from a folder, by default this one."""
    root = root or os.getcwd()
    return os.path.relpath(file, root) if os.path.abspath(file).startswith(root + os.sep) else file


def _where(location: Location) -> str:
    return f"{openable_path(location.file)}:{location.line}"


class FindingsReport(Report[Verdict]):
    """Shows each finding with its line and its fix, or else what was checked."""

    @property
    def findings(self) -> list[Finding]:
        return self.answer.findings

    @property
    def notes(self) -> list[Finding]:
        return self.answer.notes

    @property
    def exit_code(self) -> int:
        return int(bool(self.findings))

    @property
    def summary(self) -> str:
        count = plural(len(self.findings), "finding") if self.findings else "No findings"
        return f"{count} in {self.answer.watched}{silenced_text(len(self.answer.silenced))}."

    def blocks(self) -> Iterator[RenderableType]:
        for finding in self.findings:
            yield from (*self._finding(finding), "")
        for note in self.notes:
            details = "; ".join(filter(None, (_where(note.location) if note.location else "", self._names(note))))
            yield Text.assemble((f"note[{note.kind}]: ", "bold"), plain(f"{note.message} ({details})"))
        if self.notes:
            yield ""
        if self.answer.fine is not None:
            yield from self._sound_gradient(self.answer.fine, self.answer.comparisons or Comparisons())
            return
        yield plain(self.summary, "bold" if self.findings else "bold green")
        seen = self.answer.seen
        if seen is not None and seen.close_calls < seen.calls:
            later = [rule.late_fault for rule in RULES if rule.late_fault and rule.kind in self.answer.checked]
            yield plain(
                f"After backward call {seen.close_calls:,}, gradtrace looked only for: {', '.join(later)}. "
                f"Add `{seen.option}` to check every call in full.",
                "dim",
            )
        if not self.findings:
            yield from self._coverage()

    def _coverage(self) -> Iterator[RenderableType]:
        checked = self.answer.checked
        lost = [kind for kind in checked if kind in KINDS_OF_LOSS]
        others = [kind for kind in checked if kind not in lost]
        kinds = ["lost gradients"] if lost == KINDS_OF_LOSS else lost
        yield plain(f"Checked: {', '.join([*kinds, *others]) or 'nothing'}.", "dim")
        by_reason: dict[str, list[str]] = defaultdict(list)
        for kind, reason in self.answer.unchecked.items():
            by_reason[reason].append(kind)
        parts = [f"{', '.join(kinds)} ({reason})" for reason, kinds in by_reason.items()]
        if self.answer.was_stopped:
            parts.append("the rest of the script (--steps N runs it for longer)")
        if parts:
            yield plain(f"Not checked: {'; '.join(parts)}.", "dim")

    def _sound_gradient(self, descent: Descent, compared: Comparisons) -> Iterator[RenderableType]:
        verdict = "is fine" if compared.is_complete else "arrives"
        yield plain(f"The gradient of {descent.name} {verdict}: {grad_text(descent.grad)}.", "bold green")
        yield plain(f"It arrives by {plural(descent.path_count, 'path')}. The shortest is {descent.route}")
        if compared.size is not None:
            yield plain(f"Its RMS is {compared.size:.2g} times that of a typical gradient near the loss.")
        if compared.update is not None:
            yield plain(f"An optimizer step changes the tensor by up to {compared.update:.2g} times its norm.")
        elif compared.is_leaf:
            yield plain("No optimizer step was seen for it, so its update was not checked.", "dim")

    def _names(self, finding: Finding) -> str:
        if self.limit is None or len(", ".join(finding.tensors)) <= _ROOM_FOR_NAMES:
            return ", ".join(finding.tensors)
        rolled = families(finding.tensors, str, 1)
        names = list(map(name_of_family, rolled))
        fitting = max(1, sum(used <= _ROOM_FOR_NAMES for used in itertools.accumulate(len(n) + 2 for n in names)))
        more = sum(map(len, rolled[fitting:]))
        rest = f" and {more:,} more; --all lists them" if more else f" ({len(finding.tensors):,} in all)"
        return ", ".join(names[:fitting]) + rest

    def _finding(self, finding: Finding) -> Iterator[RenderableType]:
        yield Text.assemble(
            (f"{finding.severity}[{finding.kind}]: ", _STYLES[finding.severity]), plain(finding.message, "bold")
        )
        lines = Labelled(margin=10)
        for role, location in [("", finding.location), *finding.related]:
            if location is not None:
                lines.add("-->", Text.assemble(plain(_where(location)), plain(f"  {role}" if role else "", "italic")))
                if location.text:
                    lines.add(f"{location.line} |", plain(location.text, "dim" if role else "bold"))
        if finding.tensors:
            lines.add("affects:", plain(self._names(finding)))
        for evidence in finding.evidence:
            lines.add("evidence:", plain(evidence))
        if finding.confirmed:
            lines.add("confirmed:", plain(finding.confirmed))
        lines.add("fix:", plain(finding.fix))
        yield lines
