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
    """Compare two saved traces, by name and module.

    Exits with 1 if they differ.
    """
    from gradtrace_cli.cli.request import output_for
    from gradtrace_cli.model.storage import load_trace
    from gradtrace_cli.queries.diff import compare
    from gradtrace_cli.report.diff import DiffReport

    return output_for(shared).show(DiffReport(compare(load_trace(first), load_trace(second), rtol)))
