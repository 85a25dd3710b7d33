"""The Python interface, over the same functions as the commands."""

from gradtrace_cli.api.asserting import assert_gradients_ok
from gradtrace_cli.api.branches import Branch, branch_grads, edit_branches
from gradtrace_cli.api.plain import is_ancestor, leaves, paths
from gradtrace_cli.api.tracing import Traced, trace
from gradtrace_cli.api.watching import Run, watch
from gradtrace_cli.model.errors import GradtraceError

__all__ = [
    "Branch",
    "GradtraceError",
    "Run",
    "Traced",
    "assert_gradients_ok",
    "branch_grads",
    "edit_branches",
    "is_ancestor",
    "leaves",
    "paths",
    "trace",
    "watch",
]
