from gradtrace_cli.cli.options import Formats, Running, Save, Shared, command


@command(Running, Formats)
def leaves(shared: Shared, save: Save = None) -> int:
    """List the loss's leaves, and the parameters it misses."""
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.queries.leaves import find_leaves
    from gradtrace_cli.report.leaves import LeavesReport

    request = Request(shared, save)
    return request.ask(lambda subject: request.show(LeavesReport.of(find_leaves(subject, save))))
