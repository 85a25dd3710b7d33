"""What a rule is. Each file in `rules/` has one, and `rules/__init__.py` lists them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

from gradtrace_cli.findings.timeline import Miss, Timeline
from gradtrace_cli.model.evidence import Backward
from gradtrace_cli.model.trace import Finding


class Rule:
    """The code for one kind of finding.

    It judges plain evidence, and never a name, a path or the words on a line. One instance serves one run.
    """

    kind: ClassVar[str]
    needs: ClassVar[tuple[type, ...]] = ()  # the kinds of evidence; the probes that give them are installed
    helped_by: ClassVar[tuple[type, ...]] = ()  # evidence that it can do without
    follows_training: ClassVar[bool] = False  # it must see the script's own backward calls run
    spoils_what_lies_before: ClassVar[bool] = False  # so `why` gives it for the intermediates too
    late_fault: ClassVar[str | None] = None  # what it still looks for after the close look, in the user's words

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterable[Finding]:
        """What one backward call shows by itself."""
        return ()

    def at_event(self, event: object, timeline: Timeline) -> None:
        """Takes note of evidence that comes between backward calls, or after the close look."""

    def explain_crash(self, seen: Backward, timeline: Timeline) -> Iterable[Finding]:
        """The cause of an error that torch has raised, or that the script is about to run into."""
        return ()

    def explain_miss(self, seen: Backward, tensor: int) -> Miss | None:
        """Why a tensor got no usable gradient from one call, if that is of this rule's kind."""
        return None

    def at_end(self, timeline: Timeline) -> Iterable[Finding]:
        """What the whole run shows. It may be asked more than once."""
        return ()

    def is_too_early(self, timeline: Timeline) -> bool:
        """Whether the rest of a training run that was stopped at a backward call may yet clear its findings."""
        return False

    def unchecked(self, timeline: Timeline) -> str | None:
        """Why this kind of fault could not be looked for, if so."""
        return None

    def accounts_for(self, own: Finding, other: Finding) -> bool:
        """Whether a finding of another kind is only a consequence of this rule's."""
        return False
