from typing import Annotated

from gradtrace_cli.cli.options import Format, Formats, Ignore, Running, Shared, Steps, Style, command, option
from gradtrace_cli.model.errors import Outcome


@command(Running, Formats, without=("step",))
def why(
    shared: Shared,
    of: Annotated[str, option("--of", "NAME", "The parameter or variable to explain.")],
    steps: Steps = None,
    ignore: Ignore = None,
    style: Format = Style.full,
) -> Outcome:
    """Explain why one tensor's gradient is missing, zero or NaN.

    The script trains for a few steps, and your files stay as they are. Exits with 0 if the gradient is fine.
    """
    from gradtrace_cli.cli.checking import Check

    return Check(shared, of, ignore or (), style).run(steps)
