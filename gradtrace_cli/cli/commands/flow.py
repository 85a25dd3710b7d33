from typing import Annotated

from gradtrace_cli.cli.options import Formats, Running, Shared, command, option


@command(Running, Formats)
def flow(
    shared: Shared,
    source: Annotated[
        str | None, option("--from", "NAME", "The tensor whose gradient is followed. Default: all leaves.")
    ] = None,
    depth: Annotated[
        int | None, option("--depth", "N", "Only modules with at most N parts in their path.", min=1)
    ] = None,
    edges: Annotated[bool, option("--edges", None, "Put the edges in the table too.")] = False,
) -> int:
    """Show what share of a gradient passes through each module."""
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.queries.flow import find_flow
    from gradtrace_cli.queries.subject import Subject
    from gradtrace_cli.report.flow import FlowReport

    def answer(subject: Subject) -> int:
        report = FlowReport.of(find_flow(subject, source))
        report.depth, report.list_edges = depth, edges
        return request.show(report)

    request = Request(shared)
    return request.ask(answer, [source] if source else ())
