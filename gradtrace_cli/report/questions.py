"""Every question, by the name of its command, with the report that shows its answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradtrace_cli.queries.ancestry import AncestryQuestion
from gradtrace_cli.queries.fanin import FaninQuestion
from gradtrace_cli.queries.flow import FlowQuestion
from gradtrace_cli.queries.grads import GradsQuestion
from gradtrace_cli.queries.leaves import LeavesQuestion
from gradtrace_cli.queries.memory import MemoryQuestion
from gradtrace_cli.queries.paths import PathsQuestion
from gradtrace_cli.queries.question import Question
from gradtrace_cli.queries.split import SplitQuestion
from gradtrace_cli.report.ancestry import AncestryReport
from gradtrace_cli.report.base import Report
from gradtrace_cli.report.fanin import FaninReport
from gradtrace_cli.report.flow import FlowReport
from gradtrace_cli.report.grads import GradsReport
from gradtrace_cli.report.leaves import LeavesReport
from gradtrace_cli.report.memory import MemoryReport
from gradtrace_cli.report.paths import PathsReport
from gradtrace_cli.report.split import split_report

QUESTIONS: dict[str, tuple[type[Question[Any]], Callable[[Any], Report[Any]]]] = {
    "leaves": (LeavesQuestion, LeavesReport),
    "ancestry": (AncestryQuestion, AncestryReport),
    "fanin": (FaninQuestion, FaninReport),
    "grads": (GradsQuestion, GradsReport),
    "paths": (PathsQuestion, PathsReport),
    "flow": (FlowQuestion, FlowReport),
    "split": (SplitQuestion, split_report),
    "memory": (MemoryQuestion, MemoryReport),
}
