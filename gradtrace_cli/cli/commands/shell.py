from typing import Annotated

from gradtrace_cli.cli.options import Running, Shared, command, option
from gradtrace_cli.model.errors import Outcome


@command(Running)
def shell(
    shared: Shared,
    sources: Annotated[
        list[str] | None, option("--from", "NAME", "An input to ask about later, which does not require grad.")
    ] = None,
) -> Outcome:
    """Run the script once, and ask one question after another.

    Type commands without `gradtrace` and the target. `next [N]` goes on to a later backward call, and `quit` stops.
    """
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.cli.shell.conversation import Conversation

    return Conversation(Request(shared), shared.program).hold(sources or ())
