from pathlib import Path
from typing import Annotated

import typer

from gradtrace_cli.cli.options import Formats, Shared, command, option


@command(Formats)
def diff(
    shared: Shared,
    first: Annotated[Path, typer.Argument(metavar="A", help="A .gtrace file.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    rtol: Annotated[
        float | None, option("--rtol", "R", "The relative change to ignore. Default: one that suits the dtypes.", min=0)
    ] = None,
) -> int:
    """Compare two saved traces by name and module, or find where two histories part.

    Exits with 1 if they differ.
    """
    from gradtrace_cli.cli.request import output_for
    from gradtrace_cli.model.errors import GradtraceError
    from gradtrace_cli.model.formats.header import is_history
    from gradtrace_cli.model.formats.history_file import load_history
    from gradtrace_cli.model.formats.trace_file import load_trace
    from gradtrace_cli.queries.diff import compare
    from gradtrace_cli.queries.history_diff import compare_histories
    from gradtrace_cli.report.diff import DiffReport
    from gradtrace_cli.report.history_diff import HistoryDiffReport

    if is_history(first) != is_history(second):
        history, trace = (first, second) if is_history(first) else (second, first)
        raise GradtraceError(
            f"{history} is the history of a run, and {trace} is one backward call. Compare two of a kind."
        )
    if is_history(first):
        found = compare_histories(load_history(first), load_history(second), rtol)
        return output_for(shared).show(HistoryDiffReport(found))
    return output_for(shared).show(DiffReport(compare(load_trace(first), load_trace(second), rtol)))
