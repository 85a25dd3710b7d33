from typing import Annotated

from gradtrace_cli.cli.options import Formats, Running, Save, Shared, command, option


@command(Running, Formats)
def ancestry(
    shared: Shared,
    sources: Annotated[list[str], option("--from", "NAME", "The earlier tensor. Repeat it to find double counting.")],
    save: Save = None,
) -> int:
    """Is one tensor in another's history, and does gradient arrive?

    Exits with 0 for yes and 1 for no.
    """
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.queries.ancestry import find_ancestry
    from gradtrace_cli.report.ancestry import AncestryReport

    request = Request(shared, save)
    return request.ask(
        lambda subject: request.show(AncestryReport.of(find_ancestry(subject, sources, save))),
        sources,
        needs_graph=False,
    )
