"""Every rule. Of those that could explain a missing gradient, the first in the list does."""

from __future__ import annotations

from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.rules.cut import CutHistory
from gradtrace_cli.findings.rules.freed_graph import FreedGraph
from gradtrace_cli.findings.rules.frozen import Frozen
from gradtrace_cli.findings.rules.growing_graph import GrowingGraph
from gradtrace_cli.findings.rules.inplace import InPlace
from gradtrace_cli.findings.rules.nonfinite import NonFiniteValue
from gradtrace_cli.findings.rules.not_leaf import NotLeaf
from gradtrace_cli.findings.rules.not_optimized import NotOptimized
from gradtrace_cli.findings.rules.unused import Unused
from gradtrace_cli.findings.rules.zero import Zero

RULES: list[type[Rule]] = [
    Frozen,
    CutHistory,
    Zero,
    Unused,
    NonFiniteValue,
    NotLeaf,
    NotOptimized,
    InPlace,
    FreedGraph,
    GrowingGraph,
]
KINDS = [rule.kind for rule in RULES]
