"""Runs on copies, which give the rules evidence that watching alone cannot."""

from __future__ import annotations

from collections.abc import Collection

from gradtrace_cli.capture.session import ProbeMaker
from gradtrace_cli.experiments.applications import BackwardTrials
from gradtrace_cli.experiments.taping import Leaks


def experiments_for(needs: Collection[type], thorough: bool) -> list[ProbeMaker]:
    """The probes that run the experiments whose evidence is needed. Only a `thorough` run has time for them."""
    return [probe for probe in (BackwardTrials, Leaks) if thorough and any(kind in needs for kind in probe.provides)]
