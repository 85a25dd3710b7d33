from typing import Annotated

from gradtrace_cli.cli.options import Formats, Running, Save, Shared, command, option


@command(Running, Formats)
def grads(
    shared: Shared,
    of: Annotated[list[str] | None, option("--of", "NAME", "Only this tensor; 'h#*' is every value of h.")] = None,
    save: Save = None,
) -> int:
    """Show any intermediate's gradient. Bare, list every name."""
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.queries.grads import find_grads
    from gradtrace_cli.report.grads import GradsReport

    request = Request(shared, save)
    return request.ask(lambda subject: request.show(GradsReport.of(find_grads(subject, of or (), save))), of or ())
