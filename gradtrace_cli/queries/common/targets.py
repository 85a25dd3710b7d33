"""The tensors whose gradient `split` divides up."""

from __future__ import annotations

from collections.abc import Sequence

from gradtrace_cli.model.corridor import in_history
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.trace import Grad
from gradtrace_cli.queries.common.absence import describe_absence
from gradtrace_cli.queries.common.describe import some_of
from gradtrace_cli.queries.common.picking import pick_parameters
from gradtrace_cli.queries.inquiry import Inquiry


def pick_targets(inquiry: Inquiry, names: Sequence[str]) -> tuple[list[int], str]:
    """Those that are named, else the parameters, else every leaf. Also gives what to call them."""
    trace = inquiry.trace
    if names:
        return _named_targets(inquiry, names), ", ".join(names)
    is_parameter = {leaf: bool((facts := trace.tensors[leaf].facts) and facts.parameter) for leaf in trace.leaves}
    if not any(is_parameter.values()):
        return trace.leaves, "all leaves"
    if others := [trace.name_of(leaf) for leaf in trace.leaves if not is_parameter[leaf]]:
        inquiry.remarks.add(f"Leaves that are no nn.Parameter are left out: {some_of(others)}. --of picks any tensor.")
    return [leaf for leaf in trace.leaves if is_parameter[leaf]], "all parameters"


def _named_targets(inquiry: Inquiry, names: Sequence[str]) -> list[int]:
    """Those of them that are in the history of the roots."""
    trace = inquiry.trace
    by_name = [pick_parameters(inquiry, [name]) for name in dict.fromkeys(names)]
    for tensor in inquiry.indexed:
        if sum(tensor in tensors for tensors in by_name) > 1:
            raise GradtraceError(f"--of names {trace.name_of(tensor)} twice. Give it one index, such as a slice.")
    picked = list(dict.fromkeys(tensor for tensors in by_name for tensor in tensors))
    reached = [tensor for tensor in picked if in_history(trace, tensor)]
    if not reached:
        reason = describe_absence(trace, picked[0], trace.name_of(picked[0]))
        raise GradtraceError(f"No gradient reaches {', '.join(names)}. {reason}")
    return reached


def remark_if_no_shares(inquiry: Inquiry, total: Grad | None) -> None:
    if total is None or not total.finite or not total.norm:
        state = "zero" if total is None or total.finite else "not finite"
        inquiry.remarks.add(f"The gradient is {state}, so it has no shares. `gradtrace check` finds the cause.")
