"""The ways to colour the page's graph, and the measurements that they need."""

from __future__ import annotations

from dataclasses import dataclass

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.pictures.folding.selection import PictureSelection
from gradtrace_cli.pictures.page.colourings.base import Colouring
from gradtrace_cli.pictures.page.colourings.memory import ByMemory
from gradtrace_cli.pictures.page.colourings.shares import share_colouring
from gradtrace_cli.pictures.page.colourings.terms import ByTerm, measure_terms
from gradtrace_cli.queries.causes import SavedStorage, TermGradients
from gradtrace_cli.queries.common.terms import TermsAhead
from gradtrace_cli.queries.inquiry import Inquiry


@dataclass
class Causes:
    """The loss terms and saved memory that a page can colour by.

    Only the live graph can tell them. That takes extra passes, so they are measured for a page alone.
    """

    terms: TermGradients | None = None
    storages: list[SavedStorage] | None = None


def measure_causes(inquiry: Inquiry) -> Causes:
    """A page is still worth having without either."""
    causes = Causes()
    if not inquiry.live:
        return causes
    try:
        causes.storages = inquiry.saved_storages()
    except GradtraceError as error:
        inquiry.remarks.add(f"The page has no colours for saved memory. {error}")
    try:
        causes.terms = measure_terms(inquiry)
    except GradtraceError as error:
        inquiry.remarks.add(f"The page has no shares where loss terms meet. {error}")
    return causes


def colourings_of(selection: PictureSelection, source: str, causes: Causes) -> list[Colouring]:
    found = [share_colouring(selection, source)]
    if len((ahead := TermsAhead(selection.trace)).terms) > 1:
        found.append(ByTerm(selection.trace, ahead, causes.terms))
    if causes.storages:
        found.append(ByMemory(selection.trace, causes.storages))
    return found
