"""Picks the report for an answer of `split`, which has two kinds."""

from __future__ import annotations

from gradtrace_cli.queries.split_samples import SampleSplit
from gradtrace_cli.queries.split_terms import TermSplit
from gradtrace_cli.report.split_samples import SamplesReport
from gradtrace_cli.report.split_terms import TermsReport


def split_report(answer: TermSplit | SampleSplit) -> TermsReport | SamplesReport:
    return TermsReport(answer) if isinstance(answer, TermSplit) else SamplesReport(answer)
