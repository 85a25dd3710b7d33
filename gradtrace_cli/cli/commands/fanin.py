from typing import Annotated

from gradtrace_cli.cli.options import Formats, Running, Save, Shared, command, option


@command(Running, Formats)
def fanin(
    shared: Shared,
    at: Annotated[list[str] | None, option("--at", "NAME", "Only this tensor.")] = None,
    top: Annotated[
        int | None, option("--top", "N", "Only the N most interesting junctions. The table shows 5.", min=1)
    ] = None,
    save: Save = None,
) -> int:
    """Show what each branch brings before gradients are summed."""
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.queries.fanin import find_junctions
    from gradtrace_cli.queries.subject import Subject
    from gradtrace_cli.report.fanin import FaninReport

    def answer(subject: Subject) -> int:
        report = FaninReport.of(find_junctions(subject, at or (), save))
        report.limit = top or (len(report.junctions) if at else report.limit)
        if top and request.output.format != "table":
            del report.junctions[top:]
        return request.show(report)

    request = Request(shared, save)
    return request.ask(answer, at or ())
